"""TensorRT engines of fxquant's files, beside those of the float models. It needs a GPU.

The weights are random. All engines are built first, and then they take turns.
"""

import multiprocessing
import statistics
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torchvision
from common import engines, peers
from torch import Tensor

import fxquant

MODELS = ("resnet18", "resnet50", "mobilenet_v2")
FORMS = {"float32": torch.float32, "float16": torch.float16, "int8": torch.float32}
SHAPE, ROUNDS, CALLS = (32, 3, 224, 224), 15, 20


def plan_of(name: str, form: str) -> bytes:
    warnings.simplefilter("ignore")
    model = torchvision.models.get_model(name).eval().to(FORMS[form])
    x = torch.randn(SHAPE, dtype=FORMS[form])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        if form == "int8":
            prepared = fxquant.auto_prepare(model, target="tensorrt")
            fxquant.calibrate(prepared, [x[:4]], check_accuracy=False)
            fxquant.export(fxquant.convert(prepared), path, x[:2], dynamic_batch=True)
        else:
            peers.export_float(model, x, path)
        return bytes(engines.build(path, x))


def milliseconds(engine: engines.Engine, x: Tensor) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    engine(x)
    start.record()
    for _ in range(CALLS):
        engine(x)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / CALLS


def main() -> None:
    if not (engines.PACKAGE and torch.cuda.is_available()):
        sys.exit("This needs TensorRT and a GPU, so nothing was measured.")
    print(f"{torch.cuda.get_device_name()}, {engines.PACKAGE} {engines.trt.__version__}")
    keys = [(name, form) for name in MODELS for form in FORMS]
    with multiprocessing.get_context("spawn").Pool(len(keys)) as pool:
        plans = dict(zip(keys, pool.starmap(plan_of, keys), strict=True))
    torch.cuda.set_stream(torch.cuda.Stream())  # on the default one, TensorRT waits after each call
    inputs = {form: torch.randn(SHAPE, dtype=dtype, device="cuda") for form, dtype in FORMS.items()}
    for name in MODELS:
        loaded = {form: engines.Engine(plans[name, form]) for form in FORMS}
        times = [[milliseconds(loaded[f], inputs[f]) for f in FORMS] for _ in range(ROUNDS)]
        for form, each in zip(FORMS, zip(*times, strict=True), strict=True):
            count = len(loaded[form].layers())
            print(f"{name}, {form}: {statistics.median(each):.2f} ms in {count} layers", flush=True)


if __name__ == "__main__":
    main()
