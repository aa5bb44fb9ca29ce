"""Upgrades each object by itself. One that is not listed here has kept its fields."""

from collections.abc import Callable
from typing import Any

from fxquant.ir.reasons import ReasonCode, RefusalCode
from fxquant.layers import state as tensors
from fxquant.migration import models
from fxquant.migration.models import Fields
from fxquant.prepared import state_v1
from fxquant.prepared.program import torch_attribute
from fxquant.prepared.store import STORE
from fxquant.spec.number_format import PER_CHANNEL, PER_TENSOR, IntegerType, NumberFormat
from fxquant.spec.rules import Rules
from fxquant.stored import Stored, check_version, name_of
from fxquant.util.torch_private import tables_in

_KEYWORDS = {
    "grid": "input_quantizer",
    "balanced": "is_smoothed",
    "into": "equalizer",
    "balance": "channel_axis",
}


class Unused:
    """Stands for what a pickle names and nothing needs any more."""


class TorchName:
    path: str


def upgrade(value: Stored, state: Any) -> None:
    name = name_of(type(value))
    if name in _BY_HAND:
        _BY_HAND[name](value, state)
    else:
        value._from_data(_FIELDS[name](state) if name in _FIELDS else state)


def _renamed(fields: Fields, **names: str | None) -> Fields:
    """A field whose new name is None is dropped."""
    return {new: value for old, value in fields.items() if (new := names.get(old, old))}


def _activation_format(old: Fields) -> Fields:
    dtype = IntegerType(old["bits"], old["signed"])
    flags = old["symmetric"], old["power_of_two"], old["rounding"]
    codes = NumberFormat(dtype, dtype.limits, PER_TENSOR, *flags)
    return {"codes": codes, "fixed_range": old["fixed_range"], "learned": old["learned"]}


def _weight_format(old: Fields) -> Fields:
    def codes(limit: int) -> NumberFormat:
        dtype = IntegerType(old["bits"], signed=True)
        return NumberFormat(
            dtype,
            (-limit - old["has_spare_code"], limit) if old["symmetric"] else dtype.limits,
            PER_CHANNEL if old["per_channel"] else PER_TENSOR,
            old["symmetric"],
            old["power_of_two"],
            "sign" if dtype.bits == 1 else "half_even",
        )

    new = {"codes": codes(old["limit"]), "depthwise_codes": codes(old["depthwise_limit"])}
    return new | {"bias_bits": old["bias_bits"], "learned": old["learned"]}


def _quantizer(old: Fields) -> Fields:
    buffers = tables_in(old)[2]
    buffers["range"], factors = state_v1.weighted_range(buffers["range"]), buffers.pop("balance")
    buffers["smoothing"] = None if factors is None else state_v1.weighted_factors(factors)
    return _renamed(old, limits=None, is_balanced=None)


def _fixed_quantizer(old: Fields) -> Fields:
    buffers, (first, last) = tables_in(old)[2], old["limits"]
    buffers["smoothing"] = buffers.pop("balance")
    dtype = IntegerType((last - first).bit_length(), signed=first < 0)
    new = _renamed(old, limits=None, rounding=None, numbers=None, is_rounding=None)
    return new | {"format": NumberFormat(dtype, (first, last), rounding=old["rounding"])}


def _graph(records: list[Any]) -> Fields:
    nodes = []
    for op, target, args, kwargs, name, meta in records:
        is_ours = op == "call_module" and target.startswith(f"{STORE}.")
        if is_ours and not target.startswith(f"{STORE}.call_"):  # which passes the user's on
            kwargs = _renamed(kwargs, **_KEYWORDS)
        target = torch_attribute(target.path) if isinstance(target, TorchName) else target
        known = meta.get("name", ""), meta.get("kind"), tuple(meta.get("grids", ()))
        nodes.append((op, target, args, kwargs, name, known))
    return {"nodes": nodes}


def _name_book(old: Fields) -> Fields:
    """Version 1 went by ``f_lasti``, which may be in a call's inline cache, or at its PRECALL."""
    for places in old["_places"].values():
        for ((function, offset), repeat), number in list(places.items()):
            for start in range(offset - 8, offset + 5, 2):
                places.setdefault(((function, start), repeat), number)
    return _renamed(old, _places="places")


def _code_of(sentence: str, known: Any) -> Any:
    """Version 1 has only sentences. Where one of them decided something, it gets its code."""
    return known if sentence == known.value else type(known).FROM_VERSION_1


_FIELDS: dict[str | None, Callable[[Any], Fields]] = {
    "activation format": _activation_format,
    "weight format": _weight_format,
    "quantizer": _quantizer,
    "fixed quantizer": _fixed_quantizer,
    "graph": _graph,
    "selection": lambda old: _renamed(
        old, _base="base", _rules="rules", _paths="types", _matched="matched"
    ),
    "pattern library": lambda old: (
        old | {"tiers": old["tiers"] | {"built-in": [p.name for p in old["tiers"]["built-in"]]}}
    ),
    "name book": _name_book,
    "plan context": lambda old: (
        _renamed(old, facts="example_outputs") | {"rules": Rules(1), "stored_plans": {}}
    ),
    "compiler": lambda old: _renamed(old, store=None, knowledge="exclusions", survey="example_run"),
    "global setting": lambda old: dict(zip(("module", "name", "value"), old, strict=True)),
    "variant": lambda old: old | {"operations": []},
    "row": lambda old: (
        old | {"code": old["reason"] and _code_of(old["reason"], ReasonCode.PYTHON_CALL)}
    ),
    "refusal": lambda old: old | {"code": _code_of(old["reason"], RefusalCode.KEEP_PYTHON)},
    "lowered model": lambda old: _renamed(old, compile_model=None),
    # With buffers that are not the model's, it prepares the model again on its next use.
    "guided training": lambda old: (
        _renamed(old, _store=None, _buffers=None) | {"_known_buffers": [None]}
    ),
}


def _switches(switches: Any, old: Fields) -> None:
    switches.__init__()
    values = [float(old[name]) for name in ("quantizing", "observing", "norms_frozen")]
    tensors.write(switches.values, 0, values)


def _store(store: Any, old: Fields) -> None:
    check_version(old["format_version"], "The pickled model")
    models.wait_for_the_rest(store, old, store)


_BY_HAND: dict[str | None, Callable[[Any, Fields], None]] = {
    "switches": _switches,
    "version 1 guards": lambda guards, old: guards.fill(old),
    "store": _store,
    "region": lambda region, old: models.wait_for_the_rest(region, old, old["store"]),
}
