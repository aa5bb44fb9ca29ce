"""Runs integer .tflite files in tflite-micro, and compiles them for Arm's Ethos-U with Vela.

It needs two more packages: pip install tflite-micro ethos-u-vela
"""

import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy
import torch
import torchvision
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from common import networks
from tflite_micro.python.tflite_micro import runtime
from torch import nn

import fxquant

MODELS = {
    "MobileNetV2": (torchvision.models.mobilenet_v2, 96),
    "MobileNetV3-Small": (torchvision.models.mobilenet_v3_small, 96),
    "LiteSegmenter": (networks.LiteSegmenter, 176),
}


@torch.no_grad()
def write(model: nn.Module, side: int, path: Path) -> None:
    batches = torch.randn(2, 8, 3, side, side)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = None
    model(batches[0])  # random weights need fitted statistics, or their values vanish
    prepared = fxquant.auto_prepare(model.eval(), target="litert")
    fxquant.calibrate(prepared, list(batches), check_accuracy=False)
    example = batches[0, :1]
    fxquant.export(fxquant.convert(prepared), path, example, integer_io=True, channels_last=True)


def largest_difference(path: Path) -> int:
    """In codes, from LiteRT's reference kernels. Its fast ones break some ties the other way."""
    litert = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    run = litert.get_signature_runner()
    ((name, details),) = run.get_input_details().items()
    codes = numpy.random.default_rng(0).normal(0, 30, details["shape"]).clip(-128, 127)
    (wanted,) = run(**{name: codes.astype("int8")}).values()
    micro = runtime.Interpreter.from_file(str(path), arena_size=1 << 24)
    micro.set_input(codes.astype("int8"), 0)
    micro.invoke()
    assert wanted.std() > 1
    return int(abs(micro.get_output(0).astype(int) - wanted).max())


def placement(path: Path) -> dict[str, int]:
    """How many operators Vela puts on the CPU, and on the NPU."""
    chip = ["--accelerator-config", "ethos-u55-128", "--output-dir", str(path.parent)]
    text = subprocess.check_output([sys.executable, "-m", "ethosu.vela", path, *chip], text=True)
    return {unit: int(count) for unit, count in re.findall(r"(\w+) operators = (\d+)", text)}


def main() -> None:
    torch.manual_seed(0)
    warnings.simplefilter("ignore", fxquant.AccuracyWarning)  # the weights are random
    is_right = True
    for name, (build, side) in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            write(build(), side, path := Path(folder, "model.tflite"))
            difference, units = largest_difference(path), placement(path)
        print(
            f"{name}: tflite-micro within {difference} codes; Vela's operators: {units}", flush=True
        )
        is_right &= difference <= 1 and (units["CPU"] == 0 or "MobileNet" not in name)
    sys.exit(0 if is_right else 1)


if __name__ == "__main__":
    main()
