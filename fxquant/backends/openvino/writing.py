"""Writes OpenVINO's files from the ONNX form, and runs them."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import openvino
import torch
from torch import Tensor

from fxquant.backends.onnx import writing as onnx
from fxquant.deployment.protocol import BackendJob, Runner
from fxquant.errors import ExportError, first_line


def write(job: BackendJob, path: Path) -> Runner:
    graph = onnx.build(job)
    try:
        if path.suffix.lower() == ".onnx":
            onnx.save(graph, path)
        else:
            with tempfile.TemporaryDirectory() as folder:
                onnx.save(graph, source := Path(folder, "model.onnx"))
                openvino.save_model(
                    openvino.Core().read_model(source), path, compress_to_fp16=False
                )
        return runner(compiled(path))
    except RuntimeError as error:
        raise ExportError(
            f"OpenVINO cannot load the model ({first_line(error)}). Replace that op."
        ) from error


def compiled(path: Path) -> openvino.CompiledModel:
    # On CPUs that have it, OpenVINO would compute the float islands in bfloat16.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    return openvino.Core().compile_model(str(path), "CPU", settings)


def runner(model: openvino.CompiledModel) -> Runner:
    request = model.create_infer_request()

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = request.infer(
            [tensor.detach().contiguous().numpy() for tensor in inputs], share_inputs=True
        )
        return [torch.from_numpy(output) for output in outputs.to_tuple()]

    return run
