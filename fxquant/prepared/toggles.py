"""Functions for ``model.apply``, named as users of torch.ao know them."""

from collections.abc import Callable

from torch import nn

from fxquant.prepared.store import Store


def enable_observer(module: nn.Module) -> None:
    """Let the ranges move in train mode."""
    _switch(module, "observing", True)


def disable_observer(module: nn.Module) -> None:
    """Stop moving the ranges."""
    _switch(module, "observing", False)


def enable_fake_quant(module: nn.Module) -> None:
    """Round weights and activations."""
    _switch(module, "quantizing", True)


def disable_fake_quant(module: nn.Module) -> None:
    """Compute in float. The ranges go on moving."""
    _switch(module, "quantizing", False)


def freeze_batch_norm(module: nn.Module) -> None:
    _set_norms(module, frozen=True)


def _thaw_batch_norm(module: nn.Module) -> None:
    _set_norms(module, frozen=False)


def _switch(module: nn.Module, name: str, value: bool) -> None:
    if isinstance(module, Store) and not module.is_converted:
        setattr(module.switches, name, value)


def _set_norms(module: nn.Module, frozen: bool) -> None:
    if isinstance(module, Store):
        module.switches.norms_frozen = frozen
        module.set_norm_modes()


_TORCH_AO = {
    **{
        f.__name__: f
        for f in (enable_observer, disable_observer, enable_fake_quant, disable_fake_quant)
    },
    "freeze_bn_stats": freeze_batch_norm,
    "update_bn_stats": _thaw_batch_norm,
}


def in_our_terms(function: Callable[[nn.Module], None]) -> Callable[[nn.Module], None]:
    """Torch's own toggles look for its own modules, so they would silently do nothing."""
    is_theirs = (getattr(function, "__module__", None) or "").startswith(("torch.ao.", "torchao."))
    return _TORCH_AO.get(getattr(function, "__name__", ""), function) if is_theirs else function
