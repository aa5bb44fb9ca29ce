"""Keeps the ranges of all ranks the same, and true to all their data."""

import torch
import torch.distributed as dist

from fxquant.layers.quantizer import Quantizer
from fxquant.layers.state import LEAST_WEIGHT
from fxquant.layers.weight_quantizer import WeightQuantizer
from fxquant.prepared.store import Store
from fxquant.util import torch_private


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def merge_ranges(store: Store) -> None:
    """Each range becomes the union of all ranks' ranges, in one collective call."""
    ranges = [quantizer.range for quantizer in store.all_of(Quantizer)]
    if ranges and is_running():
        # The largest of each: minus the low end, the high end, and whether the range is set.
        ends = torch.stack(ranges)
        ends = ends / ends[:, 2:].clamp_min(LEAST_WEIGHT)
        ends[:, 0].neg_()
        dist.all_reduce(ends, dist.ReduceOp.MAX)
        ends[:, 0].neg_()
        torch_private.copy_each(ranges, ends.unbind())


def merge_calibration(store: Store) -> None:
    merge_ranges(store)
    for quantizer in store.all_of(WeightQuantizer) if is_running() else ():
        dist.all_reduce(quantizer.fitted)
        quantizer.fitted /= dist.get_world_size()
