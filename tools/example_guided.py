"""Quantization-guided training of LeNet to 4-bit weights, deployed in ONNX Runtime."""

import copy
from functools import partial

import torch.nn.functional as F
from common import data, networks, peers
from common.outcome import Outcome, options_of, show, size_of
from common.training import predict, top1, train
from torch import Tensor

import fxquant


def main() -> None:
    options = options_of(__doc__)
    steps = 40 if options.short else 1200
    training, test = data.grey_images(options.short)
    example = test.images[:1]

    model = train(networks.LeNet(), training, steps, 3e-3)
    baseline = train(copy.deepcopy(model), training, steps // 2, 1e-3)

    guided = fxquant.GuidedTraining(model, fxquant.Config(weight_bits=4), target="onnxruntime")

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return F.nll_loss(logits, labels) + sum(guided.losses())

    train(model, training, steps // 2, 1e-3, loss=loss)
    packed_file = options.out / "lenet_int4.onnx"
    fxquant.export(guided.quantized_model(), packed_file, example)
    guided.close()

    float_file = peers.export_float(baseline, example, options.out / "lenet_float.onnx")
    outcomes = {}
    for name, file in {"float": float_file, "int4": packed_file}.items():
        run = peers.onnx_session(file)
        score = top1(predict(run, test.images, 1), test.labels)
        outcomes[name] = Outcome(score, size_of(file), partial(run, example))
    show("top-1 (%)", outcomes)


if __name__ == "__main__":
    main()
