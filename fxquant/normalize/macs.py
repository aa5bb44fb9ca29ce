"""Counts the multiply-accumulates of a run, also in ops that fxquant does not know."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from fxquant.normalize.calls import count_macs, weighted_call
from fxquant.util.values import tensors_in

_ATEN = torch.ops.aten
# Torch's counter lacks these. Each takes its operands' shapes, and counts two for each product.
_PRODUCTS: dict[Any, Callable[..., int]] = {
    _ATEN.mv: lambda matrix, *_, **__: 2 * math.prod(matrix),
    _ATEN.dot: lambda vector, *_, **__: 2 * math.prod(vector),
    _ATEN.addmv: lambda _, matrix, *__, **___: 2 * math.prod(matrix),
    _ATEN.addbmm: lambda _, first, second, *__, **___: 2 * math.prod(first) * second[-1],
}
# Common ops on several tensors that have none, or that `count_macs` knows.
_PLAIN = {
    *("add", "sub", "mul", "div", "cat", "batch_norm", "layer_norm", "group_norm"),
    *("conv1d", "conv2d", "conv3d", "linear"),
}


class MacCounter(TorchFunctionMode):
    """Tells ``charge`` of each count, and of the op's weight if it is a convolution or linear op.

    An op that ``count_macs`` does not know is counted by the ATen ops that it comes down to.
    ``see`` then gets each call: the function, its arguments, its result and its count.
    """

    def __init__(
        self, charge: Callable[[int, Tensor | None], None], see: Callable[..., None]
    ) -> None:
        super().__init__()
        self.charge, self.see, self.is_watching = charge, see, False
        self.flops = FlopCounterMode(display=False, custom_mapping=_PRODUCTS)
        self.flops.mod_tracker = _NoModules()  # type: ignore[assignment]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around a whole run it also sees into TorchScript, at some cost for each op."""
        if self.is_watching:
            yield
            return
        self.is_watching = True
        try:
            with self.flops:
                yield
        finally:
            self.is_watching = False

    def flush(self) -> None:
        """Charge what has run outside any torch function."""
        if macs := self._take():
            self.charge(macs, None)

    def _take(self) -> int:
        macs = self.flops.get_total_flops() // 2
        self.flops.flop_counts.clear()
        return macs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        operands = tensors_in((args, kwargs))
        self.flush()
        is_unknown = len(operands) > 1 and name not in _PLAIN
        with self.watching() if is_unknown else contextlib.nullcontext():
            result = func(*args, **kwargs)
        seen = self._take()
        if macs := count_macs(func, args, kwargs, result):
            call = weighted_call(func, args, kwargs)
            self.charge(macs, call.weight if call else None)
        elif macs := seen or _estimate(func, name, operands, result):
            self.charge(macs, None)
        self.see(func, args, kwargs, result, macs)
        return result


def _estimate(func: object, name: str, operands: list[Tensor], result: object) -> int:
    """For the products that no ATen op shows."""
    if not isinstance(result, Tensor) or len(operands) < 2:
        return 0
    if name == "bilinear":
        return result.numel() * operands[0].shape[-1] * operands[1].shape[-1]
    if name == "cdist":
        return result.numel() * operands[0].shape[-1]
    weight = next((t for t in operands if isinstance(t, nn.Parameter) and is_matrix(t)), None)
    if weight is None:
        return 0
    if name == "mul":  # a matrix product by hand: each weight meets each row, and a sum follows
        return result.numel() * all(result.numel() > operand.numel() for operand in operands)
    is_extension = not getattr(func, "__module__", "").endswith("aten") and hasattr(func, "op")
    return result.numel() * weight[0].numel() if is_extension and len(weight) in result.shape else 0


def is_matrix(tensor: Tensor) -> bool:
    """Whether it has two long axes or more, unlike a bias or a gain for each channel."""
    return tensor.numel() > max(tensor.shape, default=1)


class _NoModules(contextlib.nullcontext[None]):
    """In place of the counter's own tracker, which puts hooks on every module of the process."""

    parents = frozenset({"Global"})
