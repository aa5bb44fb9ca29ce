"""Stands in for a module's forward, and picks the graph that is right for each call."""

import inspect
import operator
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, MappingProxyType
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fxquant.errors import FallbackWarning, ModelError
from fxquant.ir.guards import Guards, Question
from fxquant.ir.reads import has_global_hooks, has_hooks
from fxquant.ir.reasons import Break, Refusal, RefusalCode
from fxquant.ir.rows import Row
from fxquant.plan.records import Decisions, Operation
from fxquant.prepared.interception import Interception, run_unintercepted
from fxquant.prepared.program import Program
from fxquant.prepared.training_step import Keeper, TrainingStep
from fxquant.prepared.usage import Run
from fxquant.prepared.weights import Weight
from fxquant.stored import Stored
from fxquant.trace.primitives import CheckFailed
from fxquant.trace.signature import Signature
from fxquant.util import interrupts
from fxquant.util.copying import Attachment, structural_copy
from fxquant.util.exceptions import also_a
from fxquant.util.ownership import Owned
from fxquant.util.torch_private import buffer_table, child_table, constant_for_compiler

OWN_MODULE = "forward.module"  # FX has no path for a graph's module, but its region knows it
# Building numbers the ops and adds to the store, so threads take turns.
building = threading.RLock()


class _Thread(threading.local):
    is_in_python = False  # of a prepared model, which must not be planned again under its feet


_thread = _Thread()


def is_model_running() -> bool:
    return torch.compiler.is_compiling() or _thread.is_in_python


@dataclass(eq=False)
class Variant(Owned, Stored):
    """A graph, or the reason why there is none, for the calls that fit its guards."""

    guards: Guards
    program: Program | None = None
    refusal: Refusal | None = None
    rows: list[Row] = field(default_factory=list)
    quantizers: list[str] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)  # of its rows
    calls_python: bool = True
    breaks: tuple[Break, ...] = ()
    has_met_breaks: bool = False  # it has run, and has some


class Builder(Protocol):
    """What a prepared model asks of the compiler that made it."""

    def build_for_call(self, region: "Region", arguments: dict[str, Any]) -> Variant: ...
    def build_usual(self, region: "Region") -> None: ...
    def decisions(self) -> Decisions: ...
    def replan(self, decisions: Decisions) -> None: ...


