"""Keeps the ranges of all ranks the same, and true to all their data."""

import torch
import torch.distributed as dist

from fxquant.layers.quantizer import Quantizer
from fxquant.layers.weight_quantizer import WeightQuantizer
from fxquant.prepared.store import Store


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def merge_ranges(store: Store) -> None:
    """Each range becomes the union of all ranks' ranges, in one collective call."""
    ranges = [quantizer.range for quantizer in store.all_of(Quantizer)]
    if ranges and is_running():
        ends = torch.stack(ranges)
        ends[:, 0].neg_()
        dist.all_reduce(ends, dist.ReduceOp.MAX)
        ends[:, 0].neg_()
        torch._foreach_copy_(ranges, ends.unbind())


def merge_calibration(store: Store) -> None:
    merge_ranges(store)
    for quantizer in store.all_of(WeightQuantizer) if is_running() else ():
        dist.all_reduce(quantizer.correction)
        quantizer.correction /= dist.get_world_size()
        quantizer.refresh()
