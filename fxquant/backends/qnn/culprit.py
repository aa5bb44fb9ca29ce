"""Finds the op at which the HTP's results part from a CPU's, for the message of a failed check."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx_ir as ir
import onnx_ir.passes.common
import torch
from torch import Tensor

from fxquant.backends.onnx import editing, session
from fxquant.backends.onnx.writing import save
from fxquant.deployment.protocol import Runner

_FUSED = ("DequantizeLinear", "QuantizeLinear", "Relu", "Clip")  # into the op before them
_SHARE = 0.3


def straying_node(
    path: Path, inputs: Sequence[Tensor], on_htp: Callable[[Path], Runner]
) -> ir.Node | None:
    """The first that adds much to the difference, in a copy of the file that gives every result."""
    model = ir.load(path, format="protobuf")
    ir.passes.common.ShapeInferencePass()(model)
    graph = model.graph
    graph.outputs[:] = probes = list(filter(_can_be_probed, _computed(graph)))
    if not probes:
        return None
    with tempfile.TemporaryDirectory() as folder:
        save(model, copy := Path(folder, "probed.onnx"))
        results = zip(session.runner(copy, fuses=False)(inputs), on_htp(copy)(inputs), strict=True)
    errors = {probe: _error(*pair) for probe, pair in zip(probes, results, strict=True)}
    added = {}
    for value in _computed(graph):
        inherited = max(errors.get(x, 0.0) for x in value.producer().inputs)  # type: ignore[union-attr, arg-type]
        added[value] = errors.setdefault(value, inherited) - inherited
    # Later ops may magnify a fault, so an early one counts for more.
    least = max(added.values()) * _SHARE
    node = next(value for value, error in added.items() if error >= least).producer()
    while node is not None and node.op_type in _FUSED:
        node = next(iter(node.predecessors()), None)
    return node


def _computed(graph: ir.Graph) -> list[ir.Value]:
    """From the inputs, and so not weights."""
    found = dict.fromkeys(graph.inputs)
    for node in graph:
        if any(x in found for x in node.inputs):
            found.update(dict.fromkeys(node.outputs))
    return list(found)[len(graph.inputs) :]


def _can_be_probed(value: ir.Value) -> bool:
    """To read a result before its quantizer would turn an integer kernel into a float one."""
    user = editing.only_user(value)
    is_fused = user is not None and user.op_type in _FUSED
    return bool(value.name) and value.dtype == ir.DataType.FLOAT and not is_fused


def _error(wanted: Tensor, got: Tensor) -> float:
    wanted, got = (torch.nan_to_num(x).double().clamp(-1e4, 1e4).flatten() for x in (wanted, got))
    return float((got - wanted).norm() / wanted.norm().clamp(min=1e-12))
