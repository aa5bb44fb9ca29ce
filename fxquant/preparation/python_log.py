"""Notes what Python code does during a run: its ops, and the layers and weights that it uses.

A graph knows its own ops. Those of a forward that stays Python show only while it runs.
"""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fxquant.normalize.calls import kind_of_call, weighted_call
from fxquant.preparation.findings import PythonStep, StepRole
from fxquant.prepared.program import is_graph_code
from fxquant.prepared.region import Region
from fxquant.util.authors import Author, author, source_of
from fxquant.util.values import tensors_in


@dataclass(frozen=True)
class _Site:
    """Where in the model's code a call is made."""

    position: tuple[Hashable, ...]  # of each frame, so a helper has a site for each of its callers
    source: str | None
    owner: str | None  # the path of the innermost module whose method is running
    is_ours: bool  # fxquant makes the call, as when it rounds a weight


class PythonLog:
    def __init__(
        self,
        root: nn.Module,
        weight_path: Callable[[Tensor], str | None],
        caller: Callable[[], str | None],
    ) -> None:
        """``caller`` names the Python forward or call that is running, and is None in a graph."""
        self.steps: list[PythonStep] = []
        self._weight_path, self._caller, self._is_paused = weight_path, caller, False
        self._paths = {id(module): path for path, module in root.named_modules()}
        self._indices: dict[Hashable, int] = {}  # a loop passes a site often, and makes one step
        self._makers = WeakIdKeyDictionary()  # of each tensor, the steps that it comes from
        self._constants = WeakIdKeyDictionary(
            dict.fromkeys((*root.parameters(), *root.buffers()), True)
        )

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Tracing runs some of the model's code too."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def see_call(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: object, macs: int
    ) -> None:
        if self._is_paused or (caller := self._caller()) is None:
            return
        kind, operands = kind_of_call(func), tensors_in((args, kwargs))
        outputs = operands[:1] if kind == "setitem" else tensors_in(result)
        if not outputs or (kind == "cast" and operands and outputs[0] is operands[0]):
            return
        if operands and all(each in self._constants for each in operands):
            self._constants.update(dict.fromkeys(outputs, True))
            return
        site, makers = self._site(), self._makers_of(operands)
        call = weighted_call(func, args, kwargs)
        if call and (path := self._weight_path(call.weight)):
            makers = (self._step(caller, "weight", path, site, makers, outputs[0]),)
        elif not site.is_ours and any(map(_is_float, outputs)):
            shown = result if isinstance(result, Tensor) else None
            makers = (self._step(caller, "op", kind, site, makers, shown),)
            self.steps[makers[0]].macs += macs
        for output in outputs:
            self._makers[output] = makers
            self._constants.pop(output, None)

    def see_layer(
        self, region: Region, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        """Returns what ``run``, the layer's call, does."""
        if (caller := self._caller()) is None or not region.path:
            return run()
        makers = self._makers_of(tensors_in((args, kwargs)))
        index = self._step(caller, "layer", region.path, self._site(), makers, None)
        bound = region.signature.bind(args, kwargs) or {}
        self.steps[index].arguments = self.steps[index].arguments or {
            name: self._makers_of(tensors_in(value)) for name, value in bound.items()
        }
        for output in tensors_in(result := run()):
            self._makers[output] = self._makers.get(output) or (index,)
        return result

    def _makers_of(self, tensors: Iterable[Tensor]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(i for each in tensors for i in self._makers.get(each, ())))

    def _step(
        self,
        caller: str,
        role: StepRole,
        what: str,
        site: _Site,
        inputs: tuple[int, ...],
        result: Tensor | None,
    ) -> int:
        key = caller, role, what, site.owner, site.position
        if key not in self._indices:
            self._indices[key] = len(self.steps)
            shape = None if result is None or result.is_nested else tuple(result.shape)
            self.steps.append(
                PythonStep(caller, role, what, site.owner, site.source, inputs, shape)
            )
        return self._indices[key]

    def _site(self) -> _Site:
        frames = list(_frames_of_caller(sys._getframe(2)))
        authors = [author(frame.f_code.co_filename) for frame in frames]
        models = [i for i, each in enumerate(authors) if each in (Author.USER, Author.TORCH_LAYER)]
        is_ours = not models or any(
            each is Author.LIBRARY and frame.f_code.co_name != "__torch_function__"
            for frame, each in zip(frames[: models[0]], authors, strict=False)
        )
        owners = (self._paths.get(id(_self_of(frames[i]))) for i in models)
        return _Site(
            tuple((frames[i].f_code, frames[i].f_lasti) for i in models),
            next((source_of(frames[i]) for i in models if authors[i] is Author.USER), None),
            next((path for path in owners if path is not None), None),
            is_ours,
        )


def _frames_of_caller(frame: FrameType | None) -> Iterator[FrameType]:
    """From ``frame`` up to the graph or the region that has called this Python code."""
    while frame is not None and frame.f_code is not Region._run.__code__:
        if is_graph_code(frame.f_code.co_filename):
            return
        yield frame
        frame = frame.f_back


def _self_of(frame: FrameType) -> object:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
