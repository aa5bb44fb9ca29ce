"""Prepare, convert and export every torchvision model and one of each listed timm family.

python tools/sweep.py out/sweep.jsonl [--smallest] [--only NAME,...]  # resumes the file
python tools/sweep.py out/sweep.jsonl --table docs/coverage.md
"""

import argparse
import gc
import inspect
import json
import os
import tempfile
import textwrap
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import timm
import torch
import torchvision
from torch import nn

import fxquant
from fxquant.util.values import tensors_in

TIMM = [
    "beit_base_patch16_224",
    "botnet26t_256",
    "cait_xxs24_224",
    "coat_lite_tiny",
    "coatnet_nano_rw_224",
    "convit_tiny",
    "convmixer_1024_20_ks9_p14",
    "convnext_atto",
    "crossvit_tiny_240",
    "cspresnet50",
    "davit_tiny",
    "deit_tiny_distilled_patch16_224",
    "densenetblur121d",
    "dla34",
    "dpn68",
    "edgenext_xx_small",
    "efficientformer_l1",
    "efficientformerv2_s0",
    "efficientnet_lite0",
    "efficientvit_b0",
    "efficientvit_m0",
    "ese_vovnet19b_dw",
    "eva02_tiny_patch14_224",
    "fasternet_t0",
    "fastvit_t8",
    "focalnet_tiny_srf",
    "gcvit_xxtiny",
    "gernet_s",
    "ghostnet_050",
    "hardcorenas_a",
    "hgnetv2_b0",
    "hiera_tiny_224",
    "hrnet_w18_small",
    "inception_next_atto",
    "legacy_seresnet18",
    "legacy_xception",
    "levit_128s",
    "mambaout_femto",
    "mixer_s32_224",
    "mobilenetv4_conv_small",
    "mobileone_s0",
    "mobilevitv2_050",
    "nest_tiny",
    "nextvit_small",
    "nf_resnet26",
    "pit_ti_224",
    "poolformer_s12",
    "pvt_v2_b0",
    "rdnet_tiny",
    "regnety_002",
    "repghostnet_050",
    "repvgg_a0",
    "repvit_m0_9",
    "res2net50_48w_2s",
    "resnest14d",
    "resnet10t",
    "resnetv2_50x1_bit",
    "rexnet_100",
    "selecsls42",
    "sequencer2d_s",
    "shvit_s1",
    "skresnet18",
    "starnet_s050",
    "swinv2_cr_tiny_224",
    "tiny_vit_5m_224",
    "tresnet_m",
    "twins_svt_small",
    "visformer_tiny",
    "xcit_nano_12_p16_224",
]
MARKER = "<!-- The rest is written by tools/sweep.py. -->"


def smallest_of_torchvision() -> list[str]:
    """Each detector, and the smallest model of each other family."""

    def size(name: str) -> int:
        return next(iter(torchvision.models.get_model_weights(name))).meta["num_params"]

    families: dict[str, str] = {}
    for name in sorted(torchvision.models.list_models(), key=size):
        home = torchvision.models.get_model_builder(name).__module__
        families.setdefault(name if ".detection." in home else home, name)
    return list(families.values())


def from_torchvision(name: str) -> tuple[nn.Module, list[tuple[int, ...]]]:
    """The model, and the shapes of the smallest inputs that it takes."""
    builder = torchvision.models.get_model_builder(name)
    family, options = builder.__module__.split(".")[2], {}
    if "weights_backbone" in inspect.signature(builder).parameters:
        options["weights_backbone"] = None
    side = 299 if "inception" in name else 224 if name.startswith(("maxvit", "mvit", "s3d")) else 64
    if name.startswith("vit_"):
        options["image_size"] = side = 56 if "14" in name else 64
    if "inception" in name or "googlenet" in name:
        options["init_weights"] = False
    if family == "detection" and not name.startswith("ssd"):
        options |= {"min_size": 96, "max_size": 96, "rpn_post_nms_top_n_test": 20}
    shapes = {
        "detection": [(1, 3, side, side)],
        "video": [(1, 3, 16 if side == 224 else 4, side, side)],
        "optical_flow": [(1, 3, 128, 128)] * 2,
    }.get(family, [(1 if side > 64 else 2, 3, side, side)])
    return builder(**options), shapes


def from_timm(name: str) -> tuple[nn.Module, list[tuple[int, ...]]]:
    model = timm.create_model(name)
    config = model.pretrained_cfg
    is_free = not config.get("fixed_input_size") and not config.get("min_input_size")
    needs_windows = name.startswith(("efficientformer", "hiera", "tiny_vit"))
    return model, [(2, 3, 64, 64) if is_free and not needs_windows else (1, *config["input_size"])]


