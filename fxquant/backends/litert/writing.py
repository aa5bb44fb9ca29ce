"""Writes ``.tflite`` files, and runs them in LiteRT's interpreter."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from ai_edge_litert.interpreter import Interpreter
from torch import Tensor

from fxquant.backends import ports
from fxquant.backends.half_precision import as_fed
from fxquant.backends.litert import flatbuffer, graph, integers, spelling, translation
from fxquant.backends.litert.graph import Node
from fxquant.backends.ports import Port
from fxquant.deployment.interface import default_output_names
from fxquant.deployment.protocol import BackendJob, Kernel, Runner
from fxquant.errors import ExportError, first_line

# Around an op's own node these convert, move or clamp.
_AUXILIARY = graph.MOVES | {"QUANTIZE", "DEQUANTIZE", "RELU", "RELU6", "MAXIMUM", "MINIMUM"}
_FLOATS = ("float32", "float16")


def write(job: BackendJob, path: Path) -> Runner:
    is_integer, is_channels_last = job.options["integer_io"], job.options["channels_last"]
    inputs, outputs = translation.translated(job.capture(), is_channels_last)
    images = [
        [is_channels_last and len(end.shape) == 4 and end.dtype in _FLOATS for end in ends]
        for ends in (inputs, outputs)
    ]
    outputs = spelling.spelled_out(integers.in_integers(outputs, is_integer))
    names = job.input_names, job.options["output_names"] or default_output_names(len(outputs))
    if is_integer:
        inputs, outputs = _with_integer_ends(inputs, outputs)
        left = (
            [name for name, end in zip(*side, strict=True) if end.dtype in _FLOATS]
            for side in zip(names, (inputs, outputs), strict=True)
        )
        ports.warn_of_floats(*left)
    outputs = _each_its_own(outputs)
    ends = dict(zip(names[0], inputs, strict=True)), dict(zip(names[1], outputs, strict=True))
    path.write_bytes(content := flatbuffer.serialized(*ends, job.options["metadata"] or {}))
    interpreter = load(content)
    details = interpreter.get_input_details(), interpreter.get_output_details()
    taken, given = (list(map(_port, *side)) for side in zip(details, images, strict=True))
    return ports.like_the_model(runner(interpreter), _kernels(outputs), taken, given)


def _with_integer_ends(inputs: list[Node], outputs: list[Node]) -> tuple[list[Node], list[Node]]:
    outputs = [graph.codes_behind(output) or output for output in outputs]
    uses, taken, new = graph.use_counts(outputs), dict[Node, Node](), dict[Node, Node]()
    for old in graph.in_order(outputs):
        source = old.inputs[0] if old.code == "QUANTIZE" else None
        if source is not None and source.code == graph.INPUT and uses[source] == 1:
            new[old] = taken[source] = source.but(dtype=old.dtype, encoding=old.encoding)
        else:
            new[old] = old.rewired(new)
    return [taken.get(x, x) for x in inputs], [new[output] for output in outputs]


def _each_its_own(outputs: Sequence[Node]) -> list[Node]:
    """A tensor has one name, so an input, a constant or a repeated output is copied."""
    return [
        y
        if y.inputs and y not in outputs[:index]
        else Node("RESHAPE", (y, graph.indices(y.shape)), y.shape, y.dtype, encoding=y.encoding)
        for index, y in enumerate(outputs)
    ]


def _port(details: dict[str, Any], is_channels_last: bool) -> Port:
    scale, zero_point = details["quantization"]
    return Port(is_channels_last, "int8", scale, zero_point) if scale else Port(is_channels_last)


def _kernels(outputs: Sequence[Node]) -> list[Kernel]:
    return [
        Kernel(
            node.code,
            node.encoding is not None and node.code != "QUANTIZE",
            (node.label,) if node.label and node.code not in _AUXILIARY else (),
        )
        for node in graph.in_order(outputs)
        if node.inputs
    ]


def load(content: bytes) -> Interpreter:
    try:
        interpreter = Interpreter(model_content=content, num_threads=torch.get_num_threads())
        interpreter.allocate_tensors()
    except (RuntimeError, ValueError) as error:
        raise ExportError(
            f"LiteRT cannot load the model ({first_line(error)}). Replace that op."
        ) from error
    return interpreter


def runner(interpreter: Interpreter) -> Runner:
    inputs = [each["index"] for each in interpreter.get_input_details()]
    outputs = [each["index"] for each in interpreter.get_output_details()]
    in_use = threading.Lock()  # it has one arena for its inputs, its work and its outputs

    def run(tensors: Sequence[Tensor]) -> list[Tensor]:
        with in_use:
            for index, tensor in zip(inputs, tensors, strict=True):
                interpreter.set_tensor(index, as_fed(tensor).numpy())
            interpreter.invoke()
            return [torch.as_tensor(interpreter.get_tensor(index)) for index in outputs]

    return run
