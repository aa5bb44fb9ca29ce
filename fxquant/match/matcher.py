"""Finds a pattern's templates in a normalized graph. A near miss carries its reason."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch import fx, nn

from fxquant.errors import PatternError, first_line
from fxquant.ir import blocks
from fxquant.ir.facts import data_users, facts, op_of
from fxquant.ir.op import COMMUTATIVE
from fxquant.ir.reasons import Reason, ReasonCode
from fxquant.ir.value_type import ValueType
from fxquant.match.patterns import Subgraph
from fxquant.match.template import Parameter, Step
from fxquant.normalize.arguments import named_arguments
from fxquant.normalize.constants import fetch
from fxquant.spec.rules import Rules

Bindings = dict[Step | Parameter, Any]  # a node, or one of the model's literals
_COUNTS = {2: "two", 3: "three"}


@dataclass
class Match:
    pattern: Subgraph
    nodes: list[fx.Node]  # in graph order; the last is the result
    captured: dict[str, Any]  # by parameter name: a node, a number, or None for an absent layer


@dataclass
class Found:
    matches: list[Match]  # no two overlap
    misses: list[tuple[Match, Reason]]


def find(
    graph: fx.Graph,
    module: nn.Module,
    tiers: Sequence[Sequence[Subgraph]],
    rules: Rules,
    veto: Callable[[Match], Reason | None] = lambda match: None,
) -> Found:
    """Overlaps go to the earlier tier, the larger match, the earlier pattern, the earlier op."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    arms, by_kind = dict(blocks.walk(graph)), defaultdict(list)
    for node in graph.nodes:
        by_kind[op_of(node).kind].append(node)
    layers = [node for node in graph.nodes if node.op == "call_module"]
    candidates = []
    for rank, patterns in enumerate(tiers):
        for place, pattern in enumerate(patterns):
            for last in pattern.templates:
                kinds = {last.kind or "", *(kind for kind, _ in last.layer_kinds)}
                ends = {n for kind in kinds for n in by_kind.get(kind, ())}
                for end in ends.union(layers if last.layer and pattern.leaf_types() else ()):
                    for bindings in _Unifier(module, rules).step(last, end, {}):
                        match = _match(pattern, bindings, order)
                        key = (rank, -len(match.nodes), place, [order[n] for n in match.nodes])
                        candidates.append((key, match))
    found, taken = Found([], []), set[fx.Node]()
    for _, match in sorted(candidates, key=lambda candidate: candidate[0]):
        if taken.isdisjoint(match.nodes):
            if (
                reason := _leak(match)
                or _apart(match, arms)
                or _rejection(match, module)
                or veto(match)
            ):
                found.misses.append((match, reason))
            else:
                found.matches.append(match)
                taken.update(match.nodes)
    return found


def _match(pattern: Subgraph, bindings: Bindings, order: dict[fx.Node, int]) -> Match:
    captured: dict[str, Any] = dict.fromkeys(parameter.name for parameter in pattern.parameters)
    captured.update({key.name: v for key, v in bindings.items() if isinstance(key, Parameter)})
    nodes = {node for key, node in bindings.items() if isinstance(key, Step)}
    return Match(pattern, sorted(nodes, key=order.__getitem__), captured)


def _leak(match: Match) -> Reason | None:
    for node in match.nodes[:-1]:
        users = data_users(node)
        if not set(users) <= set(match.nodes):
            count = _COUNTS.get(len(users), len(users))
            return Reason.of(ReasonCode.SHARED_RESULT, kind=op_of(node).kind, count=count)
    return None


def _apart(match: Match, arms: dict[fx.Node, blocks.Arm]) -> Reason | None:
    if len({arms[node] for node in match.nodes}) > 1:
        return Reason.of(ReasonCode.SPANS_ARMS)
    has_star = any(map(blocks.is_starred, match.captured.values()))
    return Reason.of(ReasonCode.STARRED_OPERAND) if has_star else None


def captured_layer(
    node: fx.Node, parameter: Parameter, module: nn.Module
) -> nn.Module | SimpleNamespace:
    """The user's module behind a matched op. For a functional op, its options as attributes."""
    path = str(node.target) if node.op == "call_module" else facts(node).origin.owner
    layer = fetch(module, path)
    if node.op == "call_module" or isinstance(layer, parameter.classes):
        return layer
    return SimpleNamespace(**op_of(node).options)


