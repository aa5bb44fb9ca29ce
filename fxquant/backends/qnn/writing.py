"""Writes ONNX for the HTP, runs it there, and finds the ops that the HTP refuses."""

import dataclasses
import functools
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime
import onnxruntime_qnn
from torch import Tensor

from fxquant.backends import ports
from fxquant.backends.onnx import editing, ends, movement, naming, session
from fxquant.backends.onnx import writing as onnx
from fxquant.backends.qnn import Qnn, culprit
from fxquant.deployment.protocol import BackendJob, Kernel, Runner
from fxquant.errors import ExportError, FallbackWarning, first_line, warn
from fxquant.util.lists import some

_PROVIDER = onnxruntime_qnn.get_ep_name()
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")
_EMULATED_CHIP = "43"  # Snapdragon 8 Gen 2. The default is older, and has no float16.
_FLOAT16_ERROR = 0.02  # its LSTM is off by 1.2%


def write(job: BackendJob, path: Path, allows_cpu: bool) -> Runner:
    model, labels = onnx.build(job)
    onnx.save(model, path)
    try:
        loaded, refused = _open(path, allows_cpu=False), {}
    except ExportError:
        loaded = _open(path, allows_cpu=True)
        if not (refused := _on_cpu(loaded)):
            raise
    places = {str(node.name): _place(node, model, labels) for node in model.graph}
    if refused:
        ops = dict.fromkeys(f"{op}{places.get(name, '')}" for name, op in refused.items())
        problem = f"The HTP refuses {some(list(ops))}."
        if not allows_cpu:
            raise ExportError(f"{problem} Replace such ops, or lower the parts between them.")
        warn(FallbackWarning(f"{problem} The file needs ONNX Runtime's CPU fallback for them."))
    kernels = [_kernel(node, labels, refused) for node in model.graph]
    kernels = [each for each in kernels if each.type not in _CONVERSIONS]
    inputs, outputs = ends.ports_of(model)
    run = ports.like_the_model(_in_turns(session.runner_of(loaded)), kernels, inputs, outputs)
    has_float16 = any(not (k.is_integer or k.type in movement.ON_INTEGERS) for k in kernels)
    return dataclasses.replace(
        run,
        float_error=_FLOAT16_ERROR * has_float16,
        advice=functools.partial(_advice, path, inputs, places),
    )


def _advice(
    path: Path, inputs: Sequence[ports.Port], places: Mapping[str, str], tensors: Sequence[Tensor]
) -> str:
    fed = [port.encoded(x) for port, x in zip(inputs, tensors, strict=True)]
    try:
        node = culprit.straying_node(path, fed, lambda file: session.runner_of(_open(file, True)))
    except ExportError as error:
        return f"The op at fault is unknown: {error}"
    if node is None:
        return ""
    return (
        f"The HTP parts from a CPU at {node.op_type}{places.get(str(node.name), '')}. "
        "Nothing was kept. Replace that op, or export the parts before and after it."
    )


@functools.cache
def _devices() -> list[Any]:
    if _PROVIDER not in (device.ep_name for device in onnxruntime.get_ep_devices()):
        library = onnxruntime_qnn.get_library_path()
        onnxruntime.register_execution_provider_library(_PROVIDER, library)
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == _PROVIDER]


def _open(path: Path, allows_cpu: bool) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    switch = "record_ep_graph_assignment_info" if allows_cpu else "disable_cpu_ep_fallback"
    options.add_session_config_entry(f"session.{switch}", "1")
    settings = {
        "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
        "offload_graph_io_quantization": "0",  # or the first and last quantizers are the CPU's
    }
    if Qnn.is_emulated:
        settings["soc_model"] = _EMULATED_CHIP
    try:
        options.add_provider_for_devices(_devices(), settings)
        return onnxruntime.InferenceSession(str(path), options, enable_fallback=False)
    except Exception as error:  # its errors share no other base
        raise ExportError(
            f"The HTP cannot load the model ({first_line(error)}). Replace that op."
        ) from error


def _on_cpu(loaded: onnxruntime.InferenceSession) -> dict[str, str]:
    """The type of each node that the HTP has left to the CPU, by its name."""
    parts = (p for p in loaded.get_provider_graph_assignment_info() if p.ep_name != _PROVIDER)
    nodes = {node.name: node.op_type for part in parts for node in part.get_nodes()}
    return {name: op for name, op in nodes.items() if op not in _CONVERSIONS} or nodes


def _place(node: ir.Node, model: ir.Model, labels: Mapping[str, str]) -> str:
    name = str(node.name)
    layer = f" in {labels[name]}" if name in labels else ""
    return f"{layer}{model.meta[naming.PLACES].get(name, '')}"


def _kernel(node: ir.Node, labels: Mapping[str, str], refused: Mapping[str, str]) -> Kernel:
    """The HTP computes an op in integers if quantizers surround it, and otherwise in float16."""
    name = str(node.name)
    is_integer = name not in refused and _is_between_quantizers(node)
    kind = f"cpu::{node.op_type}" if name in refused else node.op_type
    return Kernel(kind, is_integer, (labels[name],) if name in labels else ())


def _is_between_quantizers(node: ir.Node) -> bool:
    floats = [x for x in node.inputs if x is not None and editing.array_of(x) is None]
    user = editing.only_user(node.outputs[0])
    if user is not None and user.op_type in ("Relu", "Clip"):
        user = editing.only_user(user.outputs[0])
    reads_codes = all(editing.producer(x, "DequantizeLinear") for x in floats)
    return reads_codes and user is not None and user.op_type == "QuantizeLinear"


def _in_turns(run: Runner) -> Runner:
    in_use = threading.Lock()

    def locked(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with in_use:
            return run(inputs)

    return locked
