"""Turns a pattern's function into the graphs that it stands for."""

import inspect
import itertools
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from torch import Tensor, fx, nn

from fxquant.errors import PatternError
from fxquant.ir.facts import op_of
from fxquant.ir.reasons import Refusal
from fxquant.normalize import normalize
from fxquant.normalize.arguments import named_arguments
from fxquant.normalize.spellings import kinds_of_layer, options_of_layer
from fxquant.stored import Stored
from fxquant.trace.exclusions import TraceExclusions
from fxquant.trace.instructions import unknown_python
from fxquant.trace.tracer import trace
from fxquant.util.torch_private import (
    child_table,
)


@dataclass(frozen=True)
class Parameter(Stored):
    name: str
    role: Literal["tensor", "number", "layer"]
    classes: tuple[type[nn.Module], ...] = ()
    optional: bool = False


@dataclass(eq=False)
class Step(Stored):
    """One op of a template. Its operands are steps, parameters or literals."""

    kind: str | None
    inputs: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)
    layer: Parameter | None = None
    # What a captured stock layer may be: kinds, each with the options that it fixes.
    layer_kinds: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    arguments: dict[str, Any] | None = None  # the operands and options again, all by name


class _Captured(nn.Module):
    """Stands for a layer parameter."""


def location(function: Callable[..., Any]) -> str:
    code = function.__code__
    return f"{code.co_filename}:{code.co_firstlineno}"


def fail(function: Callable[..., Any], problem: str, where: str | None = None) -> NoReturn:
    raise PatternError(f"Pattern {function.__name__} ({where or location(function)}): {problem}")


def parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    if not isinstance(function, types.FunctionType):
        raise PatternError(f"A pattern is a plain function, not {function!r}.")
    try:
        hints = typing.get_type_hints(function)
    except NameError as error:
        fail(function, f"an annotation cannot be resolved ({error}). Import it at module level.")
    parameters = [
        _parameter(function, n, hints.get(n)) for n in inspect.signature(function).parameters
    ]
    if not any(parameter.role == "tensor" for parameter in parameters):
        fail(function, "it has no input. Annotate at least one parameter as Tensor.")
    return parameters


def _parameter(function: Callable[..., Any], name: str, hint: Any) -> Parameter:
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    members = set(typing.get_args(hint)) if is_union else {hint}
    classes = tuple(
        m for m in (typing.get_args(hint) if is_union else [hint]) if m is not type(None)
    )
    if members == {Tensor}:
        return Parameter(name, "tensor")
    if members <= {int, float}:
        return Parameter(name, "number")
    if all(isinstance(cls, type) and issubclass(cls, nn.Module) for cls in classes):
        return Parameter(name, "layer", classes, optional=len(classes) < len(members))
    fail(
        function,
        f"parameter '{name}' needs an annotation: Tensor for an input, float for a constant, "
        "or module types (with | None if optional) for a layer.",
    )


def trace_function(
    function: Callable[..., Any], parameters: list[Parameter], absent: tuple[Parameter, ...] = ()
) -> fx.Graph:
    """The function as a normalized graph, in which each layer is a ``call_module``."""
    holder = nn.Module()
    for parameter in parameters:
        if parameter.role == "layer":
            holder.add_module(parameter.name, nn.Identity() if parameter in absent else _Captured())
    names = [parameter.name for parameter in parameters if parameter.role != "layer"]

    def forward(*values: Any) -> Any:
        return function(**dict(zip(names, values, strict=True)), **child_table(holder))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    vars(forward)["__signature__"] = inspect.Signature([inspect.Parameter(n, kind) for n in names])
    vars(holder)["forward"] = forward
    traced = trace(holder, "", TraceExclusions(leaf_types=(_Captured,)), lambda question: False)
    if isinstance(traced, Refusal):
        fail(function, f"it {traced.reason}. Write it as plain tensor code.", traced.source)
    normalize(traced.graph, holder)
    return traced.graph


def templates_of(function: Callable[..., Any], parameters: list[Parameter]) -> list[Step]:
    """The last step of each form of a pattern: one form for each choice of optional layers."""
    if unknown_python():  # no forward is a graph there, so there is nothing to match
        return []
    optional = [parameter for parameter in parameters if parameter.optional]
    choices = (itertools.combinations(optional, size) for size in range(len(optional) + 1))
    forms = (_template(function, parameters, absent) for absent in itertools.chain(*choices))
    return [form for form in forms if isinstance(form, Step)]


def _template(
    function: Callable[..., Any], parameters: list[Parameter], absent: tuple[Parameter, ...]
) -> Step | Parameter:
    by_name = {parameter.name: parameter for parameter in parameters}
    *nodes, output = trace_function(function, parameters, absent).nodes
    result, steps = output.args[0], dict[fx.Node, Any]()
    if not isinstance(result, fx.Node) or (result.op == "placeholder" and not absent):
        fail(function, "it must return one tensor, computed from its inputs.")
    used = _ancestors(result)
    if not absent and (idle := set(by_name) - {node.target for node in used}):
        fail(function, f"its result does not depend on '{min(idle)}'. Use or remove it.")
    for node in filter(used.__contains__, nodes):
        op = op_of(node)
        inputs, options = fx.node.map_arg((op.inputs, op.options), steps.__getitem__)
        if node.op == "placeholder":
            steps[node] = by_name[node.target]
        elif node.op == "call_module":
            layer = by_name[node.target]
            kinds = [(k, options_of_layer(c)) for c in layer.classes for k in kinds_of_layer(c)]
            steps[node] = Step(None, inputs, layer=layer, layer_kinds=kinds)
        else:
            steps[node] = step = Step(op.kind, inputs, dict(options))
            if (arguments := named_arguments(node)) is not None:
                step.arguments = dict(fx.node.map_arg(arguments, steps.__getitem__))
    return steps[result]


def _ancestors(node: fx.Node) -> set[fx.Node]:
    return {node}.union(*map(_ancestors, node.all_input_nodes))
