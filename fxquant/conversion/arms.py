"""The branches of a graph that calibration has not taken. They are converted without ranges."""

import dataclasses
from collections.abc import Collection

from torch import fx

from fxquant.ir import blocks
from fxquant.ir.facts import call_facts
from fxquant.layers.ops import UnseenArm
from fxquant.layers.quantizer import Quantizer
from fxquant.prepared.region import Variant
from fxquant.prepared.store import STORE, Store
from fxquant.trace import primitives


def needed_quantizers(variant: Variant, store: Store, has_run: bool) -> list[str]:
    """Those without whose ranges the graph is not converted.

    A part of a cat may be empty. Once a run decides anything, so may any other value.
    """
    assert variant.program is not None
    optional, needed = set[str](), set[str]()
    is_open = has_run and any(map(_is_left_to_run_time, variant.program.graph.nodes))
    for node, arm in blocks.walk(variant.program.graph):
        if node.op == "call_module" and (found := _quantizer_at(str(node.target), store)):
            is_part = all(call_facts(user).kind == "cat" for user in node.users)
            (optional if arm or is_part or is_open else needed).add(found.name)
    return [name for name in variant.quantizers if name in needed or name not in optional]


def _is_left_to_run_time(node: fx.Node) -> bool:
    is_block = blocks.is_one_of(node, (blocks.end, blocks.starred))
    return is_block or isinstance(node.target, primitives.Builtin)


def _quantizer_at(target: str, store: Store) -> Quantizer | None:
    holder, _, attribute = target.partition(".")
    module = getattr(store, attribute, None) if holder == STORE else None
    return module if isinstance(module, Quantizer) else None


def usable_target(target: str, store: Store) -> str:
    """The path of a graph's module; for a quantizer that has no range, that of its stand-in."""
    if (module := _quantizer_at(target, store)) is None or module.is_calibrated:
        return target
    return f"{STORE}.{store.provide('unseen', module.name, lambda: UnseenArm(module.name))}"


def withdraw_claims(variant: Variant, unseen: Collection[str]) -> list[str]:
    """No op next to such a stand-in is integer. Returns the layers that only those ops run."""
    rows, lost = [], []
    for row in variant.rows:
        is_lost = any(name in unseen for name in row.quantizers)
        rows.append(dataclasses.replace(row, integer_kernel=False) if is_lost else row)
        lost += [row] * is_lost
    variant.rows = rows
    kept = {row.weight for row in rows if row.integer_kernel}
    return [row.name for row in lost if row.weight and row.weight not in kept]
