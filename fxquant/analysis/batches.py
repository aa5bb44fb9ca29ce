"""Feeds a model from a loader as it is, and shows progress on a terminal."""

import inspect
import itertools
import numbers
import operator
import re
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NoReturn, TypeVar

from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from fxquant.errors import CalibrationError, Error, first_line
from fxquant.prepared.parts import parts_of
from fxquant.util.values import map_tensors

Forward = Callable[[Any, Any], object]  # takes the model and a batch
T = TypeVar("T")
_LABEL_KEYS = {"label", "labels", "target", "targets", "y", "index", "id"}


def limited(loader: Iterable[Any], limit: int | None) -> Iterator[Any]:
    if isinstance(loader, Tensor | Mapping) or not isinstance(loader, Iterable | Sized):
        raise CalibrationError(
            f"The loader is a {type(loader).__name__}. Give a DataLoader or a list of batches: "
            "[batch]."
        )
    if limit is not None and not (isinstance(limit, numbers.Integral) and limit > 0):
        raise CalibrationError(f"max_batches is {limit!r}. Give a whole number above 0, or None.")
    return itertools.islice(loader, limit)


def refuse_iterator(loader: Iterable[Any], caller: str) -> None:
    if isinstance(loader, Iterator):
        raise CalibrationError(
            f"{caller}() reads the data many times, so an iterator will not do. Give a DataLoader "
            "or a list."
        )


def with_progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    if not (console := Console(stderr=True)).is_terminal:
        return items
    # Rich would refresh from a thread, which Ctrl-C can leave stuck so that Python never exits.
    return track(items, description, total, auto_refresh=False, console=console, transient=True)


def numbered(
    loader: Iterable[Any], description: str, limit: int | None, may_be_empty: bool = False
) -> Iterator[tuple[int, Any]]:
    batches, index = limited(loader, limit), None
    total = min(filter(None, (operator.length_hint(loader), limit)), default=None)
    for index, batch in enumerate(with_progress(batches, description, total)):
        yield index, batch
    if index is None and not may_be_empty:
        refuse_empty_loader()


def refuse_empty_loader() -> NoReturn:
    raise CalibrationError(
        "The loader gave no batches, so nothing was changed. Is it empty, or a used-up iterator?"
    )


def without_ddp(model: nn.Module, forward: Forward | None) -> nn.Module:
    """Its forward would wait for ranks that have fewer batches."""
    is_wrapped = isinstance(model, nn.parallel.DistributedDataParallel) and forward is None
    return model.get_submodule("module") if is_wrapped else model


def feed(model: nn.Module, batch: Any, forward: Forward | None, index: int) -> Any:
    if forward is not None:
        return forward(model, batch)
    parts = parts_of(model, "calibrate")
    return feed_as(model, parts.root, parts.regions[""].__signature__, batch, index)


def feed_as(
    model: nn.Module, root: nn.Module, signature: inspect.Signature, batch: Any, index: int
) -> Any:
    """Call ``model``, which is ``root`` or a wrapper of it, with what ``signature`` asks for."""
    args, kwargs = _arguments(signature, batch)
    if (own := next(itertools.chain(root.parameters(), root.buffers()), None)) is not None:
        args, kwargs = map_tensors((args, kwargs), lambda tensor: tensor.to(own.device))
    try:
        return model(*args, **kwargs)
    except Error:
        raise
    except Exception as error:
        raise CalibrationError(
            f"The model rejects batch {index} ({first_line(error)}). If a batch needs unpacking, "
            "say how: forward=lambda model, batch: model(batch[...])."
        ) from error


def _arguments(signature: inspect.Signature, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    named = [
        p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    if isinstance(batch, list | tuple):
        required = sum(parameter.default is parameter.empty for parameter in named)
        if required > 1 or not isinstance(batch[0], Mapping):
            return tuple(batch[: max(required, 1)]), {}
        batch = batch[0]
    if not isinstance(batch, Mapping):
        return (batch,), {}
    data = {key: value for key, value in batch.items() if str(key).lower() not in _LABEL_KEYS}
    needed = {p.name for p in named if p.default is p.empty or p.name in data}
    if needed and needed <= set(batch):
        return (), {name: batch[name] for name in needed}
    tensors = [value for value in data.values() if isinstance(value, Tensor)]
    takes_mapping = bool(named) and _is_mapping_type(named[0].annotation)
    return (tensors[0] if len(tensors) == 1 and not takes_mapping else batch,), {}


def _is_mapping_type(annotation: object) -> bool:
    if isinstance(annotation, str):  # as under "from __future__ import annotations"
        return any(
            word.lower().endswith(("dict", "mapping")) for word in re.findall(r"\w+", annotation)
        )
    origin = typing.get_origin(annotation) or annotation
    if origin in (typing.Union, types.UnionType, typing.Annotated):
        return any(map(_is_mapping_type, typing.get_args(annotation)))
    return isinstance(origin, type) and issubclass(origin, Mapping)
