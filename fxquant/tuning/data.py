"""Reads a loader once, and splits what it keeps into data to fit to and data to judge on."""

import contextlib
import functools
import inspect
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from fxquant.analysis import batches, choices
from fxquant.analysis.trials import Call
from fxquant.util.copying import structural_copy
from fxquant.util.modes import set_mode
from fxquant.util.values import Arguments, leaves_in, map_leaves, tensors_in

Example = tuple[Any, ...] | dict[str, Any]
_MOST_BYTES = 1 << 30
_ONE_IN, _MOST_HELD_OUT = 4, 8  # rows or batches; batches
_EXAMPLE_ROWS = 2
_EXAMPLE_LEAVES = (Tensor, bool, int, float, str, type(None))


class Batches:
    """Yields copies, since a model may write to its inputs."""

    def __init__(self, kept: list[Any]) -> None:
        self.kept = kept

    def __iter__(self) -> Iterator[Any]:
        return map(_copied, self.kept)

    def __len__(self) -> int:
        return len(self.kept)

    @property
    def samples(self) -> int:
        """A batch that has no common first axis counts as one."""
        return sum(_row_count(batch) or 1 for batch in self.kept)


@dataclass
class Data:
    fitted: Batches
    held_out: Batches  # empty if there is only one sample
    forward: batches.Forward | None
    example: Example | None

    def calls(self) -> list[Call]:
        """One for each batch to judge on."""
        kept = (self.held_out or self.fitted).kept
        return [functools.partial(self._outputs, batch) for batch in kept]

    def _outputs(self, batch: Any, model: nn.Module) -> Any:
        """What ``forward`` returns, or the model does, or the scores that its classes go by."""
        own: list[Any] = []
        hook = model.register_forward_hook(lambda _, args, result: own.append(result))
        with hook, choices.Last() as choice:
            result = batches.feed(model, _copied(batch), self.forward, 0)
        for each in (result, own):
            if any(t.dim() and (t.is_floating_point() or t.is_complex()) for t in tensors_in(each)):
                return each
        return choice.operand if any(t.dim() for t in tensors_in((result, own))) else None

    @property
    def is_blank(self) -> bool:
        tensors = tensors_in(self.fitted.kept if self.example is None else self.example)
        floats = [t for t in tensors_in(self.fitted.kept) if t.is_floating_point()]
        has_only_floats = bool(tensors) and all(t.is_floating_point() for t in tensors)
        return has_only_floats and not any(t.any() for t in floats)


def read(
    model: nn.Module, loader: Iterable[Any], forward: batches.Forward | None, max_batches: int
) -> Data:
    """The same batches always give the same split, with a goal or without."""
    kept, size = [], 0
    for _, batch in batches.numbered(loader, "Reading", max_batches):
        kept.append(_copied(batch))  # a loader may use its memory again
        size += sum(map(_bytes_of, leaves_in(batch)))
        if size >= _MOST_BYTES:
            break
    probe = _Probe(model, forward)
    call, has_rows = probe.least_call(kept[0])
    fitted: list[Any] = []
    held_out: list[Any] = []
    if len(kept) >= 2 * _ONE_IN or not has_rows:
        stride = max(_ONE_IN, math.ceil(len(kept) / _MOST_HELD_OUT))
        for index, batch in enumerate(kept):
            (held_out if index % stride == 1 else fitted).append(batch)
    else:
        for index, batch in enumerate(kept):
            # The rows differ from batch to batch, in case each is sorted alike.
            is_held = (torch.arange(_row_count(batch) or 1) + index) % _ONE_IN == 1
            for part, chosen in ((fitted, ~is_held), (held_out, is_held)):
                if chosen.any():
                    part.append(batch if chosen.all() else _rows_of(batch, chosen))
    example = None if call is None else probe.example_of(call)
    return Data(Batches(fitted), Batches(held_out), forward, example)


class _Probe:
    """Tries inputs on a copy of the float model."""

    def __init__(self, model: nn.Module, forward: batches.Forward | None) -> None:
        self.model, self.forward = set_mode(structural_copy(model, clone=True), False), forward

    def least_call(self, batch: Any) -> tuple[Arguments | None, bool]:
        """The call on a batch's first rows, and True; if those are no valid input, on all of it."""
        if (count := _row_count(batch) or 1) > 1:
            # The first axis may be any. If the fault lies elsewhere, the whole batch raises it.
            with contextlib.suppress(Exception):
                self._call_on(_rows_of(batch, torch.arange(count) < 1))
                return self._call_on(_rows_of(batch, torch.arange(count) < _EXAMPLE_ROWS)), True
        return self._call_on(batch), False

    def _call_on(self, batch: Any) -> Arguments | None:
        """What the model is first called with. None if ``forward`` goes past it."""
        calls: list[Arguments] = []

        def see(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if not calls:
                calls.append(Arguments(*_copied((args, kwargs))))

        model, batch = self.model, _copied(batch)
        with model.register_forward_pre_hook(see, prepend=True, with_kwargs=True), torch.no_grad():
            if self.forward is None:
                batches.feed_as(model, model, inspect.signature(model.forward), batch, 0)
            else:
                self.forward(model, batch)
        return next(iter(calls), None)

    def example_of(self, call: Arguments) -> Example | None:
        """None if the call cannot be made again, as with a cache among its arguments."""
        leaves = leaves_in((call.args, call.kwargs), objects=False)
        if not all(isinstance(leaf, _EXAMPLE_LEAVES) for leaf in leaves):
            return None
        example: Example = call.args
        if call.kwargs:
            bound = inspect.signature(self.model.forward).bind_partial(*call.args)
            kinds = {bound.signature.parameters[name].kind for name in bound.arguments}
            if kinds - {inspect.Parameter.POSITIONAL_OR_KEYWORD}:
                return None
            example = bound.arguments | call.kwargs
        try:
            with torch.no_grad():
                Arguments.of(example).feed(self.model)
        except Exception:  # noqa: BLE001 - it ran inside `forward`, so it needs what that sets up
            return None
        return example


def _copied(batch: Any) -> Any:
    def copy(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().clone()
        return leaf.copy() if isinstance(leaf, numpy.ndarray) else leaf

    return map_leaves(batch, copy)


def _bytes_of(leaf: object) -> int:
    if isinstance(leaf, Tensor):
        return leaf.numel() * leaf.element_size()
    return leaf.nbytes if isinstance(leaf, numpy.ndarray) else 0


def _row_count(batch: Any) -> int | None:
    """The size of the first axis, if all its tensors agree on one."""
    tensors = tensors_in(batch)
    if not all(t.dim() and t.layout is torch.strided and not t.is_nested for t in tensors):
        return None
    lengths = {len(t) for t in tensors}
    return lengths.pop() if len(lengths) == 1 else None


def _rows_of(batch: Any, chosen: Tensor) -> Any:
    def cut(leaf: Any) -> Any:
        return leaf[chosen.to(leaf.device)] if isinstance(leaf, Tensor) else leaf

    return map_leaves(batch, cut, objects=False)
