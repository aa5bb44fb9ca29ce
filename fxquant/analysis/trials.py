"""Runs throwaway copies of a model with all, some or none of its rounding, and compares them."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.analysis import choices
from fxquant.analysis.fidelity import Fidelity, worst_decibels, worst_fidelity
from fxquant.errors import first_line
from fxquant.layers.integer import FixedQuantizer, IntegerLayer
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.weight_quantizer import WeightQuantizer
from fxquant.layers.weighted import Layer
from fxquant.prepared import distributed
from fxquant.prepared.parts import Parts, parts_of
from fxquant.prepared.store import Store
from fxquant.util import interrupts, randomness, warning_filters
from fxquant.util.copying import structural_copy
from fxquant.util.torch_private import child_table
from fxquant.util.values import tensors_in

Call = Callable[[nn.Module], Any]  # calls the model on some inputs, and can do so again
# Sees a call of one of the store's modules: its attribute, itself, the arguments and the result.
Watch = Callable[[str, Any, tuple[Any, ...], dict[str, Any], Any], None]
T = TypeVar("T")
_Outputs = Sequence[Sequence[Tensor]]  # of each call
_FEWEST_VALUES, _REPEATS_MARGIN = 3, 6.0
_MOST_VALUES = 1 << 21  # that are kept of one output
_NORM_VALUES = 4096  # of a row; a language model's logits are far more
_ROUNDERS = (Quantizer, FixedQuantizer, WeightQuantizer)


class Incomparable(Exception):
    """Its text goes on from "because"."""


class Trials:
    """The reference is the float model. A converted model's has its integer weights.

    If nothing has ever judged those, each is moved within its step, to where float may have been.
    """

    def __init__(
        self, root: nn.Module, calls: Sequence[Call], shares_copy: bool = False, thins: bool = False
    ) -> None:
        """With ``shares_copy`` it is quicker, but a model that keeps state will look noisy.

        With ``thins`` it keeps only a sample of each large output, such as a decoder's logits.
        """
        self.root, self.calls, self.thins = root, calls, thins
        self.shares_copy, self.copy = shares_copy, root
        self.store = (parts := parts_of(root, "calibrate")).store
        self.guesses_weights = self.store.is_converted and _has_never_run(parts)
        self.shares_copy &= not self.guesses_weights  # each trial then changes its copy
        self.choices: list[choices.Choices] = []
        self.reference: list[list[Tensor]] = []
        self.uses_last_layer = False
        self._take_reference()
        # It may return only classes, a loss or nothing, or on one example a logit near zero.
        fewest = _FEWEST_VALUES if self.store.is_converted else 1
        if any(sum(map(Tensor.numel, outputs)) < fewest for outputs in self.reference):
            self.uses_last_layer = True
            self._take_reference()

    def _take_reference(self) -> None:
        recordings = [choices.Recording() for _ in self.calls]
        self.reference = self._run(recordings, ())
        self.choices = [recording.choices for recording in recordings]

    def fidelity(
        self, rounding: Collection[str] | None = None, watch: Watch | None = None
    ) -> Fidelity:
        """With only the quantizers at these attributes of the store at work; by default all."""
        return min(self._judged(worst_fidelity, rounding, watch), key=lambda each: each.rank)

    def decibels(self, rounding: Collection[str] | None = None) -> float:
        """As ``fidelity``, but the plain SQNR, to hold against a goal."""
        return min(self._judged(worst_decibels, rounding, None))

    def _judged(
        self,
        judge: Callable[[_Outputs, _Outputs], T | None],
        rounding: Collection[str] | None,
        watch: Watch | None,
    ) -> list[T]:
        """The outputs, and the values on which a choice would have gone otherwise."""
        replays = [choices.Replay(made) for made in self.choices]
        outputs = self._run(replays, rounding, watch)
        if (found := judge(self.reference, outputs)) is None:
            raise Incomparable("no float output has the same shape with and without rounding")
        partings = [replay.parting for replay in replays if replay.parting]
        before = judge([p[:1] for p in partings], [p[1:] for p in partings])
        return [found] if before is None else [found, before]

    def repeats_itself(self) -> bool:
        return self.fidelity(()).margin > _REPEATS_MARGIN

    def _run(
        self,
        modes: Sequence[TorchFunctionMode],
        rounding: Collection[str] | None,
        watch: Watch | None = None,
    ) -> list[list[Tensor]]:
        outputs, last = [], list[Tensor]()

        def see(attribute: str, module: Any, args: Any, kwargs: Any, result: Any) -> None:
            if self.uses_last_layer and isinstance(module, Layer | IntegerLayer):
                is_scant = self.store.is_converted and result.numel() < _FEWEST_VALUES
                last[:] = _floats_in(args[0] if is_scant else result)
            if watch is not None:
                watch(attribute, module, args, kwargs, result)

        try:
            with interrupts.restoring(), _undisturbing(), contextlib.ExitStack() as hooks:
                if self.copy is self.root or not self.shares_copy:
                    self.copy = _sandbox(self.root)
                store = parts_of(model := self.copy, "calibrate").store
                _round_only(store, rounding)
                if self.guesses_weights and rounding is not None:
                    _unround_weights(store, rounding)
                if watch is not None or self.uses_last_layer:
                    _attach(store, see, hooks)
                for call, mode in zip(self.calls, modes, strict=True):
                    with mode:
                        result = call(model)
                    found = list(last) if self.uses_last_layer else _floats_in(result)
                    outputs.append([*map(_thinned, found)] if self.thins else found)
        except Incomparable:
            raise
        except Exception as error:
            raise Incomparable(f"a copy of the model raises {first_line(error)}") from error
        return outputs


def _floats_in(result: object) -> list[Tensor]:
    """A lone number, such as a loss, says too little."""
    tensors = tensors_in(result)
    return [t.clone() for t in tensors if t.dim() and (t.is_floating_point() or t.is_complex())]


def _thinned(x: Tensor) -> Tensor:
    if x.layout is not torch.strided or x.is_nested or x.numel() <= _MOST_VALUES:
        return x
    rows = x.reshape(len(x) if x.dim() > 1 else 1, -1)
    # A stride with a factor of some axis would see the same few channels each time.
    strides = itertools.count(math.ceil(x.numel() / _MOST_VALUES))
    return rows[:, :: next(n for n in strides if math.gcd(n, rows.shape[1]) == 1)].clone()


def row_norms(result: object) -> list[Tensor]:
    """For each float output, the norm of each of its rows, without masks of minus infinity."""
    dense = (t for t in tensors_in(result) if t.layout is torch.strided and not t.is_nested)
    rows = (t.reshape(len(t), -1) for t in dense if t.dim() and t.numel() and t.is_floating_point())
    return [
        t[:, :: 1 + t.shape[1] // _NORM_VALUES].float().nan_to_num(0, 0, 0).norm(dim=1)
        for t in rows
    ]


@contextlib.contextmanager
def _undisturbing() -> Iterator[None]:
    """Each run also draws the same random numbers. The user has had the model's warnings."""
    alone = _NoCollectives() if distributed.is_running() else contextlib.nullcontext()
    with randomness.kept(), torch.no_grad(), warning_filters.ignored(), alone:
        yield


