"""Writes OpenVINO's files from the ONNX form, and runs them."""

import queue
import tempfile
from collections.abc import Sequence
from pathlib import Path

import openvino
import torch
from torch import Tensor

from fxquant.backends import ports
from fxquant.backends.half_precision import as_fed
from fxquant.backends.onnx import ends
from fxquant.backends.onnx import writing as onnx
from fxquant.backends.openvino import execution
from fxquant.deployment.protocol import BackendJob, Runner
from fxquant.errors import ExportError, first_line


def write(job: BackendJob, path: Path) -> Runner:
    graph, labels = onnx.build(job)
    try:
        if path.suffix.lower() == ".onnx":
            onnx.save(graph, path)
        else:
            with tempfile.TemporaryDirectory() as folder:
                onnx.save(graph, source := Path(folder, "model.onnx"))
                read = openvino.Core().read_model(source)
                for key, value in graph.metadata_props.items():
                    read.set_rt_info(value, key)
                openvino.save_model(read, path, compress_to_fp16=False)
        model, labels = compiled(path), execution.friendly_names(graph.graph, labels)
        kernels = execution.kernels_in(model, labels)
        return ports.like_the_model(runner(model), kernels, *ends.ports_of(graph))
    except RuntimeError as error:
        raise ExportError(
            f"OpenVINO cannot load the model ({first_line(error)}). Replace that op."
        ) from error


def compiled(path: Path) -> openvino.CompiledModel:
    # On CPUs that have it, OpenVINO would compute the float islands in bfloat16.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    return openvino.Core().compile_model(str(path), "CPU", settings)


def runner(model: openvino.CompiledModel) -> Runner:
    """A request holds one call's tensors, so each running call has one to itself."""
    idle = queue.SimpleQueue[openvino.InferRequest]()

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        try:
            request = idle.get_nowait()
        except queue.Empty:
            request = model.create_infer_request()
        outputs = request.infer(  # which copies them out of the request
            [as_fed(tensor).contiguous().numpy() for tensor in inputs], share_inputs=True
        )
        idle.put(request)
        return [torch.from_numpy(output) for output in outputs.to_tuple()]

    return run