def _rejection(match: Match, module: nn.Module) -> Reason | None:
    pattern, values = match.pattern, dict(match.captured)
    if pattern.where is None:
        return None
    for parameter in pattern.parameters:
        if parameter.role == "layer" and values[parameter.name] is not None:
            values[parameter.name] = captured_layer(values[parameter.name], parameter, module)
    try:
        accepted = pattern.where(**{name: values[name] for name in pattern.asked})
    except Exception as error:
        raise PatternError(
            f"Pattern {pattern.name} ({pattern.source}): 'where' raised {first_line(error)} at "
            f"{facts(match.nodes[-1]).name or match.nodes[-1].name}. An absent layer is None."
        ) from error
    return None if accepted else Reason.of(ReasonCode.CONDITION_FAILS, pattern=pattern.name)


class _Unifier:
    """Each method yields every way to extend the bindings, so that callers can backtrack."""

    def __init__(self, module: nn.Module, rules: Rules) -> None:
        self.module, self.rules = module, rules

    def value(self, wanted: Any, actual: Any, bound: Bindings) -> Iterator[Bindings]:
        if isinstance(wanted, Step):
            if isinstance(actual, fx.Node):
                yield from self.step(wanted, actual, bound)
        elif isinstance(wanted, Parameter):
            if _fills(wanted, actual) and bound.get(wanted, actual) == actual:
                yield {**bound, wanted: actual}
        elif isinstance(wanted, list | tuple):
            if isinstance(actual, list | tuple):
                yield from self.values(wanted, actual, bound)
        elif _is_number(wanted) and _is_number(actual):
            if math.isclose(wanted, actual, rel_tol=1e-6):
                yield bound
        elif wanted == actual:
            yield bound

    def values(
        self, wanted: Sequence[Any], actual: Sequence[Any], bound: Bindings
    ) -> Iterator[Bindings]:
        if len(wanted) != len(actual):
            return
        if not wanted:
            yield bound
            return
        for extended in self.value(wanted[0], actual[0], bound):
            yield from self.values(wanted[1:], actual[1:], extended)

    def step(self, step: Step, node: fx.Node, bound: Bindings) -> Iterator[Bindings]:
        if step in bound:
            if bound[step] is node:
                yield bound
            return
        op = op_of(node)
        if op.inplace or op.opaque:
            return
        if step.layer is not None:
            if self._is_layer(step, node) and step.layer not in bound:
                yield from self.values(
                    step.inputs, op.inputs, {**bound, step: node, step.layer: node}
                )
        elif op.kind == step.kind:
            bound = {**bound, step: node}
            ways = list(self._by_position(step, node, bound))
            yield from ways or self._by_name(step, node, bound)

    def _by_position(self, step: Step, node: fx.Node, bound: Bindings) -> Iterator[Bindings]:
        op = op_of(node)
        if op.options.keys() == step.options.keys():
            wanted = [*step.inputs, *step.options.values()]
            options = [op.options[key] for key in step.options]
            yield from self.values(wanted, [*op.inputs, *options], bound)
            if op.kind in COMMUTATIVE and len(op.inputs) == 2 and op.inputs[0] is not op.inputs[1]:
                yield from self.values(wanted, [*op.inputs[::-1], *options], bound)

    def _by_name(self, step: Step, node: fx.Node, bound: Bindings) -> Iterator[Bindings]:
        """A module spells out the defaults that a pattern's function call leaves out."""
        if step.arguments is None or not self.rules.matches_by_argument_name:
            return
        actual = named_arguments(node)
        if actual is not None and actual.keys() == step.arguments.keys():
            wanted = list(step.arguments.values())
            yield from self.values(wanted, [actual[key] for key in step.arguments], bound)

    def _is_layer(self, step: Step, node: fx.Node) -> bool:
        op = op_of(node)
        for kind, options in step.layer_kinds:
            if kind == op.kind and all(op.options.get(k) == v for k, v in options.items()):
                return True
        if step.layer is None or node.op != "call_module":
            return False
        return isinstance(fetch(self.module, str(node.target)), step.layer.classes)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _fills(parameter: Parameter, value: object) -> bool:
    if parameter.role == "number":
        return _is_number(value)
    return isinstance(value, fx.Node) and facts(value).value_type not in (
        ValueType.NUMBER,
        ValueType.SHAPE,
    )
