"""Stands in for a module's forward, and picks the graph that is right for each call."""

import inspect
import warnings
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Protocol

from torch import Tensor, nn

from fxquant.errors import FallbackWarning
from fxquant.ir.guards import Guards
from fxquant.plan.data import Row
from fxquant.prepared import training_step
from fxquant.prepared.interception import intercepting, run_unintercepted
from fxquant.prepared.program import Program
from fxquant.prepared.store import Store
from fxquant.prepared.weights import Weight
from fxquant.trace.recorder import Refusal
from fxquant.trace.signature import Signature
from fxquant.util.copying import Attachment, Owned

EXTRA_ARGUMENTS = Refusal("takes its arguments through *args or **kwargs")


@dataclass(eq=False)
class Variant(Owned):
    """A graph, or the reason why there is none, for the calls that fit its guards."""

    guards: Guards
    program: Program | None = None
    refusal: Refusal | None = None
    rows: list[Row] = field(default_factory=list)
    quantizers: list[str] = field(default_factory=list)


class Builder(Protocol):
    def build_for_call(self, region: "Region", arguments: dict[str, Any]) -> Variant: ...
    def build_usual(self, region: "Region") -> None: ...


class Region(Attachment):
    """Every module that holds weights has one, since Python code may call any of them."""

    __name__ = "forward"

    def __init__(self, module: nn.Module, path: str, store: Store, builder: Builder | None) -> None:
        self.module, self.path, self.store, self.builder = module, path, store, builder
        self.own_forward = vars(module).get("forward")  # if the user has patched the instance
        self.variants: list[Variant] = []
        self.refusal: Refusal | None = None  # why it is always Python
        self.ran_graph = self.ran_python = False  # while quantization was on
        self.was_built = False  # it had graphs, which conversion has dropped
        self._signature: Signature | None = None
        self._weights: list[Weight] | None = None

    @property
    def has_run(self) -> bool:
        return self.ran_graph or self.ran_python

    def detached(self) -> Any:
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
        self._signature = self._signature or Signature(self.detached())
        return self._signature

    @property
    def weights(self) -> list[Weight]:
        if self._weights is None:
            prefix = f"{self.path}." if self.path else ""
            self._weights = [w for path, w in self.store.weights.items() if path.startswith(prefix)]
        return self._weights

    def usual_variant(self) -> Variant | None:
        """The one for the module's present state and a plain call. It is built if need be."""

        def is_usual(variant: Variant) -> bool:
            answers = variant.guards.answers.items()
            fits_call = all(self.signature.usual_answer(q) == answer for q, answer in answers)
            return fits_call and variant.guards.fit_model()

        if self.builder is not None and not (self.refusal or any(map(is_usual, self.variants))):
            self.builder.build_usual(self)
        return next(filter(is_usual, self.variants), None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A training framework may go past the root, straight to its children.
        if "." in self.path or not (self.store.training and self.store.switches.is_active):
            return self._run(args, kwargs)
        return training_step.run(self.store, self._run, args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = None if self.refusal else self.signature.bind(args, kwargs)
        variant = None if arguments is None else self._variant_for(arguments)
        is_active = self.store.switches.is_active
        if variant is not None and variant.program is not None and arguments is not None:
            values = [arguments[name] for name in self.signature.names]
            # An empty batch, such as a detector's when it finds nothing, shows a quantizer nothing.
            if is_active and not any(isinstance(v, Tensor) and not v.numel() for v in values[:1]):
                self.ran_graph = True
            return run_unintercepted(variant.program.run, self.module, *values)
        if not is_active:
            return self.detached()(*args, **kwargs)
        self.ran_python = True
        with intercepting(self.store, self.weights):
            return self.detached()(*args, **kwargs)

    def _variant_for(self, arguments: dict[str, Any]) -> Variant | None:
        for variant in self.variants:
            if variant.guards.fit_model() and variant.guards.fit_arguments(arguments):
                return variant
        if self.builder is not None:
            return self.builder.build_for_call(self, arguments)
        if not self.module._modules:
            warnings.warn(
                f"{self.path or 'The model'} runs with float activations: it was not calibrated "
                "for this kind of call. Include such calls in calibration, and convert again.",
                FallbackWarning,
                stacklevel=2,
            )
        return None
