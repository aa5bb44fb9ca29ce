"""Functions for ``model.apply``, named as users of torch.ao know them."""

from collections.abc import Callable

from torch import nn

from fxquant.layers.switches import Switch
from fxquant.prepared.parts import own_parts

Toggle = Callable[[nn.Module], None]


def enable_observer(module: nn.Module) -> None:
    """Let the ranges move in train mode.

    Args:
        module: A prepared model. On any other module it does nothing, and raises nothing.

    Example:
        >>> import torch, fxquant
        >>> prepared = fxquant.auto_prepare(torch.nn.Linear(4, 2)).apply(fxquant.enable_observer)
    """
    _set(module, Switch.OBSERVING, True)


def disable_observer(module: nn.Module) -> None:
    """Stop moving the ranges.

    Args:
        module: A prepared model. On any other module it does nothing, and raises nothing.

    Example:
        >>> import torch, fxquant
        >>> prepared = fxquant.auto_prepare(torch.nn.Linear(4, 2)).apply(fxquant.disable_observer)
    """
    _set(module, Switch.OBSERVING, False)


def enable_fake_quant(module: nn.Module) -> None:
    """Round weights and activations.

    Args:
        module: A prepared model. On any other module it does nothing, and raises nothing.

    Example:
        >>> import torch, fxquant
        >>> prepared = fxquant.auto_prepare(torch.nn.Linear(4, 2)).apply(fxquant.enable_fake_quant)
    """
    _set(module, Switch.QUANTIZING, True)


def disable_fake_quant(module: nn.Module) -> None:
    """Compute in float. The ranges go on moving.

    Args:
        module: A prepared model. On any other module it does nothing, and raises nothing.

    Example:
        >>> import torch, fxquant
        >>> prepared = fxquant.auto_prepare(torch.nn.Linear(4, 2)).apply(fxquant.disable_fake_quant)
    """
    _set(module, Switch.QUANTIZING, False)


def _set(module: nn.Module, switch: Switch, is_on: bool) -> None:
    if (parts := own_parts(module)) is None or parts.store.is_converted:
        return
    if switch is Switch.NORMS_FROZEN:
        parts.norm_modes.freeze(is_on)
    else:
        parts.store.switches.set(switch, is_on)


_TORCH_AO: dict[str, Toggle] = {
    "enable_observer": enable_observer,
    "disable_observer": disable_observer,
    "enable_fake_quant": enable_fake_quant,
    "disable_fake_quant": disable_fake_quant,
    "freeze_bn_stats": lambda module: _set(module, Switch.NORMS_FROZEN, True),
    "update_bn_stats": lambda module: _set(module, Switch.NORMS_FROZEN, False),
}


def for_torch_ao(function: Toggle) -> Toggle | None:
    """Torch's own toggles look for its own modules, so they would silently do nothing."""
    is_theirs = (getattr(function, "__module__", None) or "").startswith(("torch.ao.", "torchao."))
    return _TORCH_AO.get(getattr(function, "__name__", "")) if is_theirs else None
