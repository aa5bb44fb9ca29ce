"""Names a graph's inputs, outputs and free axes, and strips what the exporter has noted."""

import re
from collections.abc import Mapping, Sequence

import onnx_ir as ir
import onnx_ir.passes.common

from fxquant.backends.onnx.editing import STACK_TRACE
from fxquant.deployment.interface import GuessedName
from fxquant.deployment.source_lines import place_in

PLACES = "places"  # in a model's meta, which no file holds: ``place_of`` each node, by its name


def place_of(node: ir.Node) -> str:
    return place_in(node.metadata_props.get(STACK_TRACE))


def strip(model: ir.Model) -> None:
    graph = model.graph
    ir.passes.common.RemoveUnusedNodesPass()(model)
    for node in graph:
        # The exporter's stack traces are larger than a small model, and hold the user's paths.
        node.metadata_props.clear()
        for value in node.outputs:
            value.metadata_props.clear()
            if not value.is_graph_output():
                value.shape = value.type = None
    graph.metadata_props.clear()
    for value in (*graph.inputs, *graph.initializers.values()):
        value.metadata_props.clear()


def name_ends(
    model: ir.Model,
    inputs: Sequence[str],
    outputs: Sequence[str] | None,
    axes: Sequence[Mapping[int, str]],
) -> None:
    graph = model.graph
    outputs = outputs or [GuessedName(f"output_{index}") for index in range(len(graph.outputs))]
    # By default a returned input keeps its name, and a repeated output has its last one.
    are_chosen = not all(isinstance(name, GuessedName) for name in outputs)
    for index, (value, name) in enumerate(zip(list(graph.outputs), outputs, strict=True)):
        # A value has one name, and this one has its own already.
        if are_chosen and (value.producer() is None or value in graph.outputs[:index]):
            graph.append(copy := ir.node("Identity", [value], name=f"Identity_output{index}"))
            copy.outputs[0].shape, copy.outputs[0].type = value.shape, value.type
            graph.outputs[index] = value = copy.outputs[0]
        value.name = name
    for value, name in zip(graph.inputs, inputs, strict=True):
        value.name = name
    _name_axes(graph, axes)
    ir.passes.common.NameFixPass()(model)


def _name_axes(graph: ir.Graph, axes: Sequence[Mapping[int, str]]) -> None:
    """An output's axis may be a formula in the inputs'."""
    names = {
        str(value.shape[axis]): name
        for value, free in reversed(list(zip(graph.inputs, axes, strict=True)))
        for axis, name in free.items()
        if value.shape and not isinstance(name, GuessedName)
    }

    def renamed(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int) or size.value is None:
            return size if isinstance(size, int) else None
        text = str(size)
        return names.get(text) or re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)

    for value in (*graph.inputs, *graph.outputs):
        if value.shape is not None:
            value.shape = ir.Shape(list(map(renamed, value.shape)))
