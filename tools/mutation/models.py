"""Small models that between them have a place for each fault."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Inputs = tuple[Tensor, ...]


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    draw: Callable[[int], Inputs]  # a batch of this size
    batch: int  # of the example


def perceptron() -> nn.Module:
    layers = nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10)
    return nn.Sequential(*layers)


class Classifier(nn.Module):
    """Its only output is a class, and its input is pixels from 0 to 255."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = perceptron()

    def forward(self, pixels: Tensor) -> Tensor:
        return self.layers((pixels - 128) / 16).argmax(-1)


class Fusion(nn.Module):
    """Two inputs, two outputs, and one of each op that has an integer kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.left, self.right = nn.Conv2d(4, 8, 3, padding=1), nn.Conv2d(4, 8, 3, padding=1)
        self.body, self.gate = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)
        self.join = nn.Conv2d(16, 8, 3, padding=1)
        self.boxes, self.scores = nn.Conv2d(8, 4, 1), nn.Conv2d(8, 4, 1)

    def forward(self, colour: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
        left, right = F.relu(self.left(colour)), F.leaky_relu(self.right(depth), 0.1)
        left = F.relu(self.body(left) + left)
        coarse = F.max_pool2d(right * self.gate(right).sigmoid(), 2)
        y = F.relu(self.join(torch.cat((left, F.interpolate(coarse, scale_factor=2.0)), 1)))
        return self.boxes(y), self.scores(y).softmax(1)


class Encoder(nn.Module):
    """Token ids and a padding mask."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.norm = nn.Embedding(100, 16), nn.LayerNorm(16)
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        self.up, self.head = nn.Linear(16, 32), nn.Linear(32, 8)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        x = self.embed(ids)
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = (q @ k.mT).masked_fill(mask[:, None] == 0, -1e9)
        x = self.norm(x + self.out(scores.softmax(-1) @ v))
        return self.head(F.gelu(self.up(x)))


class Residual(nn.Module):
    """Deep enough that one tie, broken the other way, changes each output."""

    def __init__(self, width: int = 16, depth: int = 8) -> None:
        super().__init__()

        def unit(inputs: int) -> list[nn.Module]:
            return [nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width, momentum=None)]

        self.stem, self.head = nn.Sequential(*unit(4), nn.ReLU()), nn.Conv2d(width, 4, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(*unit(width), nn.ReLU(), *unit(width)) for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = F.relu(x + block(x))
        return self.head(x)


def _tokens(count: int) -> Inputs:
    lengths = torch.randint(6, 13, (count, 1))
    return torch.randint(100, (count, 12)), (torch.arange(12) < lengths).long()


CASES = {
    "perceptron": Case(perceptron, lambda n: (torch.randn(n, 16),), 1),
    "classifier": Case(Classifier, lambda n: (128 + 32 * torch.randn(n, 16),), 32),
    "fusion": Case(Fusion, lambda n: (torch.randn(n, 4, 8, 8), 5 * torch.rand(n, 4, 8, 8)), 2),
    "encoder": Case(Encoder, _tokens, 2),
    "residual": Case(Residual, lambda n: (torch.randn(n, 4, 16, 16),), 2),
}
