"""Applies rewrite patterns to a graph until none matches."""

from typing import Any

from torch import fx, nn

from fxquant.errors import PatternError
from fxquant.ir.facts import copy_node, facts, op_of
from fxquant.ir.op import NOT_FLOAT
from fxquant.ir.reasons import Reason, ReasonCode
from fxquant.ir.value_type import ValueType
from fxquant.match import template
from fxquant.match.equivalence import call_replacement, check_equivalent
from fxquant.match.matcher import Match, captured_layer, find
from fxquant.match.patterns import Rewrite
from fxquant.match.registry import Library
from fxquant.normalize import normalize
from fxquant.normalize.spellings import exact_name
from fxquant.spec.rules import Rules

_MAX_ROUNDS = 20


def apply_rewrites(graph: fx.Graph, module: nn.Module, library: Library, rules: Rules) -> None:
    recent: list[str] = []
    tiers = library.rewrites()
    # A user's fusion must find the ops that it was written for, not a built-in rewrite of them.
    claimed = {
        node
        for match in find(graph, module, library.fusions()[:-1], rules).matches
        for node in match.nodes
    }

    def veto(match: Match) -> Reason | None:
        if match.pattern in tiers[-1] and not claimed.isdisjoint(match.nodes):
            return Reason.of(ReasonCode.TAKEN_BY_FUSION)
        return _obstacle(match, module)

    for _ in range(_MAX_ROUNDS):
        matches = find(graph, module, tiers, rules, veto).matches
        if not matches:
            return
        replaced: dict[fx.Node, fx.Node] = {}
        for match in matches:
            replaced[match.nodes[-1]] = _replace(graph, module, match, replaced)
        normalize(graph, module)
        recent += [f"{match.pattern.name} ({match.pattern.source})" for match in matches]
    looping = sorted(set(recent[len(recent) // 2 :]))
    raise PatternError(
        f"Rewrites loop: {' and '.join(looping)} still matched after {_MAX_ROUNDS} rounds. "
        "A replacement must not contain what a rewrite matches."
    )


def _obstacle(match: Match, module: nn.Module) -> Reason | None:
    inputs = [match.captured[p.name] for p in match.pattern.parameters if p.role == "tensor"]
    if any(facts(node).is_written for node in (*inputs, *match.nodes[:-1])):
        return Reason.of(ReasonCode.VALUE_WRITTEN)
    # A replacement is only known to hold for float tensors.
    if any(op_of(node).kind in NOT_FLOAT for node in inputs):
        return Reason.of(ReasonCode.INPUT_NOT_FLOAT)
    if _has_namesakes(match):
        return Reason.of(ReasonCode.CONDITION_FAILS, pattern=match.pattern.name)
    for parameter in match.pattern.parameters:
        node = match.captured[parameter.name] if parameter.role == "layer" else None
        if node is not None and not isinstance(captured_layer(node, parameter, module), nn.Module):
            return Reason.of(ReasonCode.NEEDS_MODULE, name=parameter.name)
    return None


def _has_namesakes(match: Match) -> bool:
    """Whether an op has the pattern's kind and arguments, but means something else by them."""
    pattern = match.pattern
    layers = {p: match.captured[p.name] for p in pattern.parameters if p.role == "layer"}
    found = [name for n in match.nodes if n not in layers.values() and (name := exact_name(n))]
    if not found or pattern.function is None:  # a stored pattern cannot tell
        return bool(found)
    absent = tuple(parameter for parameter, node in layers.items() if node is None)
    written = template.trace_function(pattern.function, pattern.parameters, absent).nodes
    return found != [name for node in written if (name := exact_name(node))]


def _replace(
    graph: fx.Graph, module: nn.Module, match: Match, replaced: dict[fx.Node, fx.Node]
) -> fx.Node:
    rewrite = match.pattern
    assert isinstance(rewrite, Rewrite)
    constants = _constants(match, module)
    if constants and rewrite.function is not None:
        check_equivalent(rewrite, constants)
    parameters = [p for p in rewrite.parameters if p.role != "number"]
    absent = tuple(p for p in parameters if match.captured[p.name] is None)
    numbers = {p.name: constants[p.name] for p in rewrite.parameters if p.role == "number"}

    def replacement(**values: Any) -> Any:
        return call_replacement(rewrite, values | numbers)

    replacement.__name__ = f"{rewrite.name}'s replacement"
    last, copies = match.nodes[-1], dict[fx.Node, fx.Node]()
    *steps, output = template.trace_function(replacement, parameters, absent).nodes
    with graph.inserting_before(last):
        for step in steps:
            if step.op == "placeholder":
                source = match.captured[step.target]
                copies[step] = replaced.get(source, source)
            elif step.op == "call_module":
                copies[step] = _repeat_layer(
                    graph, match.captured[step.target], copies[step.args[0]]
                )
            else:
                copies[step] = copy_node(graph, step, copies.__getitem__)
                new = facts(copies[step])
                new.origin, new.rewritten_by = facts(last).origin, rewrite.name
                gives_tensor = facts(last).value_type is ValueType.TENSOR
                if gives_tensor and new.value_type is ValueType.SOMETHING:
                    new.value_type = ValueType.TENSOR
    result = copies[output.args[0]]
    last.replace_all_uses_with(result)
    for node in reversed(match.nodes):
        if not node.users:
            graph.erase_node(node)
    return result


def _repeat_layer(graph: fx.Graph, original: fx.Node, new_input: fx.Node) -> fx.Node:
    old_input = original.args[0] if original.args else original.kwargs["input"]
    return copy_node(graph, original, lambda node: new_input if node is old_input else node)


def _constants(match: Match, module: nn.Module) -> dict[str, Any]:
    constants = {}
    for parameter in match.pattern.parameters:
        value = match.captured[parameter.name]
        if parameter.role == "layer":
            value = nn.Identity() if value is None else captured_layer(value, parameter, module)
        if parameter.role != "tensor":
            constants[parameter.name] = value
    return constants
