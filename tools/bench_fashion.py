"""Training with quantization on Fashion-MNIST, beside float training of the same length.

    python tools/bench_fashion.py [--cases guided,lenet-w2a4,mobile] [--folder DIR] [--validate]

--validate holds out the last 10,000 training images and scores on those, for choosing settings.
"""

import argparse
import copy
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from common import data, networks, peers
from common.training import predict, top1, train
from torch import Tensor, nn

import fxquant

FIRST_STEPS, MORE_STEPS = 1200, 600


def mobile_net() -> nn.Module:
    blocks = [
        (16, 32, 16, 3, 1, True, nn.ReLU),
        (16, 48, 24, 3, 2, False, nn.ReLU),
        (24, 72, 24, 3, 1, True, nn.Hardswish),
        (24, 96, 40, 3, 2, True, nn.Hardswish),
    ]
    return nn.Sequential(
        networks.conv_bn(1, 16, 3, nn.Hardswish(), stride=2),
        *(networks.InvertedResidual(*block) for block in blocks),
        networks.conv_bn(40, 128, 1, nn.Hardswish()),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(128, 10),
    )


class Bench:
    """Each contender starts from one trained float model, and trains on for the same steps."""

    def __init__(self, model: nn.Module, training: data.Labelled, test: data.Labelled) -> None:
        self.training, self.test = training, test
        self.batches = training.images[:1024].split(128)
        self.start = train(model, training, FIRST_STEPS, 3e-3)
        self.score("float", self.train_on(copy.deepcopy(self.start)))

    def train_on(self, model: nn.Module, **options: object) -> nn.Module:
        torch.manual_seed(1)
        return train(model, self.training, MORE_STEPS, 1e-3, **options)

    def score(self, name: str, model: nn.Module | None) -> None:
        if model is not None:
            print(
                f"  {name}: {top1(predict(model, self.test.images), self.test.labels):.2f}",
                flush=True,
            )

    def qat(self, name: str, config: fxquant.Config, target: str = "onnxruntime") -> None:
        prepared = fxquant.auto_prepare(self.start, target=target, config=config, copy=True)
        fxquant.calibrate(prepared, self.batches)
        self.score(f"{name}, calibration alone", fxquant.convert(prepared))
        schedule = fxquant.Schedule(freeze_batch_norm=MORE_STEPS * 4 // 5, freeze_ranges=1)
        self.train_on(prepared, each_step=lambda step: schedule.apply(prepared, step + 1))
        self.score(f"{name}, QAT", fxquant.convert(prepared))

    def peer(self, name: str, prepare: object) -> None:
        self.score(name, peers.attempt(name, lambda: self.train_on(prepare())))

    def guided(self) -> None:
        model = copy.deepcopy(self.start)
        guided = fxquant.GuidedTraining(model, fxquant.Config(weight_bits=4))
        self.score("4 bits before guided training", guided.quantized_model(self.batches))

        def loss(logits: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(logits, labels) + sum(guided.losses())

        self.train_on(model, loss=loss)
        self.score("4 bits after guided training", guided.quantized_model(self.batches))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cases", default="guided,lenet-w2a4,mobile")
    parser.add_argument("--folder", type=Path, help="of the four .gz files")
    parser.add_argument("--validate", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    cases = options.cases.split(",")
    training, test = (data.fashion_mnist(split, options.folder) for split in ("train", "t10k"))
    if options.validate:
        training, test = (
            data.Labelled(*(t[part] for t in training))
            for part in (slice(50000), slice(50000, None))
        )
    if {"guided", "lenet-w2a4"} & set(cases):
        print("LeNet")
        torch.manual_seed(0)
        bench = Bench(networks.LeNet(), training, test)
        if "guided" in cases:
            bench.guided()
        if "lenet-w2a4" in cases:
            bench.qat("W2A4", fxquant.Config(weight_bits=2, activation_bits=4), "reference")
            bench.peer("W2A4, Brevitas", lambda: peers.brevitas_layers(bench.start, 2, 4))
    if "mobile" in cases:
        print("MobileNetV3-style")
        torch.manual_seed(0)
        bench = Bench(mobile_net(), training, test)
        bench.qat("int8", fxquant.Config())
        bench.qat("W4A4", fxquant.Config(weight_bits=4, activation_bits=4))
        bench.peer("int8, torch.ao", lambda: peers.torch_ao_qat(bench.start, bench.batches[0]))
        bench.peer("W4A4, Brevitas", lambda: peers.brevitas_layers(bench.start, 4, 4))


if __name__ == "__main__":
    main()