class Region(Attachment, Stored):
    """Every module that holds weights has one, since Python code may call any of them."""

    __name__ = "forward"
    # By the mode, what the forward demands of a call if it rejects a plain one.
    demands: Mapping[bool, Mapping[Question, bool]] = MappingProxyType({})

    def __init__(
        self,
        module: nn.Module,
        path: str,
        index: int,
        interception: Interception,
        step: TrainingStep,
        builder: Builder | None,
    ) -> None:
        self.module, self.path, self.index = module, path, index
        self.interception, self.step, self.builder = interception, step, builder
        self.own_forward = vars(module).get("forward")  # if the user has patched the instance
        self.variants: list[Variant] = []
        self.refusal: Refusal | None = None  # why it is always Python
        self._signature: tuple[Any, Signature] | None = None  # with what it was read from
        self._weights: list[Weight] | None = None

    def _to_data(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _from_data(self, data: dict[str, Any]) -> None:
        vars(self).update(data, _signature=None, _weights=None)

    def restart(self, path: str, index: int) -> None:
        self.path, self.index = path, index
        self.variants, self.refusal, self._weights = [], None, None

    def detached(self) -> Callable[..., Any]:
        return self.own_forward or type(self.module).forward.__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.detached())

    @property
    def __code__(self) -> CodeType:
        """Torch's compiler and exporter take a forward for a function."""
        return self.detached().__code__

    @property
    def signature(self) -> Signature:
        if torch.compiler.is_dynamo_compiling():
            self._read_signature_untraced()
        return self._current_signature()

    @constant_for_compiler
    def _read_signature_untraced(self) -> None:
        """The compiler of torch 2.9 cannot follow that, and a copy has none yet."""
        self._current_signature()

    def _current_signature(self) -> Signature:
        forward = self.own_forward or type(self.module).forward
        source = forward, getattr(forward, "__defaults__", 0), getattr(forward, "__kwdefaults__", 0)
        if self._signature is None or not all(map(operator.is_, self._signature[0], source)):
            self._signature = source, Signature(self.detached())
        return self._signature[1]

    @property
    def weights(self) -> list[Weight]:
        if self._weights is None:
            self._weights = self.interception.weights.under(self.path)
        return self._weights

    def usual_answer(self, question: Question, is_training: bool | None = None) -> bool:
        demanded = self.demands.get(
            self.module.training if is_training is None else is_training, {}
        )
        return demanded.get(question, self.signature.usual_answer(question))

    def met_breaks(self) -> Iterator[Break]:
        return (each for v in self.variants if v.has_met_breaks for each in v.breaks)

    def usual_variant(self) -> Variant | None:
        """The one for the module's present state and a plain call. It is built if need be."""

        def is_usual(variant: Variant) -> bool:
            answers = variant.guards.answers.items()
            fits_call = all(self.usual_answer(q) == answer for q, answer in answers)
            return fits_call and variant.guards.fit_model()

        with building:
            if self.builder is not None and not (self.refusal or any(map(is_usual, self.variants))):
                self.builder.build_usual(self)
        return next(filter(is_usual, self.variants), None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with interrupts.restoring():
            if (keeper := self.step.keeper) is None or is_model_running():
                return self._enter(args, kwargs)
            keeper.follow_move()
            self.step.follow_facade()
            arguments = None if self.refusal else self.signature.bind(args, kwargs)
            variant = None if arguments is None else self._fitting(arguments)
            if variant is not None and variant.guards.has_news:
                keeper.follow_changes()
                variant.guards.has_news = False
                variant = variant if variant in self.variants and self.builder else None
            if variant is not None and not variant.calls_python:  # its guards have seen all
                return self._enter(args, kwargs, variant)
            return self._enter_python(keeper, args, kwargs)

    def _enter_python(self, keeper: Keeper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        keeper.follow_changes()
        if self.builder is None:  # its module has left the model, or has a new region
            return self.detached()(*args, **kwargs)
        with interrupts.undone_by(lambda: setattr(_thread, "is_in_python", False)):
            _thread.is_in_python = True
            output = self._enter(args, kwargs)
        keeper.accept_changes()
        return output

    def _enter(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], variant: Variant | None = None
    ) -> Any:
        # A training framework may go past the root, straight to its children.
        if "." in self.path or not self.interception.store.training:
            return self._run(args, kwargs, variant)
        return self.step.run(self._run, args, kwargs, variant)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], variant: Variant | None) -> Any:
        arguments = None if self.refusal else self.signature.bind(args, kwargs)
        # The step may have changed the BatchNorms' modes.
        if arguments is not None and (variant is None or self.interception.store.training):
            variant = self._variant_for(arguments)
        store = self.interception.store
        is_active = store.is_active
        if not is_active and has_global_hooks():  # they would see our modules too
            return self.detached()(*args, **kwargs)
        is_noted = is_active and not (store.is_converted or self._is_being_profiled())
        if variant is not None and variant.program is not None and arguments is not None:
            values = [arguments[name] for name in self.signature.placeholders]
            # An empty batch, such as a detector's when it finds nothing, shows a quantizer nothing.
            if is_noted and not any(isinstance(v, Tensor) and not v.numel() for v in values[:1]):
                store.usage.note_run(self.index, Run.AS_GRAPH)
            if variant.breaks and not torch.compiler.is_compiling():
                variant.has_met_breaks = True
            try:
                output = run_unintercepted(variant.program.run, self.module, *values)
            except CheckFailed as failure:
                raise self._models_own(failure, args, kwargs) from None
            if (name := variant.guards.changed_during_call()) is not None:
                self._give_up(name)
            return output
        output = self._run_python(args, kwargs)
        if is_noted:  # a call that the forward rejects does not count
            store.usage.note_run(self.index, Run.AS_PYTHON)
        return output

    def _is_being_profiled(self) -> bool:
        """A hook makes a layer run by itself. That does not show that inference will."""
        store = self.interception.store
        is_idle = not store.training and store.switches.on_tensor is None and self.path
        return bool(is_idle) and not torch.compiler.is_compiling() and has_hooks(self.module)

    def _run_python(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.interception.store.is_active:
            return self.detached()(*args, **kwargs)
        with self.interception.active(self.weights):
            return self.detached()(*args, **kwargs)

    def _models_own(
        self, failure: CheckFailed, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Exception:
        """What the forward itself raises. It runs on a copy, so no buffer is updated twice."""
        twin = structural_copy(self)
        for module in (*twin.module.modules(), *twin.interception.store.modules()):
            buffers = buffer_table(module)
            buffers.update({name: b.clone() for name, b in buffers.items() if b is not None})
        try:
            twin._run_python(args, kwargs)
        except Exception as error:  # noqa: BLE001 - the caller raises it
            return also_a(error, ModelError)
        return ModelError(*failure.args)

    def _give_up(self, name: str) -> None:
        """No reading of the Python code foresaw this write, so the graph used an older value."""
        self.refusal = Refusal.of(RefusalCode.CHANGED_DURING_CALL, name=name)
        warnings.warn(
            f"The forward of {self.path or 'the model'} {self.refusal.reason}. This call used the "
            "earlier value, so repeat it. From now on the forward stays Python.",
            FallbackWarning,
            stacklevel=2,
        )

    def _fitting(self, arguments: dict[str, Any]) -> Variant | None:
        for variant in self.variants:
            if variant.guards.fit_model() and variant.guards.fit_arguments(arguments):
                return variant
        return None

    def _variant_for(self, arguments: dict[str, Any]) -> Variant | None:
        if (variant := self._fitting(arguments)) is not None:
            return variant
        if self.builder is not None:
            with building:
                return self._fitting(arguments) or self.builder.build_for_call(self, arguments)
        fitting = (v for v in self.variants if v.program and v.guards.fit_arguments(arguments))
        if (outdated := next(fitting, None)) is not None:
            warnings.warn(
                f"The forward of {self.path or 'the model'} runs as Python, with float "
                f"activations: {outdated.guards.first_change()} has changed since conversion. "
                "Change it back, or convert again.",
                FallbackWarning,
                stacklevel=2,
            )
        elif not child_table(self.module):
            warnings.warn(
                f"{self.path or 'The model'} runs with float activations: it was not calibrated "
                "for this kind of call. Include such calls in calibration, and convert again.",
                FallbackWarning,
                stacklevel=2,
            )
        return None
