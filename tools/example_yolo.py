"""YOLO11n from its config, trained in float and then by QAT, all through Ultralytics' trainer.

It finds and reads handwritten digits in photographs. Each int8 file is scored by Ultralytics' own
`val`. Unless --short, QAT is also compared with calibration alone, with 4-bit weights.
"""

import os
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from common import data
from common.outcome import options_of, size_of
from PIL import Image
from rich.console import Console
from rich.table import Table

import fxquant

# No analytics, no downloads, and no settings in the home folder.
os.environ.setdefault("YOLO_OFFLINE", "1")
os.environ.update(YOLO_CONFIG_DIR=tempfile.mkdtemp())
os.environ.setdefault("YOLO_VERBOSE", "0")

from ultralytics import YOLO
from ultralytics.utils import USER_CONFIG_DIR

from fxquant.integrations.ultralytics import export, qat_trainer


def write_split(folder: Path, count: int, size: int, classes: int, is_test: bool) -> None:
    """Up to four digits on a crop of a photograph, one in each quarter."""
    generator = torch.Generator().manual_seed(int(is_test))
    photos, digits, half = data.backgrounds(is_test), data.digits(is_test), size // 2
    glyphs, labels = (each[digits.labels < classes] for each in digits)

    def below(limit: int) -> int:
        return int(torch.randint(limit, (), generator=generator))

    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        top, left = below(photos.shape[2] - size), below(photos.shape[3] - size)
        image = photos[below(len(photos)), :, top : top + size, left : left + size].clone()
        lines = []
        for quarter in torch.randperm(4, generator=generator)[: 1 + below(4)].tolist():
            side, pick = half * 5 // 8 + below(half * 3 // 8), below(len(glyphs))
            y, x = (half * place + below(half - side) for place in divmod(quarter, 2))
            mask = torch.zeros(size, size, dtype=torch.bool)
            mask[y : y + side, x : x + side] = (
                F.interpolate(glyphs[pick][None], side, mode="bicubic")[0, 0] > 0.4
            )
            ink = torch.rand(3, 1, generator=generator) * 0.5 + torch.tensor([[0.25], [0], [0.5]])
            image[:, mask] = image[:, mask].lerp(ink, 0.85)
            corners = mask.nonzero().flip(1)
            low, high = corners.amin(0) / size, (corners.amax(0) + 1) / size
            box = torch.cat(((low + high) / 2, high - low)).tolist()
            lines.append(" ".join(map(str, (int(labels[pick]), *box))))
        pixels = (image * 255).byte().permute(1, 2, 0).numpy()
        Image.fromarray(pixels).save(folder / "images" / f"{index}.png")
        (folder / "labels" / f"{index}.txt").write_text("\n".join(lines))


def write_dataset(folder: Path, count: int, size: int, classes: int) -> str:
    write_split(folder / "train", count, size, classes, False)
    write_split(folder / "val", count // 4, size, classes, True)
    names = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    (file := folder / "digits.yaml").write_text(
        f"train: train/images\nval: val/images\nnames: {names[:classes]}\n"
    )
    return str(file)


def main() -> None:
    options = options_of(__doc__)
    (USER_CONFIG_DIR / "Arial.ttf").touch()  # or it fetches this font, for plots that are off
    count, size, classes, epochs = (
        (320, 64, 1, (6, 1)) if options.short else (1600, 96, 10, (20, 4))
    )
    out = options.out.resolve() / "yolo"
    dataset = write_dataset(out / f"digits-{size}", count, size, classes)
    common = {"data": dataset, "imgsz": size, "project": out, "exist_ok": True, "plots": False}
    training = common | {"batch": 16, "nbs": 16, "optimizer": "AdamW", "cache": True, "amp": False}
    training |= {"mosaic": 0.0, "fliplr": 0.0, "scale": 0.2, "warmup_bias_lr": 0.0}
    table = Table("model", "mAP50", "mAP50-95", "size")

    def score(name: str, file: Path) -> None:
        boxes = YOLO(file).val(**common, rect=False, name="val").box
        table.add_row(
            name, f"{boxes.map50:.4f}", f"{boxes.map:.4f}", f"{size_of(file) / 1e6:.2f} MB"
        )

    def fine_tune(name: str, config: fxquant.Config) -> None:
        yolo = YOLO(weights)
        trainer = qat_trainer(yolo, config=config)
        yolo.train(
            trainer=trainer, name=name, epochs=epochs[1], lr0=3e-4, warmup_epochs=0, **training
        )
        export(yolo, file := out / f"{name}.onnx")
        score(name, file)

    yolo = YOLO("yolo11n.yaml")
    yolo.train(name="float", epochs=epochs[0], lr0=4e-3, warmup_epochs=1, **training)
    score("float", weights := yolo.trainer.best)
    fine_tune("int8", fxquant.Config())

    if not options.short:
        narrow = fxquant.Config(weight_bits=4, keep_float=["type:DFL"])
        batches = (
            batch["img"] / 255
            for batch in yolo.trainer.get_dataloader(yolo.trainer.data["train"], rank=-1)
        )
        yolo.model = fxquant.auto_prepare(yolo.model, config=narrow)
        fxquant.calibrate(yolo.model, batches, max_batches=8)
        export(yolo, file := out / "4-bit-calibrated.onnx")
        score("4-bit-calibrated", file)
        fine_tune("4-bit", narrow)
    Console().print(table)


if __name__ == "__main__":
    main()
