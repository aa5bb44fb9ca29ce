"""Translates the entries that a version 1 state_dict has under ``fxquant.``."""

import json
from collections.abc import Sequence

import torch
from torch import Tensor

from fxquant.errors import CheckpointError
from fxquant.layers.weight_quantizer import WeightQuantizer
from fxquant.prepared.header import DAMAGED, Header
from fxquant.prepared.store import Store
from fxquant.stored import check_version
from fxquant.util.torch_private import child_table

HEADER_KEY = "_extra_state"
_SWITCHES = 3


def unpack(stored: object) -> tuple[Header, list[int]]:
    """The header, and the flags after it: the switches, each region's runs, each weight's use."""
    try:
        if not isinstance(stored, Tensor):
            raise TypeError
        length, *values = stored.double().round().long().tolist()
        fields = json.loads(bytes(values[:length]))
        check_version(fields["format"], "The checkpoint")
        named = [fields[key] for key in ("kind", "target", "number format", "config")]
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(DAMAGED) from error
    return Header(*named, None), values[length:]  # type: ignore[call-arg]


def only_ran_as_python(flags: Sequence[int], paths: Sequence[str]) -> list[str]:
    return [path for path, ran in zip(paths, flags[_SWITCHES:], strict=False) if ran == 2]


def upgraded(
    state: dict[str, Tensor], flags: Sequence[int], store: Store, regions: int
) -> dict[str, Tensor]:
    """``state`` as ``store`` has it today. What it cannot read, it leaves for the check of keys."""
    new = {key: value for key, value in state.items() if key != HEADER_KEY}
    if not store.is_converted:
        new["switches.values"] = torch.tensor(flags[:_SWITCHES], dtype=torch.float32)
        new["usage.values"] = usage_values(flags[_SWITCHES:], regions)
    for key, value in state.items():
        name, _, attribute = key.rpartition(".")
        quantizer = child_table(store).get(name)
        if attribute == "range" and value.shape == (2,):
            new[key] = weighted_range(value)
        elif attribute == "balance":
            factors = new.pop(key)
            new[f"{name}.smoothing"] = factors if store.is_converted else weighted_factors(factors)
        elif attribute == "correction" and isinstance(quantizer, WeightQuantizer):
            own = {part: new.pop(f"{name}.{part}", None) for part in ("log_clip", "offsets")}
            tensors = weight_state(quantizer, new.pop(key), **own)
            new |= {f"{name}.{part}": tensor for part, tensor in tensors.items()}
    return new


def usage_values(flags: Sequence[int], regions: int) -> Tensor:
    values = [mark for ran in flags[:regions] for mark in (ran & 1, ran >> 1)]
    uses = iter(flags[regions:])
    for kind, groups, transposed, is_read in zip(uses, uses, uses, uses, strict=False):
        values += [is_read, 0, 0, 0] if kind < 0 else [is_read, 1, 2 * kind + transposed, groups]
    return torch.tensor(values, dtype=torch.float32)


def weighted_range(ends: Tensor) -> Tensor:
    return torch.cat((ends.float(), (ends[:1] < ends[1:]).float()))


def weighted_factors(factors: Tensor) -> Tensor:
    return torch.cat((factors.float(), factors.new_ones(1))) * (factors != 1).any()


def weight_state(
    quantizer: WeightQuantizer, correction: Tensor, log_clip: Tensor | None, offsets: Tensor | None
) -> dict[str, Tensor]:
    if log_clip is None or offsets is None:
        return {}
    is_learned, shape = quantizer.format.learned, tuple(offsets.shape)
    # Version 1 added them to any rows of their shape.
    marks = [shape == quantizer.shape, len(shape) == 2 and shape[::-1] == quantizer.shape]
    head = torch.tensor([correction.any(), not is_learned and log_clip.any(), *marks])
    parts = [head.to(correction.device), correction] + ([] if is_learned else [log_clip])
    tensors = {"fitted": torch.cat([part.float() for part in parts])}
    tensors |= {"log_clip": log_clip} if is_learned else {}
    weighted = torch.cat((offsets.flatten(), offsets.new_ones(1))).half()
    return tensors | ({"offsets": weighted} if offsets.numel() else {})
