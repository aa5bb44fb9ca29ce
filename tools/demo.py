"""Train torchvision's LR-ASPP to find handwritten digits in photographs, and deploy it in int8."""

import argparse
import copy
import warnings
from pathlib import Path

import torch
import torchvision
from common import data, peers
from common.training import iou, mask_loss, train
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import fxquant
from fxquant.timing.clock import race

SIZE, BATCH = 96, 16


def fit(model: nn.Module, scenes: data.Scenes, steps: int, rate: float) -> None:
    def loss(output: dict[str, Tensor], masks: Tensor) -> Tensor:
        return mask_loss(output["out"], masks)

    train(model, (scenes.images, scenes.masks), steps, rate, batch_size=BATCH, loss=loss)


def save_picture(path: Path, scenes: data.Scenes, masks: list[Tensor]) -> None:
    rows = [
        (scenes.images + 2) / 4,
        *(m.float().expand(-1, 3, -1, -1) for m in (scenes.masks, *masks)),
    ]
    torchvision.utils.save_image(
        torch.cat([row[:10] for row in rows]), path, nrow=10, pad_value=0.5
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--steps", type=int, default=400, help="of float training")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", FutureWarning)
    torch.manual_seed(0)
    training, test = data.scenes(2000, SIZE, is_test=False), data.scenes(200, SIZE, is_test=True)
    batches, example = training.images[:320].split(BATCH), test.images[:1]

    print("Training the float model")
    model = torchvision.models.segmentation.lraspp_mobilenet_v3_large(
        num_classes=1, weights_backbone=None
    )
    fit(model, training, options.steps, 4e-3)
    torch.optim.swa_utils.update_bn(batches, model)  # its momentum is meant for longer runs
    baseline = copy.deepcopy(model).eval()

    print("Preparing, fine-tuning and exporting")
    prepared = fxquant.auto_prepare(model, batches[0][:2])
    fxquant.calibrate(prepared, batches)
    fxquant.freeze(prepared)
    fit(prepared, training, options.steps // 10 + 1, 2e-5)
    int8_file = options.out / "segmenter_int8.onnx"
    fxquant.export(fxquant.convert(prepared), int8_file, example)
    float_file = peers.export_float(baseline, example, options.out / "segmenter_float.onnx")

    contenders = {
        "float (ONNX Runtime)": (peers.onnx_session(float_file), float_file),
        "simulated (torch)": (lambda x: prepared(x)["out"], None),
        "deployed (ONNX Runtime)": (peers.onnx_session(int8_file), int8_file),
    }
    table, masks = Table("model", "IoU", "size", "latency"), []
    with torch.no_grad():
        times = race({name: lambda run=run: run(example) for name, (run, _) in contenders.items()})
        for name, (run, file) in contenders.items():
            masks.append(torch.cat([run(image) for image in test.images.split(1)]) > 0)
            size = (file or float_file).stat().st_size / 1e6
            table.add_row(
                name, f"{iou(masks[-1], test.masks):.4f}", f"{size:.2f} MB", f"{times[name]:.2f} ms"
            )
    Console().print(table)
    save_picture(picture := options.out / "masks.png", test, masks)
    print(f"{picture} shows, by row: images, true masks, float, simulated, deployed.")


if __name__ == "__main__":
    main()
