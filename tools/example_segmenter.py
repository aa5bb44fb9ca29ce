"""QAT of a mobile segmenter, deployed in ONNX Runtime and timed at 784x1240."""

import copy

import torch
from common import data, networks, peers
from common.outcome import Outcome, options_of, show, size_of
from common.training import iou, mask_loss, predict, train

import fxquant


def main() -> None:
    options = options_of(__doc__)
    steps, count = (60, 100) if options.short else (600, 1000)
    training, test = data.scenes(count, 176, False), data.scenes(count // 5, 176, True)
    pairs, batches = (training.images, training.masks), training.images[:96].split(8)
    frame = test.images[:1].repeat(1, 1, 5, 8)[..., :784, :1240].contiguous()

    model = train(networks.LiteSegmenter(), pairs, steps, 1e-2, batch_size=8, loss=mask_loss)
    baseline = copy.deepcopy(model)

    prepared = fxquant.auto_prepare(model, batches[0])
    for op in fxquant.inspect(prepared).to_dict()["ops"]:
        if op["status"] == "float":
            print(f"{op['name']} stays in float: {op['reason']}")
    fxquant.calibrate(prepared, batches)
    fxquant.freeze(prepared)
    train(prepared, pairs, steps // 10, 1e-4, batch_size=8, loss=mask_loss)
    int8_file = options.out / "lite_segmenter_int8.onnx"
    converted = fxquant.convert(prepared)
    fxquant.export(converted, int8_file, frame, dynamic_batch=True, dynamic_size=True)

    float_file = peers.export_float(baseline, frame, options.out / "lite_segmenter_float.onnx")
    exact, deployed = peers.onnx_session(float_file), peers.onnx_session(int8_file)

    def score(run: torch.nn.Module) -> float:
        return iou(predict(run, test.images, 10) > 0, test.masks)

    outcomes = {
        "float": Outcome(score(baseline), size_of(float_file), lambda: exact(frame)),
        "int8": Outcome(score(deployed), size_of(int8_file), lambda: deployed(frame)),
    }
    show("IoU", outcomes)


if __name__ == "__main__":
    main()
