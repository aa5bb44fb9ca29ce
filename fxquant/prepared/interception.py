"""Quantizes the weights that a Python forward uses directly, as it uses them."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.errors import FallbackWarning
from fxquant.ir.op import WEIGHTED
from fxquant.ir.value_type import ValueType
from fxquant.layers.integer import IntegerLayer
from fxquant.layers.weighted import Layer
from fxquant.normalize.calls import WeightedCall, weighted_call
from fxquant.prepared import attention, recomputation
from fxquant.prepared.store import Store
from fxquant.prepared.weights import Weight, WeightIndex
from fxquant.spec.layout import Layout
from fxquant.spec.targets import Target
from fxquant.stored import Stored
from fxquant.trace.type_inference import result_type
from fxquant.util.ownership import Owned
from fxquant.util.torch_private import (
    RNN_HOUSEKEEPING,
    child_table,
)

WEIGHT_TAG = "_fxquant_weight"  # on a dequantized weight: the parameter's path
_NOT_A_USE = ("new_", *RNN_HOUSEKEEPING, "detach", "requires_grad")


class _Thread(threading.local):
    mode: "_Interceptor | None" = None


_thread = _Thread()


class Interception(Owned, Stored):
    """What it takes to quantize one model's weights while its Python code runs."""

    def __init__(self, store: Store, weights: WeightIndex, target: Target) -> None:
        self.store, self.weights = store, weights
        supports = {kind: target.support(kind, {}) for kind in sorted(WEIGHTED - {"embedding"})}
        # The weighted ops that run in integers, and whether each may give a float result.
        self.integer_kinds = {
            kind: each.float_output for kind, each in supports.items() if each.support == "integer"
        }

    @contextlib.contextmanager
    def active(self, inside: list[Weight]) -> Iterator[None]:
        """``inside`` are the weights of the module whose forward is about to run."""
        if not self.store.is_converted:
            self.weights.refresh(inside)
        outer = _thread.mode
        if outer is not None and outer.store is self.store:
            with outer.switched(True):
                yield
            return
        _thread.mode = _Interceptor(self)
        try:
            with _thread.mode, recomputation.wrapped(self.active(inside)):
                yield
        finally:
            _thread.mode = outer


def run_unintercepted(function: Callable[..., Any], *args: Any) -> Any:
    """A graph quantizes its own weights."""
    mode = _thread.mode
    if mode is None:
        return function(*args)
    with mode.switched(False):
        return function(*args)


class PythonCall(Stored, nn.Module):
    """Calls a function that a graph keeps whole."""

    def __init__(self, interception: Interception, function: Callable[..., Any]) -> None:
        super().__init__()
        self.interception, self.function = interception, function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.interception.store.is_active:
            return self.function(*args, **kwargs)
        with self.interception.active(self.interception.weights.all()):
            return self.function(*args, **kwargs)


class _Interceptor(TorchFunctionMode):
    def __init__(self, interception: Interception) -> None:
        super().__init__()
        self.store, self.weights = interception.store, interception.weights
        self.integer_kinds, self.is_on = interception.integer_kinds, True
        self.transposes: dict[int, tuple[Tensor, Tensor]] = {}  # by id: (view, weight)

    @contextlib.contextmanager
    def switched(self, is_on: bool) -> Iterator[None]:
        before, self.is_on = self.is_on, is_on
        try:
            yield
        finally:
            self.is_on = before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_on:
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            return attention.multi_head_attention(self._project, *args, **kwargs)
        if (call := weighted_call(func, args, kwargs)) and (y := self._weighted(call)) is not None:
            return y
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        if name in ("t", "T", "mT", "transpose") and self._find(args[0]) and args[0].dim() == 2:
            view = func(self._substituted(args[0]), *args[1:], **kwargs)
            self.transposes[id(view)] = view, args[0]
            return view
        if not self.store.is_converted and self._reads_weight(args) and _is_use(func, name, args):
            args = self._substituted(args)
        return func(*args, **kwargs)

    def _find(self, value: object) -> Weight | None:
        if self.store.is_converted:
            return self.weights.by_path.get(getattr(value, WEIGHT_TAG, ""))
        return self.weights.find(value)

    def _reads_weight(self, values: Iterable[object]) -> bool:
        return any(
            self._reads_weight(value) if type(value) is list else id(value) in self.weights.by_id
            for value in values
        )

    def _substituted(self, value: Any) -> Any:
        """A declared weight as the converted model will have it."""
        if type(value) in (list, tuple):
            return type(value)(map(self._substituted, value))
        weight = self._find(value)
        if weight is None or self.store.is_converted or not weight.is_declared:
            return value
        usage = self.store.usage
        usage.note_read(weight.index)
        layout = usage.layout(weight.index) or weight.default_layout()
        return self._layer(weight, layout).fake_weight(value)

    def _layer(self, weight: Weight, layout: Layout) -> Layer:
        quantizer = self.store.provide_weight_quantizer(
            weight.name, weight.format, weight.shape, layout.groups
        )
        attribute = self.store.provide_layer(layout, quantizer)
        return child_table(self.store)[attribute]

    def _project(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        part: int = 0,
        outputs: slice | None = None,
    ) -> Tensor:
        y = self._weighted(WeightedCall("linear", x, weight, bias), part, outputs)
        if y is None and outputs is not None:
            weight, bias = weight[outputs], None if bias is None else bias[outputs]
        return F.linear(x, weight, bias) if y is None else y

    def _weighted(
        self, call: WeightedCall, part: int = 0, outputs: slice | None = None
    ) -> Tensor | None:
        """The quantized result, or None if the call is not on a weight in its known layout."""
        tensor, transposed = call.weight, call.transposed
        if call.kind == "linear" and id(tensor) in self.transposes:
            tensor, transposed = self.transposes[id(tensor)][1], not transposed
        weight = self._find(tensor)
        if weight is None or (call.kind == "linear" and tensor.dim() != 2):
            return None
        layout, store = Layout(call.kind, call.groups, transposed), self.store
        layer: Layer | IntegerLayer | None = None
        if store.is_converted:
            layer = store.direct_layer(weight.name)
        elif store.usage.note_layout(weight.index, layout) == layout:
            layer = self._layer(weight, layout)
        is_integer = layout.kind in self.integer_kinds
        before = store.quantizer(f"{weight.name}.input{part or ''}") if is_integer else None
        if layer is None and before is not None and store.is_converted:
            warnings.warn(
                f"{weight.name} runs with float activations: it was not calibrated for this kind "
                "of call. Include such calls in calibration, and convert again.",
                FallbackWarning,
                stacklevel=2,
            )
        if layer is None or layer.layout != layout:
            return None
        x = call.input if before is None else before(call.input)
        operands = (x, call.bias) if store.is_converted else (x, tensor, call.bias)
        y = layer(*operands, input_quantizer=before, outputs=outputs, **call.options)
        if before is None or self.integer_kinds[layout.kind]:
            return y
        after = store.quantizer(f"{weight.name}.output")
        return y if after is None else after(y, escapes=True)


def _is_use(func: object, name: str, args: tuple[object, ...]) -> bool:
    """Whether a function computes with its arguments' values, as opposed to asking or writing."""
    if name.startswith(_NOT_A_USE) or name.endswith("_like") or name in ("data", "grad"):
        return False
    if name.startswith("__"):
        return name.strip("_").removeprefix("r") in ("getitem", "matmul", "pow", "sub", "div")
    is_write = name.endswith("_") and isinstance(args[0], torch.Tensor)
    return not is_write and result_type(func, args) in (ValueType.TENSOR, ValueType.TENSORS)
