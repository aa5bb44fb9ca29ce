"""A QAT step with this code, over the same step with a release: bench_release.py [COMMIT]

Each version has a process of its own, and the two take turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODELS = {"resnet18": 8, "mobilenet_v3_small": 8, "vit_tiny_patch16_224": 4}  # with their batch


def serve(name: str, is_calibrated: bool, size: int) -> None:
    """Takes one step for each line that it reads, and prints the time."""
    import timm
    import torch
    import torchvision

    import fxquant

    torch.set_num_threads(1)
    torch.manual_seed(0)
    is_timm = name.startswith("vit")
    model = (
        timm.create_model(name, img_size=size) if is_timm else torchvision.models.get_model(name)
    )
    prepared, x = fxquant.auto_prepare(model), torch.randn(MODELS[name], 3, size, size)
    if is_calibrated:
        fxquant.calibrate(prepared, [x])
    for _ in sys.stdin:
        prepared.zero_grad()
        start = time.perf_counter()
        prepared(x).mean().backward()
        print(time.perf_counter() - start, flush=True)


def main() -> None:
    from common import releases

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default=releases.FIRST)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--steps", type=int, default=15, help="in each of the launches")
    parser.add_argument("--launches", type=int, default=3, help="a process has its own luck")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        environments = [dict(os.environ), releases.unpack(options.commit, Path(folder))]
        for name in MODELS:
            for start in ("uncalibrated", "calibrated"):
                command = [sys.executable, __file__, "--serve", name, start, str(options.size)]
                ratios = [
                    race(command, environments, options.steps) for _ in range(options.launches)
                ]
                spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
                print(f"{name}, {start}: {statistics.median(ratios):.3f} ({spread})", flush=True)


def race(command: list[str], environments: list[dict[str, str]], steps: int) -> float:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen(command, env=each, **pipes) for each in environments]

    def step(worker: subprocess.Popen) -> float:
        print(file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    ratios = [step(workers[0]) / step(workers[1]) for _ in range(3 + steps)][3:]
    for worker in workers:
        worker.communicate()
    return statistics.median(ratios)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(sys.argv[2], sys.argv[3] == "calibrated", int(sys.argv[4]))
    else:
        main()
