"""A plain training loop, and the usual scores."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn


def train(
    model: nn.Module,
    data: tuple[Tensor, ...],
    steps: int,
    rate: float,
    *,
    batch_size: int = 128,
    loss: Callable[..., Tensor] = F.cross_entropy,
    each_step: Callable[[int], Any] = lambda step: None,
) -> nn.Module:
    """``data`` holds the inputs, then what ``loss`` takes after the model's output."""
    optimizer = torch.optim.Adam(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    generator, console = torch.Generator().manual_seed(steps), Console(stderr=True)
    model.train()
    for step in track(
        range(steps), "Training", console=console, transient=True, disable=not console.is_terminal
    ):
        each_step(step)
        chosen = torch.randint(len(data[0]), (batch_size,), generator=generator)
        inputs, *targets = (tensor[chosen] for tensor in data)
        optimizer.zero_grad()
        loss(model(inputs), *targets).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


@torch.no_grad()
def predict(model: Callable[[Tensor], Any], images: Tensor, batch_size: int = 100) -> Tensor:
    """The first output for each image."""
    outputs = (model(batch) for batch in images.split(batch_size))
    return torch.cat([y if isinstance(y, Tensor) else y[0] for y in outputs])


def top1(logits: Tensor, labels: Tensor) -> float:
    return 100 * (logits.argmax(1) == labels).float().mean().item()


def iou(predicted: Tensor, masks: Tensor) -> float:
    return ((predicted & masks.bool()).sum() / (predicted | masks.bool()).sum()).item()


def sqnr(exact: Tensor, other: Tensor) -> float:
    return 10 * (exact.square().sum() / (exact - other).square().sum()).log10().item()


def mask_loss(logits: Tensor, masks: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, masks)
