"""QAT of a YOLO that finds a handwritten digit in a photograph, deployed in ONNX Runtime.

Its head gives raw maps in training and decoded boxes in inference. Both modes stay right, and
the decoding stays in float.
"""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from common import data, networks, peers
from common.outcome import Outcome, options_of, show, size_of
from common.training import predict, train
from torch import Tensor
from torchvision.ops import box_convert, box_iou

import fxquant

SIZE, STRIDE = 64, 32


def detection_loss(maps: list[Tensor], boxes: Tensor, anchor: Tensor) -> Tensor:
    """The coarse map's first anchor answers for the digit, in the cell that holds its centre."""
    fine, coarse = maps
    cells = (boxes[:, :2] / STRIDE).long()
    place = torch.arange(len(boxes)), 0, cells[:, 1], cells[:, 0]
    is_object = torch.zeros_like(coarse[..., 4])
    is_object[place] = 1
    found = coarse[place]
    wanted = torch.cat([boxes[:, :2] / STRIDE - cells + 0.5, (boxes[:, 2:] / anchor).sqrt()], 1)
    return (
        F.mse_loss(2 * found[:, :4].sigmoid(), wanted) * 10
        + F.binary_cross_entropy_with_logits(coarse[..., 4], is_object) * 4
        + F.softplus(fine[..., 4]).mean() * 4
    )


def mean_overlap(detect: Callable[[Tensor], Tensor], scenes: data.Scenes) -> float:
    rows = predict(detect, scenes.images, 1)
    best = rows[torch.arange(len(rows)), rows[..., 4].argmax(1)]
    boxes = (box_convert(b, "cxcywh", "xyxy") for b in (best[:, :4], scenes.boxes[:, [0, 1, 2, 2]]))
    return box_iou(*boxes).diagonal().mean().item()


def main() -> None:
    options = options_of(__doc__)
    steps, count, width = (200, 1000, 4) if options.short else (600, 5000, 16)
    training, test = data.scenes(count, SIZE, False), data.scenes(count // 5, SIZE, True)
    labelled = training.images, training.boxes
    batches, example = training.images[:320].split(16), test.images[:1]

    model = networks.TinyYolo(classes=1, base=width)
    loss = partial(detection_loss, anchor=model.head.anchors[1, 0])
    baseline = copy.deepcopy(train(model, labelled, steps, 4e-3, batch_size=16, loss=loss))

    prepared = fxquant.auto_prepare(model, batches[0])
    print("Fused:", fxquant.inspect(prepared).to_dict()["summary"]["fusions"])
    fxquant.calibrate(prepared, batches)
    fxquant.freeze(prepared)
    train(prepared, labelled, steps // 10, 2e-5, batch_size=16, loss=loss)
    int8_file = options.out / "yolo_int8.onnx"
    fxquant.export(fxquant.convert(prepared), int8_file, example)

    float_file = peers.export_float(baseline, example, options.out / "yolo_float.onnx")
    outcomes = {}
    for name, file in {"float": float_file, "int8": int8_file}.items():
        detect = peers.onnx_session(file)
        outcomes[name] = Outcome(
            mean_overlap(detect, test), size_of(file), partial(detect, example)
        )
    show("IoU of the surest box", outcomes)


if __name__ == "__main__":
    main()
