"""Gives layers weights such as training or a checkpoint might, in place of fresh ones."""

import enum

import torch
from torch import Tensor, nn

_LEARNED_BUFFERS = ("weight", "bias", "running_mean", "running_var")


class Perturbation(enum.Enum):
    """A single slope or gain may keep its sign in a random draw, so each sign has a turn."""

    RANDOM = "perturbed"
    NEGATIVE = "negative"
    POSITIVE = "large positive"


def perturb(layers: nn.Module, how: Perturbation, generator: torch.Generator) -> None:
    """In place. A buffer that holds a table, such as a blur kernel, is part of the architecture."""
    buffers = [(n, b) for n, b in layers.named_buffers() if _may_change(n.rpartition(".")[2], b)]
    for name, tensor in (*layers.named_parameters(), *buffers):
        if tensor.is_floating_point() and tensor.numel():
            new = _perturbed(tensor.detach(), how, generator)
            is_variance = "var" in name.rpartition(".")[2].split("_")
            tensor.detach().copy_(new.abs() + 0.1 if is_variance else new)


def _may_change(name: str, buffer: Tensor) -> bool:
    return name in _LEARNED_BUFFERS or not buffer.any() or bool((buffer == 1).all())


def _perturbed(tensor: Tensor, how: Perturbation, generator: torch.Generator) -> Tensor:
    noise = torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype, device="cpu")
    if tensor.numel() > max(tensor.shape, default=1):  # a matrix: its outputs keep their size
        return tensor + noise / tensor[0].numel() ** 0.5
    if how is Perturbation.RANDOM:
        return tensor + noise
    return (1 + noise.abs()) * (1 if how is Perturbation.POSITIVE else -1)
