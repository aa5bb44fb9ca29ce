"""Runs exported files with ONNX Runtime and NumPy alone, as a deployment would."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy
import onnxruntime

Arrays = dict[str, Any]


class File:
    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)

    def __call__(self, inputs: Mapping[str, Any]) -> Arrays:
        """Inputs that the file does not take are left out."""
        feed = {v.name: numpy.asarray(inputs[v.name]) for v in self.session.get_inputs()}
        names = [value.name for value in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, feed), strict=True))

    def empty_cache(self, batch: int) -> Arrays:
        return {
            value.name: numpy.zeros((batch, value.shape[1], 0, value.shape[3]), "float32")
            for value in self.session.get_inputs()
            if value.name.startswith("past_key_values.")
        }


def cache_argument(model: Any) -> str:
    """Transformers has renamed it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def next_cache(outputs: Arrays) -> Arrays:
    return {
        name.replace("present.", "past_key_values."): array
        for name, array in outputs.items()
        if name.startswith("present.")
    }
