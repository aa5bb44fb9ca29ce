"""Checks a state_dict before any of it is loaded, and has the model follow its decisions."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fxquant.errors import CheckpointError
from fxquant.layers.switches import Switch
from fxquant.plan.records import Decisions
from fxquant.prepared import header, state_v1
from fxquant.prepared.header import Header
from fxquant.prepared.layer_calls import built_in_factors
from fxquant.prepared.parts import Parts
from fxquant.prepared.store import QUANTIZE, STORE, WEIGHTS
from fxquant.util.copying import structural_copy

Entries = dict[str, Tensor]  # ours, without the store's prefix
_ADVICE = "Prepare the same model, with the same target, config and example inputs."


class Mismatch(CheckpointError):
    """The checkpoint is whole, and belongs to another model."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}. {_ADVICE}")
        self.problem = problem

    def __reduce__(self) -> tuple[object, ...]:
        return CheckpointError, self.args


def admit(parts: Parts, state: dict[str, Any], prefix: str, is_strict: bool) -> None:
    """Raise unless ``state`` fits, and bring our entries in it to the model's present form.

    A float checkpoint is completed with our present state. Unless ``is_strict``, it may be partial.
    """
    ours = f"{prefix}{STORE}."
    stored = {key.removeprefix(ours): state[key] for key in state if key.startswith(ours)}
    is_strict = is_strict or parts.store.is_converted
    has_header = is_strict or not {"header", state_v1.HEADER_KEY}.isdisjoint(stored)
    choices, translate = _read(parts, stored) if stored and has_header else ([], lambda _: stored)
    own = parts.root.state_dict(prefix=prefix, keep_vars=True)
    floats = {key: value for key, value in own.items() if not key.startswith(ours)}
    _check_fit(floats, state, is_strict and bool(stored))
    if is_strict and stored and (extra := _strangers(parts, state, own, prefix)):
        raise Mismatch(f"The checkpoint has the unknown {min(extra)}")
    if (entries := _follow(parts, choices, translate, ours, is_strict)) is None:
        entries = parts.store.state_dict() | _fitting(parts, translate(parts), has_header)
    if not is_strict:
        loaded = {id(tensor) for key, tensor in floats.items() if key in state}
        entries |= _fits_of_other_weights(parts, loaded)
    for key in stored:
        del state[ours + key]
    state.update({ours + key: value for key, value in entries.items()})
    if stored and not parts.store.is_converted and not entries["switches.values"].is_meta:
        is_frozen = entries["switches.values"][Switch.NORMS_FROZEN].item() >= 0.5
        if is_frozen or parts.norm_modes.applied:
            parts.norm_modes.apply(is_frozen)


def _strangers(parts: Parts, state: dict[str, Any], own: dict[str, Any], prefix: str) -> list[str]:
    """Keys of layers that the model lacks. A layer that it has may know older names for its own."""
    paths = {path for path, _ in parts.root.named_modules(remove_duplicate=False)}
    keys = (key for key in state if key.startswith(prefix) and key not in own)
    owners = {key: key.removeprefix(prefix).rpartition(".")[0] for key in keys}
    return [k for k, owner in owners.items() if owner.partition(".")[0] not in (STORE, *paths)]


def _read(
    parts: Parts, stored: Entries
) -> tuple[list[Decisions | None], Callable[[Parts], Entries]]:
    """The decisions that may have made these entries, and their translation for a model."""
    for key, value in stored.items():
        if not isinstance(value, Tensor):
            raise CheckpointError(f"{STORE}.{key} in the checkpoint is no tensor. Is it damaged?")
    own = None if parts.builder is None else parts.builder.decisions()
    wanted = header.describe(parts.target, parts.config, own)
    if state_v1.HEADER_KEY not in stored:
        _check_header(found := header.unpack(stored.get("header")), wanted)
        if own is None or found.decisions is None:
            return [None], lambda _: stored
        as_it_is = [None] if own.agree_with(found.decisions) else []
        return [*as_it_is, found.decisions], lambda _: stored
    found, flags = state_v1.unpack(stored[state_v1.HEADER_KEY])
    _check_header(found, wanted)

    def translate(model: Parts) -> Entries:
        return state_v1.upgraded(stored, flags, model.store, len(model.regions))

    if own is None:
        return [None], translate
    # Version 1 holds no decisions. Its rules give them again, if the same forwards are traced.
    python = state_v1.only_ran_as_python(flags, list(parts.regions))
    lists = [[], python] if set(python) - set(own.python) else [[]]
    return [Decisions(1, each, own.called) for each in lists], translate


