"""Runs ONNX files in ONNX Runtime."""

import functools
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy
import onnx.parser
import onnx_ir as ir
import onnxruntime
import torch
from torch import Tensor

from fxquant.backends.half_precision import as_fed
from fxquant.deployment.protocol import Runner
from fxquant.errors import ExportError, first_line

Places = Mapping[str, str] | None  # in the user's code, by a node's name
_PROBE = """
<ir_version: 10, opset_import: ["" : 21]>
probe (uint8[16, 16] x, int8[16, 16] w) => (int32[16, 16] y) { y = MatMulInteger(x, w) }
"""


def _open(
    path: Path, options: onnxruntime.SessionOptions, places: Places
) -> onnxruntime.InferenceSession:
    options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
    try:
        return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors share no other base
        named = (places.get(word) for word in re.findall(r"\w+", str(error))) if places else ()
        place = next(filter(None, named), "")
        raise ExportError(
            f"ONNX Runtime cannot load {f'the op{place}' if place else 'the model'} "
            f"({first_line(error)}). Replace that op, or give it float32."
        ) from error


def optimized_graph(path: Path, places: Places = None) -> ir.Graph:
    """What a session with default options runs. Its weights cannot be read."""
    options = onnxruntime.SessionOptions()
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "weights"
        )
        _open(path, options, places)
        return ir.load(options.optimized_model_filepath).graph


def runner(path: Path, fuses: bool = True, places: Places = None) -> Runner:
    """Threads may share a session, and each call gets outputs of its own."""
    options = onnxruntime.SessionOptions()
    if not fuses:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runner_of(_open(path, options, places))


def runner_of(session: onnxruntime.InferenceSession) -> Runner:
    names = [value.name for value in session.get_inputs()]

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        feed = {name: as_fed(tensor).numpy() for name, tensor in zip(names, inputs, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return run


@functools.cache
def kernels_saturate() -> bool:
    """Whether this CPU's uint8 by int8 kernel adds pairs of products in 16 bits."""
    model = onnx.parser.parse_model(_PROBE).SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    feed = {"x": numpy.full((16, 16), 255, "uint8"), "w": numpy.full((16, 16), 127, "int8")}
    return bool((session.run(None, feed)[0] != 16 * 255 * 127).any())
