"""The time of a QAT step with this code, over that of the same step with a release.

Each version has a process of its own, and the two take turns. With --exported, it times the ONNX
files that each version makes of the pretrained models, in turns in one process. It then exits
with 1 if one of this code's is over 3% slower.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODELS = {"resnet18": 8, "mobilenet_v3_small": 8, "vit_tiny_patch16_224": 4}  # with their batch
MOST_SLOWDOWN, CALIBRATION_IMAGES, CALIBRATION_WINDOWS = 1.03, 8, 2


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


def write_file(case: str, folder: Path, name: str) -> None:
    """With whichever fxquant this process imports, and its default settings."""
    import torch
    from common import pretrained

    import fxquant

    model = pretrained.language_model() if case == "smollm2" else pretrained.vision_model(case)
    inputs = torch.load(folder / "inputs.pt")
    prepared = fxquant.auto_prepare(model, inputs[:1])
    fxquant.calibrate(prepared, inputs.chunk(2))
    fxquant.export(fxquant.convert(prepared), folder / name, inputs[:1])


def race_files(
    case: str, images: Path, environments: list[dict[str, str]], seconds: float, kept: Path | None
) -> float:
    """Prints and returns this code's time over the release's, at a batch of one."""
    import torch
    from common import data, peers, pretrained

    torch.set_num_threads(1)
    if case == "smollm2":
        inputs = pretrained.windows(pretrained.CALIBRATION_TOPICS, CALIBRATION_WINDOWS)[:, :64]
    else:
        photos = data.photographs(images)
        chosen = photos.images[photos.labels % 10 == 0]
        inputs = pretrained.normalized(case, chosen[:: -(-len(chosen) // CALIBRATION_IMAGES)])
    x, ratios, times = inputs[:1].contiguous(), [], ([], [])
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(kept or scratch, case)).mkdir(parents=True, exist_ok=True)
        torch.save(inputs.contiguous(), Path(folder, "inputs.pt"))
        names = ("today.onnx", "release.onnx")
        for name, environment in zip(names, environments, strict=True):
            command = [sys.executable, __file__, "--write", case, folder, name]
            if not (folder / name).exists():
                subprocess.run(command, env=environment, check=True)
        for order in ((0, 1), (1, 0)) * 2:  # a session has its own luck, and so has its turn
            sessions = {index: peers.onnx_session(Path(folder, names[index])) for index in order}
            for run in 2 * list(sessions.values()):
                run(x)
            first, end = len(times[0]), time.perf_counter() + seconds / 4
            while time.perf_counter() < end or len(times[0]) < first + 5:
                for index, run in sessions.items():
                    start = time.process_time()
                    run(x)
                    times[index].append(time.process_time() - start)
            pairs = zip(times[0][first:], times[1][first:], strict=True)
            ratios.append(statistics.median(today / release for today, release in pairs))
    today, release = (1e3 * statistics.median(each) for each in times)
    ratio, spread = statistics.median(ratios), f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(f"{case}: {ratio:.3f} ({spread}), {today:.1f} ms against {release:.1f}", flush=True)
    return ratio


def main() -> None:
    from common import pretrained, releases
    from common.options import add_names, parser_of

    parser = parser_of(__doc__)
    parser.add_argument("commit", nargs="?", default=releases.FIRST)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--steps", type=int, default=15, help="in each of the launches")
    parser.add_argument("--launches", type=int, default=3, help="a process has its own luck")
    parser.add_argument("--exported", type=Path, metavar="IMAGES", help="as for bench_imagenet.py")
    add_names(parser, "--cases", (*pretrained.VISION, "smollm2"))
    parser.add_argument("--seconds", type=float, default=12, help="to time each pair of files")
    parser.add_argument("--keep", type=Path, help="a folder for those files, to use them again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        environments = [dict(os.environ), releases.unpack(options.commit, Path(folder))]
        if options.exported:
            slower = [
                case
                for case in options.cases
                if race_files(case, options.exported, environments, options.seconds, options.keep)
                > MOST_SLOWDOWN
            ]
            sys.exit(f"Over 3% slower than the release: {', '.join(slower)}" if slower else 0)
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
    elif sys.argv[1:2] == ["--write"]:
        write_file(sys.argv[2], Path(sys.argv[3]), sys.argv[4])
    else:
        main()