def _follow(
    parts: Parts,
    choices: list[Decisions | None],
    translate: Callable[[Parts], Entries],
    ours: str,
    is_strict: bool,
) -> Entries | None:
    """Plan the model by the first choice that fits the entries. None leaves it as it is."""
    for decisions in choices:
        trial = parts if decisions is None else _replanned(structural_copy(parts), decisions)
        entries = translate(trial)
        try:
            _check_entries(trial, entries, ours)
        except Mismatch:
            if is_strict and decisions is choices[-1]:
                raise
            continue
        if decisions is not None:
            _replanned(parts, decisions)
        return entries | {"header": parts.store.header}
    return None


def _fitting(parts: Parts, entries: Entries, has_same_config: bool) -> Entries:
    """What a checkpoint of a related model has for the quantizers that both have."""
    own = dict(parts.store.named_parameters()) | dict(parts.store.named_buffers())
    kinds = (QUANTIZE, "switches", *[WEIGHTS] * has_same_config)
    entries = {key: value for key, value in entries.items() if key.startswith(kinds)}
    misfits = {
        key.partition(".")[0]
        for key, value in entries.items()
        if key not in own or own[key].shape != value.shape
    }
    return {key: value for key, value in entries.items() if key.partition(".")[0] not in misfits}


def _fits_of_other_weights(parts: Parts, loaded: set[int]) -> Entries:
    """The model's own, for the weights that a checkpoint lacks."""
    store, entries = parts.store, Entries()
    for weight in parts.weights.all():
        tensor, name = weight.tensor(), store.slots.get((WEIGHTS, weight.name))
        if tensor is not None and name is not None and id(tensor) not in loaded:
            entries |= store.weight_quantizer(weight.name).state_dict(prefix=f"{name}.")
    return entries


def _replanned(parts: Parts, decisions: Decisions) -> Parts:
    assert parts.builder is not None
    parts.builder.replan(decisions)
    return parts


def _check_header(stored: Header, own: Header) -> None:
    for key in ("kind", "target"):
        if getattr(stored, key) != getattr(own, key):
            raise Mismatch(
                f"The checkpoint's {key} is {getattr(stored, key)}, and the model's is "
                f"{getattr(own, key)}"
            )
    for key in ("number_format", "config"):
        if getattr(stored, key) != getattr(own, key):
            raise Mismatch(f"The checkpoint was made with another {key.replace('_', ' ')}")


def _check_entries(parts: Parts, entries: Entries, ours: str) -> None:
    saved, buffers = parts.store.state_dict(keep_vars=True), dict(parts.store.named_buffers())
    own = {key: value for key, value in saved.items() if not key.endswith(".offsets")}
    own |= {key: buffers[key] for key in entries if key.endswith(".offsets") and key in buffers}
    del own["header"]
    if parts.store.is_converted:
        built_in = built_in_factors(parts.regions.values())
        for key in own.keys() ^ entries.keys():
            if key.endswith(".smoothing") and f"{STORE}.{key.partition('.')[0]}" not in built_in:
                own.pop(key, None)
                entries = {name: value for name, value in entries.items() if name != key}
    _check_fit({ours + k: v for k, v in own.items()}, {ours + k: v for k, v in entries.items()})
    if unknown := entries.keys() - own.keys() - {"header"}:
        raise Mismatch(f"The checkpoint has the unknown {ours}{min(unknown)}")


def _check_fit(own: dict[str, Any], state: dict[str, Any], needs_all: bool = True) -> None:
    if needs_all and (missing := own.keys() - state.keys()):
        raise Mismatch(f"The checkpoint lacks {min(missing)}")
    for key, value in own.items():
        stored = state.get(key)
        if isinstance(stored, Tensor) and isinstance(value, Tensor) and stored.shape != value.shape:
            raise Mismatch(
                f"{key} has the shape {tuple(stored.shape)} in the checkpoint, and "
                f"{tuple(value.shape)} in the model"
            )
