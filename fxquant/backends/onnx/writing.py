"""Writes ONNX in QDQ form, shaped so that ONNX Runtime picks its integer kernels."""

from pathlib import Path

import onnx_ir as ir
import onnx_ir.passes.common
from google.protobuf.message import DecodeError
from torch import nn

from fxquant.backends import ports
from fxquant.backends.onnx import (
    channels,
    ends,
    execution,
    explicit,
    factors,
    kernels,
    layers,
    movement,
    naming,
    opsets,
    products,
    recording,
    session,
    tensorrt,
)
from fxquant.deployment.protocol import BackendJob, Runner, follow_call
from fxquant.errors import ExportError
from fxquant.spec.targets import Target

_EXPLICIT = ("qnn", "tensorrt")  # runtimes that take an op as integer only between quantizers
_LARGEST_SINGLE_FILE = 2**31 - 2**27  # protobuf's limit, less room for the graph


def write(job: BackendJob, path: Path) -> Runner:
    model, labels = build(job)
    save(model, path)
    places, sides = model.meta[naming.PLACES], ends.ports_of(model)
    del model
    # For another runtime's target the file is only checked here. That runtime picks its kernels.
    is_own = job.target.runtime == "onnxruntime"
    chosen = execution.kernels_in(session.optimized_graph(path, places), labels) if is_own else None
    # The file is checked as a CPU that does not saturate would run it.
    fuses = job.target.runtime not in _EXPLICIT and not _saturates_here(job.target)
    return ports.like_the_model(session.runner(path, fuses, places), chosen, *sides)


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
    model, is_widened = _translated(job, is_for_openvino)
    ir.passes.common.RemoveUnusedNodesPass()(model)
    _make_contiguous(model.graph)
    ir.passes.common.DeduplicateHashedInitializersPass()(model)
    ir.passes.common.CommonSubexpressionEliminationPass()(model)
    graph = model.graph
    factors.fold_into_norms(graph)
    products.expand(model, is_for_runtime := job.target.runtime == "onnxruntime")
    kernels.drop_zero_biases(graph)
    if is_for_runtime:
        kernels.expand_weights_at_load(graph)
    is_explicit = job.target.runtime in _EXPLICIT
    if is_explicit:
        explicit.arrange(graph, job.target)
    else:
        kernels.fence_float_ops(graph, is_for_openvino)
    if not (is_explicit or is_for_openvino):  # which fuses the plain form best
        kernels.choose_integer_ops(graph)
        movement.move_integers(graph)
        kernels.requantize_as_add(graph)
        channels.move_strides_into_channels(graph)
        channels.round_up_channels(graph)
        kernels.convolve_into_floats(graph)
        kernels.quantize_biases(graph)
    if is_widened:
        kernels.store_in_float16(graph)
    if opset >= opsets.WITH_INT4 and not is_explicit:
        kernels.pack_narrow_weights(graph)
    opsets.rewrite_for(model, opset)
    if job.target.runtime == "tensorrt":
        ir.passes.common.RemoveUnusedNodesPass()(model)
        tensorrt.warn_of_refused(graph)
    labelled = execution.computing_nodes(graph)
    places = {node: naming.place_of(node) for node in graph}
    naming.strip(model)
    naming.name_ends(model, job.input_names, job.options["output_names"], axes)
    ends.convert(model, job.options["integer_io"], job.options["channels_last"], is_for_openvino)
    model.meta[naming.PLACES] = {str(node.name): places[node] for node in graph if node in places}
    model.metadata_props.update(job.options["metadata"] or {})
    return model, {str(node.name): op for node, op in labelled.items() if node.graph}


def _make_contiguous(graph: ir.Graph) -> None:
    """Older releases of onnx-ir cannot hash a transposed constant."""
    for value in graph.initializers.values():
        if (known := value.const_value) is not None and not known.numpy().flags.c_contiguous:
            value.const_value = ir.tensor(known.numpy().copy(), known.dtype, value.name)


def _translated(job: BackendJob, is_for_openvino: bool) -> tuple[ir.Model, bool]:
    """The model in plain QDQ form, and whether it has been widened from half precision."""

    def edit(model: nn.Module) -> None:
        products.respell(model)
        if not is_for_openvino:
            layers.respell(model)

    can_record = not (any(job.dynamic_axes) or products.layers_of(job.model))
    if can_record and (model := follow_call(job, edit, recording.recorded)):
        return model, False
    from fxquant.backends.onnx import exporting  # slow to import

    return exporting.exported(job, edit)
