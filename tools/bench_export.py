"""Exporting YOLO11n with this code, over the same with a release: bench_export.py [COMMIT]

Each export has a new process, so it pays for its imports as a user's does. The check is included.
Rounding ruins the outputs of this random network, so the search for the layers to blame is too.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def converted_yolo(size: int) -> tuple[object, object]:
    # No analytics, no downloads, and no settings in the home folder.
    os.environ.update(YOLO_OFFLINE="1", YOLO_VERBOSE="0", YOLO_CONFIG_DIR=tempfile.mkdtemp())
    import torch
    from ultralytics.nn.tasks import DetectionModel

    import fxquant

    torch.manual_seed(0)
    model, images = DetectionModel("yolo11n.yaml", verbose=False), torch.rand(2, 3, size, size)
    torch.optim.swa_utils.update_bn([images], model)  # or random weights give a constant
    prepared = fxquant.auto_prepare(model.eval())
    fxquant.calibrate(prepared, [images])
    return fxquant.convert(prepared), images[:1]


def serve(size: int, clock: str) -> None:
    import fxquant

    model, image = converted_yolo(size)
    with tempfile.TemporaryDirectory() as folder:
        start = CLOCKS[clock]()
        fxquant.export(model, Path(folder, "yolo.onnx"), image)
        print(CLOCKS[clock]() - start)


def main() -> None:
    from common import releases

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default=releases.FIRST)
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--launches", type=int, default=3)
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    options, ratios = parser.parse_args(), []
    command = [sys.executable, "-Wignore", __file__, "--serve", str(options.size), options.clock]
    with tempfile.TemporaryDirectory() as folder:
        environments = [dict(os.environ), releases.unpack(options.commit, Path(folder))]
        for _ in range(options.launches):
            now, before = (
                float(subprocess.check_output(command, env=e).split()[-1]) for e in environments
            )
            print(f"{now:.1f} s, and {before:.1f} s with the release", flush=True)
            ratios.append(now / before)
    print(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(int(sys.argv[2]), sys.argv[3])
    else:
        main()
