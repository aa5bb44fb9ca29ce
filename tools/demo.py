"""Train torchvision's LR-ASPP to find handwritten digits in photographs, and deploy it in int8."""

import copy
from functools import partial
from pathlib import Path

import torch
import torchvision
from common import data, peers
from common.outcome import Outcome, options_of, show, size_of
from common.training import iou, mask_loss, predict, train
from torch import Tensor, nn

import fxquant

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
    options = options_of(__doc__)
    steps = 20 if options.short else 400
    training, test = data.scenes(2000, SIZE, is_test=False), data.scenes(200, SIZE, is_test=True)
    batches, example = training.images[:320].split(BATCH), test.images[:1]

    print("Training the float model")
    model = torchvision.models.segmentation.lraspp_mobilenet_v3_large(
        num_classes=1, weights_backbone=None
    )
    fit(model, training, steps, 4e-3)
    torch.optim.swa_utils.update_bn(batches, model)  # its momentum is meant for longer runs
    baseline = copy.deepcopy(model).eval()

    print("Preparing, fine-tuning and exporting")
    prepared = fxquant.auto_prepare(model, batches[0][:2])
    fxquant.calibrate(prepared, batches)
    fxquant.freeze(prepared)
    fit(prepared, training, steps // 10 + 1, 2e-5)
    int8_file = options.out / "segmenter_int8.onnx"
    fxquant.export(fxquant.convert(prepared), int8_file, example)
    float_file = peers.export_float(baseline, example, options.out / "segmenter_float.onnx")

    contenders = {
        "float (ONNX Runtime)": (peers.onnx_session(float_file), float_file),
        "simulated (torch)": (lambda x: prepared(x)["out"], float_file),
        "deployed (ONNX Runtime)": (peers.onnx_session(int8_file), int8_file),
    }
    outcomes, masks = {}, []
    for name, (run, file) in contenders.items():
        masks.append(predict(run, test.images, 1) > 0)
        outcomes[name] = Outcome(iou(masks[-1], test.masks), size_of(file), partial(run, example))
    show("IoU", outcomes)
    save_picture(picture := options.out / "masks.png", test, masks)
    print(f"{picture} shows, by row: images, true masks, float, simulated, deployed.")


if __name__ == "__main__":
    main()
