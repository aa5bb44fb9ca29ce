"""Float against int8, on the target's runtime."""

from typing import Any

import torch
from torch import nn

from fxquant.calibration import calibrate
from fxquant.conversion import convert
from fxquant.deployment import lower, registry
from fxquant.errors import ExportError
from fxquant.preparation.prepare import auto_prepare
from fxquant.prepared.parts import parts_of
from fxquant.report import inspect
from fxquant.report.timing.clock import Timing, race
from fxquant.spec.config import Config
from fxquant.spec.targets import Target
from fxquant.util.copying import structural_copy
from fxquant.util.modes import set_mode
from fxquant.util.values import Arguments

_BLAMED = 6
_THIN = 32  # multiply-accumulates for each output value


def in_float(model: nn.Module, example_inputs: Any, target: Target) -> nn.Module:
    """The float model on the target's runtime, through the same exporter."""
    if target.runtime in ("x86", "reference"):
        return set_mode(structural_copy(model, clone=True), False)
    prepared = auto_prepare(model, target=target, config=Config(keep_float=["*"]), copy=True)
    with torch.no_grad():  # so that it has graphs for this kind of call
        Arguments.of(example_inputs).feed(set_mode(prepared, False))
    return lower(convert(prepared), example_inputs)


def benchmark(model: nn.Module, prepared: nn.Module, example_inputs: Any) -> Timing:
    example, prepared = Arguments.of(example_inputs), structural_copy(prepared, clone=True)
    target = parts_of(prepared, "benchmark").target
    if registry.by_name(target.runtime).backend.is_emulated:
        raise ExportError(
            f"{target.name} is only emulated here, so its speed cannot be measured. Export the "
            "model, and time the file on its device."
        )
    calibrate(prepared, [example], lambda model, batch: batch.feed(model))
    exact, fast = in_float(model, example_inputs, target), lower(convert(prepared), example_inputs)
    with torch.no_grad():
        times = race({"float": lambda: example.feed(exact), "int8": lambda: example.feed(fast)})
    speed_up = times["float"] / times["int8"]
    verdict = (
        f"On {target.name}, float takes {times['float']:.2f} ms and int8 {times['int8']:.2f} ms: "
    )
    figures = {"float_ms": times["float"], "int8_ms": times["int8"], "speed_up": speed_up}
    if speed_up >= 1:
        return Timing("benchmark", f"{verdict}{speed_up:.2f} times as fast.", figures, [])
    verdict += "int8 is slower. "
    verdict += (
        "This runtime is built to be exact, not fast."
        if target.runtime == "reference"
        else "The likely causes, by the values they touch:"
    )
    return Timing("benchmark", verdict, figures, _suspects(prepared))


def _suspects(prepared: nn.Module) -> list[dict[str, Any]]:
    """Ops whose conversions to and from integers are large beside the arithmetic that is saved."""
    suspects = []
    for row in inspect(prepared).ops:
        values = torch.Size(row.shape or [0]).numel()
        if row.boundary_elements and row.status == "float":
            suspects.append(
                (row.boundary_elements, row, f"float between integer ops: {row.reason}")
            )
        elif row.integer_kernel and row.macs and row.macs < _THIN * values:
            suspects.append(
                (
                    values,
                    row,
                    f"only {row.macs // values} products for each value it requantizes; try "
                    "keep_float",
                )
            )
        elif row.integer_kernel and row.group is None and not row.macs:
            suspects.append((values, row, "a kernel of its own in int8, where float fuses it"))
        elif row.integer_kernel and row.macs:
            suspects.append((0, row, "too small to repay quantizing its input"))
    suspects.sort(key=lambda suspect: -suspect[0])
    return [
        {"name": row.name, "op": row.op, "values": values, "why": why}
        for values, row, why in suspects[:_BLAMED]
    ]
