"""A file's inputs and outputs under ``integer_io`` and ``channels_last``, in any format."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant.deployment.notes import ExportWarning
from fxquant.deployment.protocol import Kernel, KnownRunner, Runner
from fxquant.errors import warn
from fxquant.layers.affine import round_
from fxquant.spec.number_format import Rounding

OPTIONS = {"integer_io": False, "channels_last": False}
KEY = "fxquant.io"  # in a file's metadata
CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


class Port(NamedTuple):
    """How a file holds one of the model's float tensors. By default, as the model does."""

    is_channels_last: bool = False
    dtype: str | None = None  # of its codes
    scale: float = 1.0
    zero_point: int = 0
    rounding: Rounding = "half_even"

    def encoded(self, x: Tensor) -> Tensor:
        if self.dtype is not None:
            limits = torch.iinfo(dtype := getattr(torch, self.dtype))
            codes = round_(x.float() / self.scale, self.rounding) + self.zero_point
            x = codes.clamp(limits.min, limits.max).to(dtype)
        return x.permute(CHANNELS_LAST).contiguous() if self.is_channels_last else x

    def decoded(self, y: Tensor) -> Tensor:
        y = y if self.dtype is None else (y.float() - self.zero_point) * self.scale
        return y.permute(CHANNELS_FIRST) if self.is_channels_last else y

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Port":
        codes = {key: value for key, value in data.items() if key != "channels_last"}
        return cls(data.get("channels_last", False), **codes)

    def to_dict(self) -> dict[str, Any]:
        codes = {"dtype": self.dtype, "scale": self.scale, "zero_point": self.zero_point}
        return {"channels_last": self.is_channels_last} | (codes if self.dtype else {})


def is_image(tensor: Tensor) -> bool:
    return tensor.dim() == 4 and tensor.is_floating_point()


def like_the_model(
    run: Runner, kernels: Sequence[Kernel] | None, inputs: Sequence[Port], outputs: Sequence[Port]
) -> KnownRunner:
    """``run`` takes and gives what the file does."""
    if all(port == Port() for port in (*inputs, *outputs)):
        return KnownRunner(run, kernels)

    def adapted(tensors: Sequence[Tensor]) -> list[Tensor]:
        results = run([port.encoded(x) for port, x in zip(inputs, tensors, strict=True)])
        return [port.decoded(y) for port, y in zip(outputs, results, strict=True)]

    return KnownRunner(adapted, kernels, [port.scale if port.dtype else 0.0 for port in outputs])


def described(ports: Mapping[str, Port]) -> str:
    return json.dumps({name: port.to_dict() for name, port in ports.items() if port != Port()})


def warn_of_floats(inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """State is left out, as it only goes from one call to the next."""
    inputs = [name for name in inputs if not name.startswith("state.")]
    outputs = [name for name in outputs if not name.startswith("next_state.")]
    if inputs:
        warn(
            ExportWarning(
                f"integer_io leaves the input {', '.join(inputs)} in float, as no single quantizer "
                "is all that reads it. Move the float ops before the first layer out of the model; "
                "if there are none, calibrate with balance=False, which keeps one scale for all "
                "its channels."
            )
        )
    if outputs:
        warn(
            ExportWarning(
                f"integer_io leaves the output {', '.join(outputs)} in float, as no range is known "
                "for it. Move the float ops after the last layer out of the model; if there are "
                "none, prepare it for a target whose last layer rounds its result, as in "
                "Target.named(...).extend('rounded', ops={'linear': {'float_output': False}}), or "
                "the same with 'conv2d'."
            )
        )
