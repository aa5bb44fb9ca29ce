"""The integer format for custom hardware: a JSON graph, its tensors, and an interpreter of it."""

import json
from pathlib import Path

import safetensors.torch
from torch import nn

from fxquant.backends.reference.builder import build
from fxquant.backends.reference.interpreter import Interpreter
from fxquant.deployment import capture
from fxquant.deployment.capture import ExportOptions, Runner
from fxquant.util.values import Arguments


def write(model: nn.Module, path: Path, example: Arguments, options: ExportOptions) -> Runner:
    document, tensors = build(model, example)
    if options.test_vectors:
        values = Interpreter(document, tensors).values(capture.flat_inputs(example))
        tensors |= {f"vectors/{name}": value for name, value in values.items()}
    graph_file, tensor_file = path.with_suffix(".json"), path.with_suffix(".safetensors")
    document["tensors"] = tensor_file.name
    graph_file.write_text(json.dumps(document, indent=1, allow_nan=False), encoding="utf-8")
    safetensors.torch.save_file(
        {k: t.contiguous().clone() for k, t in tensors.items()}, tensor_file
    )
    stored = safetensors.torch.load(tensor_file.read_bytes())
    return Interpreter(json.loads(graph_file.read_text("utf-8")), stored).run


def compile_model(model: nn.Module, example: Arguments) -> Runner:
    return Interpreter(*build(model, example)).run
