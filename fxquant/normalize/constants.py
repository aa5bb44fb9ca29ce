"""Finds what does not depend on the input, and the weighted ops that hide behind it."""

import dataclasses
import operator
import re
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.parametrize import ParametrizationList

from fxquant.ir import blocks
from fxquant.ir.facts import facts, is_constant, op_of
from fxquant.ir.op import WEIGHTED, Op
from fxquant.ir.reads import has_hooks
from fxquant.trace import bytecode, primitives
from fxquant.trace.attributes import join

_RANDOM = re.compile("rand|dropout|bernoulli|normal$|uniform|multinomial|empty|rrelu|gumbel")
_WITH_EFFECT = (
    *(primitives.assign, primitives.notify, primitives.throw),
    *(*blocks.MARKERS, *blocks.PLUMBING),
)


def fetch(module: nn.Module, path: str) -> Any:
    return operator.attrgetter(path)(module) if path else module


def evaluate(value: Any, module: nn.Module) -> Any:
    """The value of a node that does not depend on the input."""
    if not isinstance(value, fx.Node):
        return value
    args, kwargs = fx.node.map_arg((value.args, value.kwargs), lambda v: evaluate(v, module))
    if value.op == "get_attr":
        return fetch(module, str(value.target))
    if value.op == "call_method":
        return getattr(args[0], str(value.target))(*args[1:], **kwargs)
    function = fetch(module, value.target) if isinstance(value.target, str) else value.target
    return function(*args, **kwargs)


def mark_constants(graph: fx.Graph, module: nn.Module) -> None:
    for node in graph.nodes:
        facts(node).is_constant = _is_constant(node, module)
        if not facts(node).is_constant:
            facts(node).op = _with_weights(op_of(node), module)


def _is_constant(node: fx.Node, module: nn.Module) -> bool:
    op = op_of(node)
    if node.op in ("placeholder", "output") or op.opaque or op.inplace or facts(node).is_written:
        return False
    if node.op == "get_attr":
        path, _, name = str(node.target).rpartition(".")
        owner = fetch(module, path)
        return name not in vars(owner) or not (
            has_hooks(owner) or name in bytecode.assigned_attributes(owner)
        )
    if node.op == "call_module":
        return isinstance(fetch(module, str(node.target)), ParametrizationList)
    has_effect = blocks.is_one_of(node, _WITH_EFFECT) or isinstance(node.target, primitives.Builtin)
    if has_effect or _RANDOM.search(op.kind):
        return False
    return all(map(is_constant, node.all_input_nodes))


def _with_weights(op: Op, module: nn.Module) -> Op:
    """Read ``x @ weight`` and ``addmm`` as linear, and look through casts of a weight."""
    if op.kind in WEIGHTED:
        operands = {
            key: _uncast(op.options[key]) for key in ("weight", "bias") if key in op.options
        }
        return dataclasses.replace(op, options=op.options | operands)
    if op.inplace or op.options or (op.kind, len(op.inputs)) not in (("matmul", 2), ("addmm", 3)):
        return op
    bias, x, weight = op.inputs if op.kind == "addmm" else (None, *op.inputs)
    bias, weight, transposed = _uncast(bias), _uncast(weight), True
    if isinstance(weight, fx.Node) and op_of(weight).kind == "transpose":
        source, *axes = op_of(weight).inputs
        if not axes or set(axes) in ({0, 1}, {-1, -2}):
            weight, transposed = source, False
    if _rank(weight, module) == 2 and (bias is None or _rank(bias, module) == 1):
        return Op("linear", (x,), {"weight": weight, "bias": bias, "transposed": transposed})
    return op


def _uncast(value: Any) -> Any:
    while isinstance(value, fx.Node) and op_of(value).kind == "cast":
        if not is_constant(op_of(value).inputs[0]):
            break
        value = op_of(value).inputs[0]
    return value


def _rank(value: object, module: nn.Module) -> int | None:
    if isinstance(value, fx.Node) and value.op == "get_attr" and is_constant(value):
        tensor = fetch(module, str(value.target))
        return tensor.dim() if isinstance(tensor, Tensor) and tensor.is_floating_point() else None
    return None


def weight_source(weight: fx.Node, module: nn.Module) -> str | None:
    """The path of the parameter that a weight is, or is computed from."""
    pending = [weight]
    while pending:
        node = pending.pop()
        if node.target is primitives.hooked_weight:
            return join(str(node.all_input_nodes[0].target), str(node.args[1]))
        if node.op == "call_module" and is_constant(node):
            return str(node.target).replace("parametrizations.", "")
        if (_rank(node, module) or 0) >= 2:
            return str(node.target)
        pending += reversed(node.all_input_nodes)
    return None


def shape_of_constant(node: fx.Node, module: nn.Module) -> torch.Size:
    if node.op == "get_attr":
        return fetch(module, str(node.target)).shape
    # Out of train mode, computing it leaves a spectral norm's vectors alone.
    modes = {inner: inner.training for inner in module.modules() if inner.training}
    try:
        for inner in modes:
            inner.training = False
        with torch.no_grad():
            return evaluate(node, module).shape
    finally:
        for inner in modes:
            inner.training = True
