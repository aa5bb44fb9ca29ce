"""Writes ONNX in QDQ form, shaped so that ONNX Runtime picks its integer kernels."""

import tempfile
from pathlib import Path

import onnx_ir as ir
import onnx_ir.passes.common
import onnxscript.optimizer
import torch
from torch import nn

from fxquant.backends.onnx import kernels, layers, movement, session, translation
from fxquant.deployment import capture
from fxquant.deployment.capture import ExportOptions, Runner
from fxquant.errors import ExportError, first_line
from fxquant.prepared.root import store_of
from fxquant.util.copying import structural_copy
from fxquant.util.values import Arguments

_LARGEST_SINGLE_FILE = 2**31 - 2**27  # protobuf's limit, less room for the graph


def write(model: nn.Module, path: Path, example: Arguments, options: ExportOptions) -> Runner:
    save(build(model, example, options), path)
    # The file is checked as a CPU that does not saturate would run it.
    return session.runner(path, fuses=not _saturates_here(model))


def compile_model(model: nn.Module, example: Arguments) -> Runner:
    if _saturates_here(model):
        raise ExportError(
            "This CPU has no VNNI, so ONNX Runtime's kernels would saturate on full-range weights. "
            "Prepare the model with target='onnxruntime', which is exact on any CPU."
        )
    with tempfile.TemporaryDirectory() as folder:
        return write(model, Path(folder, "model.onnx"), example, ExportOptions())


def _saturates_here(model: nn.Module) -> bool:
    return store_of(model, "export").target.weight_limit > 64 and session.kernels_saturate()


def save(model: ir.Model, path: Path) -> None:
    size = sum(
        v.const_value.nbytes for v in model.graph.initializers.values() if v.const_value is not None
    )
    external = f"{path.name}.data" if size > _LARGEST_SINGLE_FILE else None
    ir.save(model, path, format="protobuf", external_data=external)


def build(model: nn.Module, example: Arguments, options: ExportOptions) -> ir.Model:
    model = structural_copy(model, clone=True)
    is_for_openvino = store_of(model, "export").target.runtime == "openvino"
    if not is_for_openvino:
        layers.respell(model)
    if options.dynamic_batch and all(t.shape[:1] == (1,) for t in capture.flat_inputs(example)):
        example = example.map(lambda t: torch.cat((t, t)))  # torch 2.9 takes a 1 for a constant
    axes = [capture.free_axes(tensor, options) for tensor in capture.flat_inputs(example)]
    program = capture.capture(model, example, axes)
    try:
        with capture.quiet():
            program = translation.with_plain_attention(program)
            exported = torch.onnx.export(
                program,
                input_names=capture.input_names(model, example),
                opset_version=translation.OPSET,
                custom_translation_table=translation.TABLE,
                optimize=False,
                verbose=False,
            )
            assert exported is not None
            _simplify(exported.model)
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ExportError(
            f"ONNX has no form for one of the model's ops ({first_line(cause)}). Replace that op."
        ) from error
    graph = exported.model.graph
    kernels.drop_zero_biases(graph)
    kernels.fence_float_ops(graph, is_for_openvino)
    if not is_for_openvino:  # which fuses the plain form best
        kernels.choose_integer_ops(graph)
        movement.move_integers(graph)
        kernels.round_up_channels(graph)
        kernels.quantize_biases(graph)
    kernels.pack_narrow_weights(graph)
    _tidy(exported.model, axes)
    return exported.model


def _simplify(model: ir.Model) -> None:
    """Only what makes constants of constants: the exporter's other rewrites are slow."""
    common = ir.passes.common
    common.InlinePass()(model)
    onnxscript.optimizer.fold_constants(model)
    for step in (
        common.IdentityEliminationPass(),
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedOpsetsPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
    ):
        step(model)


def _tidy(model: ir.Model, axes: list[dict[int, str]]) -> None:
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
    names = {
        str(value.shape[axis]): name
        for value, free in zip(graph.inputs, axes, strict=True)
        for axis, name in free.items()
        if value.shape and name == "batch"
    }
    for value in (*graph.inputs, *graph.outputs):
        if value.shape is not None:
            value.shape = ir.Shape(
                [d if isinstance(d, int) else names.get(str(d), d) for d in value.shape]
            )
    for index, value in enumerate(graph.outputs):
        if not value.is_graph_input():
            value.name = f"output_{index}" if len(graph.outputs) > 1 else "output"
    ir.passes.common.NameFixPass()(model)
