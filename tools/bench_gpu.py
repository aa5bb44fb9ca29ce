"""A QAT step on a GPU, over the float step and beside torch.ao. Run it on a quiet machine.

Each model's contenders have a process each. All are built at once, and then they take turns.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Iterable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import timm
import torch
import torchvision
from common import peers
from torch import Tensor, nn

import fxquant

MODELS = {
    "ResNet-18": torchvision.models.resnet18,
    "MobileNetV3-Small": torchvision.models.mobilenet_v3_small,
    "ViT-Tiny": partial(timm.create_model, "vit_tiny_patch16_224"),
}
EAGER = ("float", "fxquant", "no Triton", "torch.ao")


class Setting(NamedTuple):
    batch: int = 32
    is_mixed: bool = False  # bfloat16 autocast, and channels-last
    learn_ranges: bool = False
    is_frozen: bool = False
    contenders: tuple[str, ...] = EAGER


SETTINGS = {
    "float32": Setting(),
    "mixed": Setting(128, is_mixed=True),
    "learned": Setting(learn_ranges=True),
    "frozen": Setting(is_frozen=True),
    "compiled": Setting(contenders=("float", "fxquant", "float compiled", "fxquant compiled")),
}
ROUNDS, STEPS = 9, 3
Pipes = dict[tuple[str, str], Connection]  # by model and contender


class Trainee:
    """One contender's model, in one setting."""

    def __init__(self, name: str, contender: str, setting: Setting) -> None:
        torch.manual_seed(0)
        model, x = MODELS[name]().cuda(), torch.randn(setting.batch, 3, 224, 224, device="cuda")
        if contender == "torch.ao":
            model = peers.torch_ao_qat(model, x).cuda()
        elif not contender.startswith("float"):
            config = fxquant.Config(learn_ranges=setting.learn_ranges)
            model = fxquant.auto_prepare(model, config=config)
        if setting.is_mixed:
            model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
        self.model, self.x, self.setting = model, x, setting
        self.optimizer, start = torch.optim.SGD(model.parameters(), 1e-3), time.perf_counter()
        for _ in range(3):  # these set the ranges, and show that learned ones are in an optimizer
            self.step()
            self.optimizer.step()
        if setting.is_frozen and contender == "float":
            model.apply(lambda module: isinstance(module, nn.BatchNorm2d) and module.eval())
        elif setting.is_frozen:
            model.apply(torch.ao.nn.intrinsic.qat.freeze_bn_stats)
            model.apply(torch.ao.quantization.disable_observer)
        if contender.endswith("compiled"):
            self.model = torch.compile(model)
        self.milliseconds()
        self.first_seconds = time.perf_counter() - start

    def loss(self) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=self.setting.is_mixed):
            return self.model(self.x).float().square().mean()

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.loss().backward()

    def milliseconds(self) -> float:
        self.step()  # the process has been idle
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS):
            self.step()
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start) / STEPS

    def launches(self) -> int:
        """Kernels, copies and fills, as the profiler sees them."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.step()
            torch.cuda.synchronize()
        return sum(event.device_type.name == "CUDA" for event in profile.events())

    def kept_bytes(self) -> int:
        """What a forward leaves allocated, with the parameters and the input."""
        before, loss = torch.cuda.memory_allocated(), self.loss()
        kept = torch.cuda.memory_allocated() - before
        loss.backward()
        return kept + sum(tensor.nbytes for tensor in (self.x, *self.model.parameters()))

    def start_seconds(self) -> float:
        return self.first_seconds


def serve(name: str, contender: str, pipe: Connection) -> None:
    """Builds a trainee, or calls a method of the last one. A peer's failure is a result."""
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", fxquant.FallbackWarning)
    torch.set_num_threads(1)
    os.environ["FXQUANT_TRITON"] = str(int(contender != "no Triton"))
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:  # for a cold start
        trainee = None
        while request := pipe.recv():
            if isinstance(request, str):
                pipe.send(getattr(trainee, request)())
                continue
            trainee, build = None, partial(Trainee, name, contender, request)
            torch.cuda.empty_cache()
            trainee = peers.attempt(contender, build) if contender == "torch.ao" else build()
            pipe.send(trainee is not None)


def start(name: str, contender: str) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    context.Process(target=serve, args=(name, contender, theirs)).start()
    return ours


def ask_all(pipes: Pipes, request: object) -> dict[tuple[str, str], Any]:
    for pipe in pipes.values():
        pipe.send(request)
    return {key: pipe.recv() for key, pipe in pipes.items()}


def built(pipes: Pipes, setting: Setting) -> Pipes:
    chosen = {key: pipe for key, pipe in pipes.items() if key[1] in setting.contenders}
    return {key: pipes[key] for key, works in ask_all(chosen, setting).items() if works}


def show(title: str, figures: dict[tuple[str, str], str]) -> None:
    for model in dict.fromkeys(name for name, _ in figures):
        row = (f"{who} {figure}" for (name, who), figure in figures.items() if name == model)
        print(f"{model}, {title}: {', '.join(row)}", flush=True)


def time_steps(pipes: Pipes, title: str) -> None:
    times: dict[tuple[str, str], list[float]] = {key: [] for key in pipes}
    for key in list(pipes) * ROUNDS:
        times[key].append(ask_all({key: pipes[key]}, "milliseconds")[key])
    medians = {key: statistics.median(each) for key, each in times.items()}
    kept, figures = ask_all(pipes, "kept_bytes"), {}
    for key, ms in medians.items():
        plain = key[0], "float"
        figures[key] = f"{ms:.1f} ms ({ms / medians[plain]:.2f}, {kept[key] / kept[plain]:.2f})"
    show(title, figures)


def measure(pipes: Pipes, labels: Iterable[str]) -> None:
    for index, label in enumerate(labels):
        ready = built(pipes, SETTINGS[label])
        time_steps(ready, f"{label}, batch {SETTINGS[label].batch}")
        if not index or label == "compiled":
            seconds = ask_all(ready, "start_seconds")
            show("first steps", {key: f"{each:.1f} s" for key, each in seconds.items()})
    # Last, since the profiler may leave a process slower.
    counts = ask_all(built(pipes, SETTINGS["float32"]), "launches")
    show("launches", {key: str(count) for key, count in counts.items()})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--settings", nargs="+", default=list(SETTINGS), choices=SETTINGS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("There is no GPU, so nothing was measured.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print("In brackets: the time, and the memory kept for backward, each over float's.")
    contenders = dict.fromkeys(c for label in options.settings for c in SETTINGS[label].contenders)
    pipes = {(name, each): start(name, each) for name in options.models for each in contenders}
    try:
        measure(pipes, options.settings)
    finally:
        for process in multiprocessing.active_children():
            process.terminate()


if __name__ == "__main__":
    main()