class _NoCollectives(TorchFunctionMode):
    """Ranks make different numbers of trials, so one that waited for the others would hang."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            raise Incomparable("its forward communicates with other ranks")
        return func(*args, **(kwargs or {}))


def _sandbox(root: nn.Module) -> nn.Module:
    """A copy with state of its own. A prepared model's weights are large, and stay shared."""
    if (store := parts_of(root, "calibrate").store).is_converted:
        return structural_copy(root, clone=True)
    if distributed.is_running() and any(type(p) is not nn.Parameter for p in root.parameters()):
        raise Incomparable("its weights are sharded over ranks")
    fits = (b for module in store.all_of(WeightQuantizer) for b in module.buffers())
    scripted = (m for m in root.modules() if isinstance(m, torch.jit.ScriptModule))
    return structural_copy(root, clone=True, kept=[*root.parameters(), *fits, *scripted])


def _round_only(store: Store, rounding: Collection[str] | None) -> None:
    if not store.is_converted:
        store.switches.hold(quantizing=rounding is None or bool(rounding), observing=False)
    for attribute, module in child_table(store).items():
        if isinstance(module, _ROUNDERS):
            module.is_rounding = rounding is None or attribute in rounding


def _has_never_run(converted: Parts) -> bool:
    """A config of weights alone can be converted without calibration or training."""
    state: Any = converted.recipe.get("state", {})
    return "usage.values" in state and not state["usage.values"].any()


def _unround_weights(store: Store, rounding: Collection[str]) -> None:
    for index, (attribute, layer) in enumerate(child_table(store).items()):
        if isinstance(layer, IntegerLayer) and attribute not in rounding:
            shifts = torch.rand(layer.codes.shape, generator=torch.Generator().manual_seed(index))
            layer.codes = layer.codes + (shifts - 0.5) * (2 if layer.format.bits == 1 else 1)


def _attach(store: Store, watch: Watch, hooks: contextlib.ExitStack) -> None:
    for attribute, module in child_table(store).items():
        if isinstance(module, Quantizer | FixedQuantizer | Layer | IntegerLayer):
            hook = functools.partial(watch, attribute)
            hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
