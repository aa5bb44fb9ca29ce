"""Compare the plan with the kernels that a runtime chooses, on a zoo of models.

python tools/sweep_kernels.py ZOO.py [--target NAME] [--only NAME,...] [--ways N,...]

ZOO.py has a list CASES, each with a name, build() and inputs(variant). Each model is prepared with
and without an example, and gets its ranges from calibration or from one training step alone. The
exit status is 1 if any op that the report shows in integers runs in float.
"""

import argparse
import gc
import itertools
import os
import runpy
import sys
import time
import warnings
from pathlib import Path
from typing import Any

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

import torch

import fxquant
from fxquant.report.summary import Summary

WAYS = list(itertools.product(("example", "no example"), ("calibration", "QAT")))


def summary_of(case: Any, target: str, given: str, ranges: str) -> Summary:
    model, example = case.build().eval(), case.inputs(0)
    prepared = fxquant.auto_prepare(model, example if given == "example" else None, target)
    if ranges == "calibration":
        fxquant.calibrate(prepared, [example], lambda net, batch: net(*batch), method="minmax")
    else:
        with torch.no_grad():
            prepared.train()(*(case.train_inputs or case.inputs)(0))
    return fxquant.inspect(prepared.eval(), example, check_export=True).summary


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--target", default="onnxruntime")
    parser.add_argument("--only", type=lambda text: text.split(","))
    parser.add_argument("--ways", default="0,1,2,3", help=f"indices into {WAYS}")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    sys.path.insert(0, str(options.zoo.parent))
    cases = {case.name: case for case in runpy.run_path(str(options.zoo))["CASES"]}
    mismatches = 0
    for name, way in itertools.product(options.only or cases, options.ways.split(",")):
        start, (given, ranges) = time.process_time(), WAYS[int(way)]
        summary = summary_of(cases[name], options.target, given, ranges)
        if (runtime := summary["runtime"]) is None:
            result = f"not exported: {summary['export_problem']}"[:300]
        else:
            is_short = runtime["int8_mac_share"] < summary["int8_mac_share"]
            mismatches += bool(runtime["float_ops"]) or is_short
            result = (
                f"planned {summary['int8_mac_share']:.1%}, executed "
                f"{runtime['int8_mac_share']:.1%}, {summary['ops']['quantized']} ops quantized, "
                f"in float after all: {runtime['float_ops'] or 'none'}"
            )
        print(f"{name}, {given}, {ranges} ({time.process_time() - start:.0f} s): {result}")
        sys.stdout.flush()
        gc.collect()
        gc.freeze()  # what the exporters have cached would slow each later collection
    return int(mismatches > 0)


if __name__ == "__main__":
    sys.exit(main())
