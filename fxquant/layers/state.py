"""The base of our modules that hold tensors."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn


class State(nn.Module):
    """Its tensors follow the model from device to device, but not to a lower precision."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.refresh()

    def refresh(self) -> None:
        """Recompute what is kept in Python, so that no forward has to ask a device for it."""
