"""Switches for a prepared model."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from fxquant.errors import ConfigError
from fxquant.layers.switches import Switch
from fxquant.prepared.parts import trainable_parts
from fxquant.stored import Stored


def freeze(prepared: nn.Module, *, ranges: bool = True, batch_norm: bool = True) -> None:
    """Stop moving the activation ranges and the BatchNorm statistics. It outlasts ``train()``.

    Args:
        prepared: What ``auto_prepare`` returned.
        ranges: Freeze the ranges.
        batch_norm: Freeze the statistics.

    Raises:
        ModelError: The model is not a prepared one.

    Example:
        >>> import torch, fxquant
        >>> prepared = fxquant.auto_prepare(torch.nn.Sequential(torch.nn.BatchNorm1d(4)))
        >>> fxquant.freeze(prepared)
        >>> prepared.train()[0].training
        False
    """
    parts = trainable_parts(prepared, "freeze")
    if ranges:
        parts.store.switches.set(Switch.OBSERVING, False)
    if batch_norm:
        parts.norm_modes.freeze()


@contextlib.contextmanager
def disabled(prepared: nn.Module) -> Iterator[None]:
    """Inside this block the model computes in float, and no range moves.

    Args:
        prepared: What ``auto_prepare`` returned.

    Raises:
        ModelError: The model is not a prepared one.

    Example:
        >>> import torch, fxquant
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.randn(8, 4)
        >>> prepared = fxquant.auto_prepare(model)
        >>> with fxquant.disabled(prepared):
        ...     torch.equal(prepared(x), model(x))
        True
    """
    with trainable_parts(prepared, "disabled").store.switches.held_at(False, False):
        yield


@dataclass(frozen=True)
class Schedule(Stored):
    """When, in steps or epochs, quantizing starts and the statistics and ranges freeze.

    It keeps no count of its own, so a resumed run needs nothing from it.

    Args:
        start: Until then the model trains in float, and its ranges move.
        freeze_batch_norm: When the BatchNorm statistics freeze, if ever.
        freeze_ranges: When the ranges freeze, if ever.

    Raises:
        ConfigError: ``freeze_ranges`` is below 1, which would leave them unset.

    Example:
        >>> import torch, fxquant
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.randn(8, 4)
        >>> prepared = fxquant.auto_prepare(model)
        >>> fxquant.Schedule(start=5).apply(prepared, now=0)
        >>> torch.equal(prepared(x), model(x))
        True
    """

    start: int = 0
    freeze_batch_norm: int | None = None
    freeze_ranges: int | None = None

    def __post_init__(self) -> None:
        if self.freeze_ranges is not None and self.freeze_ranges < 1:
            raise ConfigError(
                "freeze_ranges must be 1 or more. To keep calibrated ranges, call fxquant.freeze."
            )

    def apply(self, prepared: nn.Module, now: int) -> None:
        """Set the model's switches. Call it at the start of each step or epoch.

        Args:
            prepared: What ``auto_prepare`` returned.
            now: The number of the step or epoch, from 0.

        Raises:
            ModelError: The model is not a prepared one.
        """
        parts = trainable_parts(prepared, "Schedule.apply")
        parts.store.switches.set(Switch.QUANTIZING, now >= self.start)
        norms, ranges = (
            at is not None and now >= at for at in (self.freeze_batch_norm, self.freeze_ranges)
        )
        if (norms and not parts.norm_modes.applied) or ranges:
            freeze(prepared, ranges=ranges, batch_norm=norms)


def range_parameters(prepared: nn.Module) -> list[nn.Parameter]:
    """The parameters that ``Config(learn_ranges=True)`` adds, for an optimizer made earlier.

    Args:
        prepared: What ``auto_prepare`` returned.

    Raises:
        ModelError: The model is not a prepared one.

    Example:
        >>> import torch, fxquant
        >>> optimizer = torch.optim.Adam((model := torch.nn.Linear(4, 2)).parameters())
        >>> prepared = fxquant.auto_prepare(model, config=fxquant.Config(learn_ranges=True))
        >>> optimizer.add_param_group({"params": fxquant.range_parameters(prepared)})
    """
    return list(trainable_parts(prepared, "range_parameters").store.parameters())
