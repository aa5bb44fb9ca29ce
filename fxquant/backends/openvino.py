"""OpenVINO, which reads the ONNX form."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import openvino
import torch
from torch import Tensor, nn

from fxquant.backends import onnx
from fxquant.deployment.capture import ExportOptions, Runner
from fxquant.errors import ExportError, first_line
from fxquant.util.values import Arguments


def write(model: nn.Module, path: Path, example: Arguments, options: ExportOptions) -> Runner:
    graph = onnx.build(model, example, options)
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


def compile_model(model: nn.Module, example: Arguments) -> Runner:
    with tempfile.TemporaryDirectory() as folder:
        return write(model, Path(folder, "model.onnx"), example, ExportOptions())


def compiled(path: Path) -> Any:
    # On CPUs that have it, OpenVINO would compute the float islands in bfloat16.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    return openvino.Core().compile_model(str(path), "CPU", settings)


def runner(model: Any) -> Runner:
    request = model.create_infer_request()

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = request.infer(
            [tensor.detach().contiguous().numpy() for tensor in inputs], share_inputs=True
        )
        return [torch.from_numpy(output) for output in outputs.to_tuple()]

    return run