def inputs_for(model: nn.Module, shapes: list[tuple[int, ...]]) -> tuple[Any, ...]:
    images = tuple(torch.rand(shape) for shape in shapes)
    if ".detection." in type(model).__module__:
        return (list(images[0]),)
    return (*images, 2) if len(images) == 2 else images  # RAFT's count of updates


def trial(model: nn.Module, shapes: list[tuple[int, ...]]) -> Iterator[tuple[str, Any]]:
    example, other = inputs_for(model, shapes), inputs_for(model, shapes)
    prepared = fxquant.auto_prepare(model.eval(), example)
    yield "prepared", True
    with torch.no_grad(), fxquant.disabled(prepared):
        pairs = zip(tensors_in(model(*other)), tensors_in(prepared(*other)), strict=True)
        yield (
            "exact",
            all(
                a.shape == b.shape and (a - b).float().norm() <= 1e-3 * a.float().norm()
                for a, b in pairs
            ),
        )
    summary = fxquant.inspect(prepared).summary
    yield "share", summary["int8_mac_share"]
    yield "python", sorted({f"{f['class']}: {f['reason']}" for f in summary["python_forwards"]})
    yield "python_count", len(summary["python_forwards"])
    fxquant.calibrate(
        prepared, [example], lambda model, batch: model(*batch), method="minmax", tune_weights=False
    )
    converted = fxquant.convert(prepared)
    with tempfile.TemporaryDirectory() as folder:
        fxquant.export(converted, Path(folder, "model.onnx"), example)
    yield "exported", True


def sweep(results: Path, only: list[str] | None, is_short: bool) -> None:
    builders = smallest_of_torchvision() if is_short else torchvision.models.list_models()
    names = [f"torchvision:{n}" for n in builders] + [f"timm:{n}" for n in TIMM]
    done = read(results)
    for name in only or [name for name in names if name not in done]:
        source, _, short = name.partition(":")
        record, start = {"name": name}, time.perf_counter()
        torch.manual_seed(0)
        try:
            record.update(trial(*(from_timm if source == "timm" else from_torchvision)(short)))
        except Exception as error:  # noqa: BLE001 - it goes into the table
            record["error"] = f"{type(error).__name__}: {error}"[:600]
        record["seconds"] = round(time.perf_counter() - start, 1)
        with results.open("a") as file:
            print(json.dumps(record), file=file)
        gc.collect()
        gc.freeze()  # what the exporters have cached would slow each later collection


def read(results: Path) -> dict[str, dict[str, Any]]:
    lines = results.read_text().splitlines() if results.exists() else []
    return {record["name"]: record for record in map(json.loads, lines)}


def write_table(results: Path, page: Path) -> None:
    records = sorted(read(results).values(), key=lambda record: record["name"])
    lines = [
        "| Source | Models | Prepared | Exact | One graph | 95% or more in int8 | Exported |",
        "| --- |" + " ---: |" * 6,
    ]
    for source in ("torchvision", "timm"):
        group = [record for record in records if record["name"].startswith(source)]
        tests = [
            lambda r: r.get("prepared"),
            lambda r: r.get("exact"),
            lambda r: r.get("python_count") == 0,
        ]
        tests += [lambda r: r.get("share", 0) >= 0.95, lambda r: r.get("exported")]
        counts = [sum(bool(test(record)) for record in group) for test in tests]
        lines.append(f"| {source} | {len(group)} | {' | '.join(map(str, counts))} |")
    lines += ["", "The exceptions:", ""]
    for title, is_exception in {
        "Not exact": lambda r: not r.get("exact"),
        "Not one graph": lambda r: r.get("python_count"),
        "Below 95% in int8": lambda r: r.get("share", 1) < 0.95,
        "Not exported": lambda r: not r.get("exported"),
    }.items():
        if names := [r["name"].partition(":")[2] for r in records if is_exception(r)]:
            lines += textwrap.wrap(f"- {title}: {', '.join(names)}.", 120, subsequent_indent="  ")
    page.write_text("\n".join([page.read_text().partition(MARKER)[0] + MARKER, "", *lines, ""]))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("--only", type=lambda text: text.split(","))
    parser.add_argument("--smallest", action="store_true", help=smallest_of_torchvision.__doc__)
    parser.add_argument("--table", type=Path, help="rewrite the end of this page, and run nothing")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    options.results.parent.mkdir(parents=True, exist_ok=True)
    if options.table:
        write_table(options.results, options.table)
    else:
        sweep(options.results, options.only, options.smallest)


if __name__ == "__main__":
    main()
