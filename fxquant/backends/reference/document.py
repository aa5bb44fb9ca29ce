"""The integer format while it is being written."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant.errors import OverflowWarning
from fxquant.layers.affine import round_
from fxquant.spec.number_format import Rounding
from fxquant.spec.targets import Target

FORMAT, FORMAT_VERSION = "fxquant-integer", 1


class Encoding(NamedTuple):
    """A tensor's qparams and limits, as the file gives them."""

    scale: float
    zero_point: int
    min: int
    max: int

    def clamped(self, low: float, high: float | None, rounding: Rounding) -> "Encoding":
        def code(value: float) -> int:
            steps = round_(torch.tensor(value / self.scale), rounding) + self.zero_point
            return int(steps.clamp(self.min, self.max))

        return self._replace(min=code(low), max=self.max if high is None else code(high))


class Value(NamedTuple):
    name: str
    encoding: Encoding


class Document:
    def __init__(self, target: Target) -> None:
        self.target, self.rounding = target, target.rounding
        self.inputs: list[dict[str, Any]] = []
        self.nodes: list[dict[str, Any]] = []
        self.outputs: list[str] = []
        self.tensors: dict[str, Tensor] = {}
        self.bias_shifts: dict[str, tuple[int, int]] = {}  # by layer: its bits, and its shift

    def add_input(self, name: str, example: Tensor) -> str:
        dtype = str(example.dtype).removeprefix("torch.")
        self.inputs.append({"name": f"input/{name}", "shape": list(example.shape), "dtype": dtype})
        return self.inputs[-1]["name"]

    def tensor(self, name: str, value: Tensor) -> str:
        self.tensors[name] = value
        return name

    def add(
        self, op: str, name: str, inputs: list[Any], encoding: Encoding | None, **fields: Any
    ) -> Any:
        """Integer inputs are ``Value``s. Tensors among the fields go to the tensor file."""
        node = {
            "op": op,
            "name": name,
            "inputs": [getattr(value, "name", value) for value in inputs],
        }
        if isinstance(inputs[0], Value):
            node["input_zero_points"] = [value.encoding.zero_point for value in inputs]
        for key, value in fields.items():
            node[key] = self.tensor(f"{name}.{key}", value) if isinstance(value, Tensor) else value
        self.nodes.append(node if encoding is None else node | {"output": encoding._asdict()})
        return name if encoding is None else Value(name, encoding)

    def finished(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        if self.bias_shifts:
            name, (bits, shift) = max(self.bias_shifts.items(), key=lambda item: item[1][1])
            warnings.warn(
                f"The bias of {name} overflows {bits} bits at the accumulator's scale, so it is "
                f"stored shifted by up to {shift} bits, as training simulated. The hardware must "
                f"apply bias_shift; {len(self.bias_shifts)} of the layers have one.",
                OverflowWarning,
                stacklevel=2,
            )
        return {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "target": self.target.name,
            "rounding": self.rounding,
            "accumulator_bits": self.target.accumulator_bits,
            "inputs": self.inputs,
            "outputs": self.outputs,
            "nodes": self.nodes,
        }, self.tensors
