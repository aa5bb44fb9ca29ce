"""Writes ONNX in QDQ form, shaped so that ONNX Runtime picks its integer kernels."""

from pathlib import Path

import onnx_ir as ir
import onnx_ir.passes.common
import onnxscript.optimizer
import torch
from google.protobuf.message import DecodeError
from torch import nn

from fxquant.backends import half_precision
from fxquant.backends.onnx import (
    detection,
    execution,
    kernels,
    layers,
    movement,
    naming,
    opsets,
    recurrence,
    session,
    spellings,
    translation,
)
from fxquant.deployment import capture, detours
from fxquant.deployment.protocol import BackendJob, KnownRunner, Runner
from fxquant.deployment.source_lines import node_at_fault, place_in
from fxquant.errors import ExportError, first_line
from fxquant.spec.targets import Target

_LARGEST_SINGLE_FILE = 2**31 - 2**27  # protobuf's limit, less room for the graph


def write(job: BackendJob, path: Path) -> Runner:
    model, labels = build(job)
    save(model, path)
    places = model.meta[naming.PLACES]
    del model
    # For another runtime's target the file is only checked here. That runtime picks its kernels.
    is_own = job.target.runtime == "onnxruntime"
    chosen = execution.kernels_in(session.optimized_graph(path, places), labels) if is_own else None
    # The file is checked as a CPU that does not saturate would run it.
    run = session.runner(path, not _saturates_here(job.target), places)
    return run if chosen is None else KnownRunner(run, chosen)


def refuse_saturating_cpu(target: Target) -> None:
    if _saturates_here(target):
        raise ExportError(
            "This CPU has no VNNI, so ONNX Runtime's kernels would saturate on full-range weights. "
            "Prepare the model with target='onnxruntime', which is exact on any CPU."
        )


def _saturates_here(target: Target) -> bool:
    return target.weight_limit > 64 and session.kernels_saturate()


def keeps_weights_in(model_file: Path, data_file: Path) -> bool:
    try:
        graph = ir.load(model_file, format="protobuf").graph
    except (FileNotFoundError, DecodeError):
        return False
    tensors = (value.const_value for value in graph.initializers.values())
    return any(isinstance(t, ir.ExternalTensor) and t.location == data_file.name for t in tensors)


def save(model: ir.Model, path: Path) -> None:
    size = sum(
        v.const_value.nbytes for v in model.graph.initializers.values() if v.const_value is not None
    )
    external = f"{path.name}.data" if size > _LARGEST_SINGLE_FILE else None
    ir.save(model, path, format="protobuf", external_data=external)


def build(job: BackendJob) -> tuple[ir.Model, dict[str, str]]:
    """The model; and for each node that should become an integer kernel, its op in the plan."""
    if job.target.rounding != "half_even":
        raise ExportError(f"ONNX cannot round '{job.target.rounding}'. Export to .json.")
    is_for_openvino = job.target.runtime == "openvino"
    axes, opset = job.dynamic_axes, opsets.checked(job.options["opset"])
    program = _captured(job, is_for_openvino)
    if is_widened := _needs_float32(program):
        program = half_precision.widened(program)
    try:
        with capture.quiet():
            program = translation.without_idle_squeezes(translation.with_means(program))
            program = translation.with_plain_attention(translation.with_constant_items(program))
            exported = torch.onnx.export(
                program,
                opset_version=translation.OPSET,
                custom_translation_table=translation.TABLE | recurrence.TABLE | detection.TABLE,
                optimize=False,
                verbose=False,
            )
            assert exported is not None
            execution.label(exported)
            _simplify(exported.model)
    except torch.onnx.OnnxExporterError as error:
        raise ExportError(_lack_of_form(error)) from error
    graph = exported.model.graph
    kernels.drop_zero_biases(graph)
    kernels.fence_float_ops(graph, is_for_openvino)
    if not is_for_openvino:  # which fuses the plain form best
        kernels.choose_integer_ops(graph)
        movement.move_integers(graph)
        kernels.requantize_as_add(graph)
        kernels.round_up_channels(graph)
        kernels.quantize_biases(graph)
    if is_widened:
        kernels.store_in_float16(graph)
    if opset >= opsets.WITH_INT4:
        kernels.pack_narrow_weights(graph)
    opsets.rewrite_for(exported.model, opset)
    labelled = execution.computing_nodes(graph)
    places = {node: naming.place_of(node) for node in graph}
    naming.strip(exported.model)
    naming.name_ends(exported.model, job.input_names, job.options["output_names"], axes)
    exported.model.meta[naming.PLACES] = {
        str(node.name): places[node] for node in graph if node in places
    }
    exported.model.metadata_props.update(job.options["metadata"] or {})
    return exported.model, {str(node.name): op for node, op in labelled.items() if node.graph}


def _captured(job: BackendJob, is_for_openvino: bool) -> torch.export.ExportedProgram:
    def edit(model: nn.Module) -> None:
        recurrence.skip_size_checks(model)
        if not is_for_openvino:
            layers.respell(model)

    with recurrence.KeptWhole(), spellings.SpelledOut(), detours.when_captured(detection.detours()):
        return job.capture(job.dynamic_axes, edit)


def _needs_float32(program: torch.export.ExportedProgram) -> bool:
    """A float16 model with integer weights alone has no integer kernel to gain."""
    dtypes = half_precision.dtypes_at_work(program)
    rounds = program.graph.find_nodes(
        op="call_function", target=torch.ops.fxquant.requantize.default
    )
    return torch.bfloat16 in dtypes or any(node.meta["val"].dtype in dtypes for node in rounds)


def _lack_of_form(error: BaseException) -> str:
    node, cause = node_at_fault(error), error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    op = "one of the model's ops" if node is None else f"the op {node.target}"
    place = place_in(node.stack_trace if node else None)
    return (
        f"ONNX has no form for {op}{place} ({first_line(cause)}). "
        "Replace that op, or export the parts before and after it."
    )


def _simplify(model: ir.Model) -> None:
    """Only what makes constants of constants: the exporter's other rewrites are slow."""
    common = ir.passes.common
    common.InlinePass()(model)
    onnxscript.optimizer.fold_constants(model, should_fold=_works_on_vectors)
    for step in (
        common.IdentityEliminationPass(),
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedOpsetsPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
    ):
        step(model)


def _works_on_vectors(node: ir.Node) -> bool | None:
    """A bias or a scale must become a constant however long it is. None leaves it to the folder."""
    ranks = (len(v.shape) if v.shape is not None else 2 for v in node.inputs if v is not None)
    return (node.op_type in ("Add", "Slice", "Cast") and max(ranks) <= 1) or None
