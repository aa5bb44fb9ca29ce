"""Gives a layer with complex or integer weights a kind of its own, which no target quantizes."""

import dataclasses

import torch
from torch import fx, nn

from fxquant.ir.facts import facts, is_constant, op_of
from fxquant.ir.op import WEIGHTED
from fxquant.normalize.constants import evaluate


def mark_weight_dtypes(graph: fx.Graph, module: nn.Module) -> None:
    for node in graph.nodes:
        op = op_of(node)
        weight = op.options.get("weight") if op.kind in WEIGHTED else None
        if isinstance(weight, fx.Node) and is_constant(weight):
            dtype = _dtype_of(weight, module)
            if not dtype.is_floating_point:
                family = "complex" if dtype.is_complex else "integer"
                facts(node).op = dataclasses.replace(op, kind=f"{family}_{op.kind}")


def _dtype_of(constant: fx.Node, module: nn.Module) -> torch.dtype:
    # In train mode, computing a weight would move a spectral norm's vectors.
    is_computed = constant.op != "get_attr"
    training = [inner for inner in module.modules() if inner.training] if is_computed else []
    try:
        for inner in training:
            inner.training = False
        with torch.no_grad():
            return evaluate(constant, module).dtype
    finally:
        for inner in training:
            inner.training = True
