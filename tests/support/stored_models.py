"""The models of the stored fixtures. Pickles name these classes, so they must stay as they are."""

import collections
import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fxquant

Pair = collections.namedtuple("Pair", "scores total")
GAIN = 2.0


@torch.fx.wrap
def project(x, weight):
    return F.linear(x if x.sum() > 0 else -x, weight)


class Branching(nn.Module):
    """Its forward stays Python, and uses one weight directly."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1)
        self.weight = nn.Parameter(torch.randn(4, 2, 3, 3) / 4)

    def forward(self, x):
        y = F.conv2d(x, self.weight, None, 1, 1, 1, 2)
        return self.conv(y if y.abs().max() > 0.01 else -y)


class PartlyPython(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm, self.inner = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), Branching()
        self.weight = nn.Parameter(torch.randn(3, 4))

    def forward(self, x, mask=None):
        assert x.dim() == 4
        norm = self.norm
        statistics = norm.running_mean, norm.running_var, norm.weight, norm.bias
        y = F.hardswish(F.batch_norm(self.stem(x), *statistics, self.training))
        y = self.inner(y if mask is None else y * mask)
        y += GAIN
        scores = project(y.mean((2, 3)), self.weight)
        return Pair(scores, scores.sum(1) ** 2)


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.lstm, self.head = nn.LSTM(8, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.lstm(self.attention(x, x, x)[0])[0])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
        self.body, self.head = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(8, 2, 1)

    def forward(self, x):
        x = self.stem(x)
        y = F.relu(self.body(x) + x)
        return self.head(torch.cat((x, y * y.sigmoid()), 1))


def outliers():
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))
    model[0].weight.data[3] = 60
    model[1].weight.data[:, 3] /= 60
    return model


class Gain(nn.Module):
    def forward(self, x):
        return x.tanh()


def pooled():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), Gain(), nn.Conv2d(4, 2, 1))


class Chunked(nn.Module):
    """A branch on a size, and a loop."""

    def __init__(self):
        super().__init__()
        self.inner, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        for _ in range(x.shape[1] // 4):
            x = x + F.relu(self.inner(x))
        return self.head(x if x.dim() == 3 else x[None])


def wide():
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))


def encoder():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 8}
    config = transformers.BertConfig(
        vocab_size=9, num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    return transformers.BertModel(config)


@fxquant.fusion
def conv_pool(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """Version 1's rules do not match this to ``nn.MaxPool2d(2)``, and later ones do."""
    return F.max_pool2d(conv(x), 2)


@dataclasses.dataclass
class Case:
    build: Callable
    shape: tuple
    options: dict = dataclasses.field(default_factory=dict)
    refines: bool = False
    steps: int = 0

    def prepare(self, example=None):
        return fxquant.auto_prepare(self.build(), example, **self.options)


IMAGES, TOKENS = (4, 3, 8, 8), (4, 8, 8)
CASES = {
    "python": Case(PartlyPython, IMAGES),
    "sequence": Case(Sequence, TOKENS, {"target": "x86"}),
    "learned": Case(Residual, IMAGES, {"config": fxquant.Config(4, 4, learn_ranges=True)}, steps=3),
    "refined": Case(Residual, IMAGES, {"config": fxquant.Config(4), "target": "x86"}, refines=True),
    "smoothed": Case(outliers, TOKENS, {"config": fxquant.Config(per_channel=False)}),
    "asymmetric": Case(
        Residual,
        IMAGES,
        {"config": fxquant.Config(3, symmetric_weights=False), "target": "reference"},
        refines=True,
    ),
    "patterns": Case(
        pooled, IMAGES, {"patterns": [conv_pool, fxquant.rule(Gain, "fixed", range=(-1, 1))]}
    ),
}


def cases_of(version):
    """Those that a release with this format version can store."""
    if version == 1:
        return CASES
    groups = fxquant.Config(4, None, group_size=16)
    return CASES | {
        "blocks": Case(Chunked, TOKENS),
        "groups": Case(wide, TOKENS, {"config": groups}, refines=True),
        "dynamic": Case(outliers, TOKENS, {"config": fxquant.Config(dynamic_activations=True)}),
        "sixteen": Case(Residual, IMAGES, {"config": fxquant.Config(8, 16), "target": "reference"}),
        "onnx": Case(Residual, IMAGES, {"target": "onnxruntime"}),
    }
