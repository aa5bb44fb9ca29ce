"""Keeps a little of the calibration data as it goes by, for the accuracy check."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.analysis import accuracy, batches
from fxquant.analysis.trials import Call, row_norms
from fxquant.errors import AccuracyWarning, first_line, warn
from fxquant.util.values import Arguments, tensors_in

_MOST_KEPT, _FEWEST_ROWS, _MOST_ROWS = 8, 4, 32
_SHARE = 24  # one row in so many is run again, twice
_ROWS_PER_TRIAL = 10  # of the data, to pay for one trial in the search for culprits
_FREE_VALUES = 1 << 15  # on fewer activations than this, a forward takes no less time


class _Kept(NamedTuple):
    inputs: Any
    is_batch: bool  # as the loader gave it; otherwise the root's `Arguments`
    norms: list[Tensor]  # the `row_norms` of its outputs in float


class Sample:
    """It keeps the model's own arguments, so that the user's ``forward`` need not run again."""

    def __init__(self, root: nn.Module, forward: batches.Forward | None) -> None:
        self.root, self.forward = root, forward
        self.kept: list[_Kept] = []  # every `stride`-th batch
        self.stride, self.batches, self.rows = 1, 0, 0
        self.failure = "no batch was kept"

    @contextlib.contextmanager
    def watching(self, batch: Any) -> Iterator[None]:
        """Around the call on one batch."""
        is_due, calls = self.batches % self.stride == 0, list[Arguments]()
        norms, known = list[Tensor](), len(self.kept)

        def see(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            calls.append(Arguments(args, kwargs))
            if len(calls) == 1:
                self.rows += _row_count(calls[0]) or 1
                if is_due:
                    self._keep(_Kept(calls[0], is_batch=False, norms=[]))

        def see_result(_: nn.Module, args: tuple[Any, ...], result: object) -> None:
            if is_due and len(calls) == 1:
                norms[:] = row_norms(result)

        with (
            self.root.register_forward_pre_hook(see, prepend=True, with_kwargs=True),
            self.root.register_forward_hook(see_result),
        ):
            yield
        for kept in self.kept[known:]:
            kept.norms.extend(norms)
        if not calls:  # it went past the root, as to model.encode()
            self.rows += _row_count(batch) or 1
            if is_due:
                self._keep(_Kept(batch, is_batch=True, norms=[]))
        self.batches += 1
        if len(self.kept) > _MOST_KEPT:
            self.kept, self.stride = self.kept[::2], 2 * self.stride

    def _keep(self, inputs: _Kept) -> None:
        try:
            self.kept.append(_copied(inputs))
        except Exception as error:  # noqa: BLE001 - a user's object; the check says so
            self.failure = f"its inputs cannot be copied ({first_line(error)})"

    def check_rules(self) -> None:
        if self.kept:
            accuracy.check_passthrough_rules(self.root, self._calls(_typical_first(self.kept)[:1]))

    def check(self, values_seen: int) -> None:
        """``values_seen`` counts the activations of all batches."""
        if not self.kept:
            accuracy.warn_unchecked("on the calibration data", self.failure)
            return
        if values_seen and self.stride == 1 and all(_is_blank(k.inputs) for k in self.kept):
            warn(
                AccuracyWarning(
                    "The calibration data is all zeros, so the ranges suit no real input. Run "
                    "fxquant.calibrate(prepared, loader) on real inputs."
                )
            )
            return
        free = _FREE_VALUES * self.rows // values_seen if values_seen else 0
        wanted = min(max(self.rows // _SHARE, free, 1), _MOST_ROWS)
        typical = _typical_first(self.kept)
        count = _row_count(typical[0].inputs) or 1
        whole = few = self._calls(typical[: max(1, wanted // count)])
        if count > max(wanted, 2):
            rows = torch.linspace(0, count - 1, 2 * max(wanted, 2) + 1)[1::2].round().long()
            few = [self._call_on_rows(typical[0], rows)]
        elif count == 1:
            whole = self._calls(typical)
        is_slow = bool(values_seen) and free < _FEWEST_ROWS
        excerpts = [accuracy.Excerpt(few)]
        if is_slow and (pair := self._typical_pair(typical[0], count)) is not None:
            excerpts = [pair] if wanted < _FEWEST_ROWS else [*excerpts, pair]
        budget = self.rows / _ROWS_PER_TRIAL if is_slow else math.inf
        accuracy.warn_if_ruined_by_calibration(self.root, excerpts, whole, budget)

    def _typical_pair(self, kept: _Kept, count: int) -> accuracy.Excerpt | None:
        """The two rows whose outputs are nearest to the median size: a blank one looks ruined."""
        if count <= 2 or {len(norms) for norms in kept.norms} != {count}:
            return None
        ranks = torch.stack([norms.cpu() for norms in kept.norms]).argsort().argsort()
        rows = (ranks - (count - 1) / 2).abs().amax(0).argsort(stable=True)[:2]
        return accuracy.Excerpt([self._call_on_rows(kept, rows)], [n[rows] for n in kept.norms])

    def _call_on_rows(self, kept: _Kept, rows: Tensor) -> Call:
        inputs = _copied(kept.inputs, lambda t: t[rows.to(t.device)])
        return functools.partial(self._call, kept._replace(inputs=inputs))

    def _calls(self, kept: list[_Kept]) -> list[Call]:
        return [functools.partial(self._call, inputs) for inputs in kept]

    def _call(self, kept: _Kept, model: nn.Module) -> Any:
        inputs = _copied(kept.inputs)
        if kept.is_batch:
            return batches.feed(model, inputs, self.forward, 0)
        return model(*inputs.args, **inputs.kwargs)


def _copied(inputs: Any, function: Callable[[Tensor], Tensor] = torch.clone) -> Any:
    """A model may write to its inputs, or to a cache among them, and a loader may reuse memory."""
    return copy.deepcopy(inputs, {id(t): function(t.detach()) for t in tensors_in(inputs)})


def _row_count(inputs: Any) -> int | None:
    """The size of the first axis, if it looks like that of a batch."""
    tensors = tensors_in(inputs)
    if not all(t.dim() and t.layout is torch.strided and not t.is_nested for t in tensors):
        return None
    lengths = {len(t) for t in tensors}
    is_batch = len(lengths) == 1 and tensors[0].dim() > 1 and not _holds_list_of_images(inputs)
    return lengths.pop() if is_batch else None


def _holds_list_of_images(inputs: Any) -> bool:
    """As a detector takes them. Their first axis is that of the channels."""
    values = (*inputs.args, *inputs.kwargs.values()) if isinstance(inputs, Arguments) else ()
    return any(isinstance(v, list) and [t for t in tensors_in(v) if t.dim() == 3] for v in values)


def _typical_first(kept: list[_Kept]) -> list[_Kept]:
    """By nearness to the median size of their values. A freak batch sets ranges that suit it."""

    def size(each: _Kept) -> float:
        floats = [t for t in tensors_in(each.inputs) if t.is_floating_point() and t.numel()]
        return floats[0].abs().float().sum().item() / floats[0].numel() if floats else 0.0

    ranked = list(enumerate(sorted(kept, key=size)))
    return [each for _, each in sorted(ranked, key=lambda p: abs(p[0] - (len(kept) - 1) // 2))]


def _is_blank(inputs: Any) -> bool:
    tensors = tensors_in(inputs)
    return bool(tensors) and all(t.is_floating_point() and not t.any() for t in tensors)
