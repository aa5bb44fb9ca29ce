"""What the accuracy check adds to ``calibrate``, and what it says of pretrained models.

    python tools/bench_warning.py IMAGES [--cases resnet18,minilm,...] [--batches 8] [--repeats 3]

IMAGES is a folder or zip as for bench_imagenet.py. The text is from Python's own documentation.
Each batch has 8 photographs, or 8 passages of 64 tokens. Times are CPU times, and medians.
"""

import argparse
import pydoc_data.topics
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from common import data
from torch import Tensor, nn

import fxquant
from fxquant.analysis.accuracy import warn_if_ruined
from fxquant.analysis.trials import Trials
from fxquant.calibration.sampling import Sample
from fxquant.util.values import Arguments

BATCH, TOKENS = 8, 64
VISION = {"dinov2": "facebook/dinov2-small", "vit": "google/vit-base-patch16-224"}
TEXT = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel),
    "distilgpt2": ("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
    "sst2": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        transformers.AutoModelForSequenceClassification,
    ),
}


def pretrained(name: str, photos: Callable[[], Tensor], count: int) -> tuple[nn.Module, list[Any]]:
    if name in TEXT:
        path, auto = TEXT[name]
        text = " ".join(
            " ".join(pydoc_data.topics.topics.values()).split()[: count * BATCH * TOKENS]
        )
        ids = transformers.AutoTokenizer.from_pretrained(path)(text, verbose=False).input_ids
        batches = torch.tensor(ids[: count * BATCH * TOKENS]).view(count, BATCH, TOKENS)
        return auto.from_pretrained(path), [{"input_ids": batch} for batch in batches]
    images = photos()[:: 1000 // (count * BATCH)][: count * BATCH]
    batches = list(((images / 255 - 0.45) / 0.225).contiguous().split(BATCH))
    if name in VISION:
        model = transformers.AutoModel.from_pretrained(VISION[name])
        return model, [{"pixel_values": batch} for batch in batches]
    return timm.create_model(f"{name}.a1_in1k", pretrained=True), batches


def run_case(case: str, photos: Callable[[], Tensor], count: int, repeats: int) -> None:
    name, _, bits = case.partition("-w")
    model, (example, *batches) = pretrained(name, photos, count + 1)
    config = fxquant.Config(weight_bits=int(bits or 8))
    prepared = fxquant.auto_prepare(model.eval(), config=config).eval()
    fxquant.calibrate(prepared, batches[:1], check_accuracy=False)  # builds any missing graphs

    def timed(function: Callable[..., Any], times: list[float]) -> Callable[..., Any]:
        def run(*args: Any) -> None:
            start = time.process_time()
            function(*args)
            times.append(time.process_time() - start)

        return run

    # The check is timed within each call, which is steadier than the difference of two calls.
    totals, checks, original = [], [], Sample.check
    Sample.check = timed(original, checks)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fxquant.AccuracyWarning)
        for _ in range(repeats):
            timed(fxquant.calibrate, totals)(prepared, batches)
        held_out, converted = Arguments.of(example), fxquant.convert(prepared)
        dummy = held_out.map(lambda t: torch.randn_like(t[:1]) if t.is_floating_point() else t[:1])
        for each in (held_out, dummy):
            warn_if_ruined(converted, each)
    Sample.check = original
    total, check = statistics.median(totals), statistics.median(checks)
    print(
        f"{case}: calibrate {total - check:.1f} s, check {check:.2f} s "
        f"(+{check / (total - check):.0%}); on a held-out batch "
        f"{Trials(prepared, [held_out.feed]).fidelity()}",
        flush=True,
    )
    for text in {str(w.message) for w in caught if w.category is fxquant.AccuracyWarning}:
        print(f"  {text}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("images", type=Path)
    parser.add_argument("--cases", default="resnet18,resnet50,dinov2,minilm,sst2,resnet18-w2")
    parser.add_argument("--batches", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{torch.get_num_threads()} threads, {options.batches} batches of {BATCH}")
    for case in options.cases.split(","):
        photos = lambda: data.photographs(options.images).images  # noqa: E731
        run_case(case, photos, options.batches, options.repeats)


if __name__ == "__main__":
    main()
