"""Checks a state_dict before any of it is loaded."""

from typing import Any

from torch import Tensor, nn

from fxquant.errors import CheckpointError
from fxquant.prepared import header
from fxquant.prepared.store import STORE, Store

_HEADER_KEY = f"{STORE}._extra_state"
_ADVICE = "Prepare the same model, with the same target, config and example inputs."


def admit(root: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Raise unless ``state`` fits. A float checkpoint is completed with our present state."""
    store = root._modules[STORE]
    assert isinstance(store, Store)
    own = root.state_dict(prefix=prefix, keep_vars=True)
    ours, theirs = (
        {key for key in keys if key.startswith(f"{prefix}{STORE}.")} for keys in (own, state)
    )
    if not theirs:
        state.update(store.state_dict(prefix=f"{prefix}{STORE}."))
    else:
        _check_header(header.unpack(state.get(prefix + _HEADER_KEY))[0], store.header())
        if ours != theirs:
            side = "lacks" if ours - theirs else "has the unknown"
            raise CheckpointError(
                f"The checkpoint {side} {min(ours - theirs or theirs - ours)}. {_ADVICE}"
            )
    for key, value in own.items():
        stored = state.get(key)
        if stored is None and theirs:
            raise CheckpointError(f"The checkpoint lacks {key}. {_ADVICE}")
        is_comparable = isinstance(stored, Tensor) and isinstance(value, Tensor)
        if is_comparable and stored.shape != value.shape and not key.endswith(".offsets"):  # type: ignore[union-attr]
            raise CheckpointError(
                f"{key} has the shape {tuple(stored.shape)} in the checkpoint, and "  # type: ignore[union-attr]
                f"{tuple(value.shape)} in the model. {_ADVICE}"
            )


def _check_header(stored: dict[str, Any], own: dict[str, Any]) -> None:
    header.check_version(stored.get("format"), "The checkpoint")
    for key in ("kind", "target"):
        if stored.get(key) != own[key]:
            raise CheckpointError(
                f"The checkpoint's {key} is {stored.get(key)}, and the model's is {own[key]}. "
                f"{_ADVICE}"
            )
    for key in ("number format", "config"):
        if stored.get(key) != own[key]:
            raise CheckpointError(f"The checkpoint was made with another {key}. {_ADVICE}")
