"""Quantizes the weights that a Python forward uses directly, as it uses them."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.ir.value_type import ValueType
from fxquant.normalize.calls import WeightedCall, weighted_call
from fxquant.prepared import attention, recomputation
from fxquant.prepared.store import Store
from fxquant.prepared.weights import Weight
from fxquant.spec.formats import Layout
from fxquant.trace.type_inference import result_type

WEIGHT_TAG = "_fxquant_weight"  # on a dequantized weight: the parameter's path
_NOT_A_USE = ("new_", "_cudnn_rnn_flatten_weight", "_use_cudnn_rnn", "detach", "requires_grad")


class _Thread(threading.local):
    mode: "_Interceptor | None" = None


_thread = _Thread()


@contextlib.contextmanager
def intercepting(store: Store, weights: list[Weight]) -> Iterator[None]:
    """``weights`` are those inside the module whose forward is about to run."""
    if not store.is_converted and not all(_known(store, w.tensor()) for w in weights):
        store.weights_by_id = {id(w.tensor()): w for w in reversed(store.weights.values())}
    outer = _thread.mode
    if outer is not None and outer.store is store:
        with outer.switched(True):
            yield
        return
    _thread.mode = _Interceptor(store)
    try:
        with _thread.mode, recomputation.wrapped(intercepting(store, weights)):
            yield
    finally:
        _thread.mode = outer


def _known(store: Store, value: Any) -> Weight | None:
    """Copying or sharding a model replaces its parameters, and an id may be used again."""
    weight = store.weights_by_id.get(id(value))
    return weight if weight is not None and weight.tensor() is value else None


def run_unintercepted(function: Callable[..., Any], *args: Any) -> Any:
    """A graph quantizes its own weights."""
    mode = _thread.mode
    if mode is None:
        return function(*args)
    with mode.switched(False):
        return function(*args)


class PythonCall(nn.Module):
    """Calls a function that a graph keeps whole."""

    function: Callable[..., Any]

    def __init__(self, store: Store, function: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(store=store, function=function)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        store: Store = vars(self)["store"]
        if not store.switches.is_active:
            return self.function(*args, **kwargs)
        with intercepting(store, list(store.weights.values())):
            return self.function(*args, **kwargs)


class _Interceptor(TorchFunctionMode):
    def __init__(self, store: Store) -> None:
        super().__init__()
        self.store, self.is_on = store, True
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

    def _find(self, value: Any) -> Weight | None:
        if self.store.is_converted:
            return self.store.weights.get(getattr(value, WEIGHT_TAG, ""))
        return _known(self.store, value)

    def _reads_weight(self, values: Any) -> bool:
        return any(
            self._reads_weight(value)
            if type(value) is list
            else id(value) in self.store.weights_by_id
            for value in values
        )

    def _substituted(self, value: Any) -> Any:
        """A declared weight as the converted model will have it."""
        if type(value) in (list, tuple):
            return type(value)(map(self._substituted, value))
        weight = self._find(value)
        if weight is None or self.store.is_converted or not weight.is_declared:
            return value
        weight.is_read = True
        layer = self._layer(weight, weight.layout or weight.default_layout())
        return layer.fake_weight(value) if self.store.switches.quantizing else value

    def _layer(self, weight: Weight, layout: Layout) -> Any:
        store = self.store
        if store.is_converted:
            return store.find("direct", weight.name)
        quantizer = store.provide_weight_quantizer(
            weight.name, weight.format, weight.shape, layout.groups
        )
        attribute = store.provide_layer(layout, quantizer)
        return store._modules[attribute]

    def _project(
        self, x: Tensor, weight: Tensor, bias: Any, part: int = 0, outputs: Any = None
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
        if not store.is_converted:
            weight.layout, weight.is_read = weight.layout or layout, True
        layer = self._layer(weight, layout)
        if layer is None or weight.layout != layout:
            return None
        runs_in_integers = layout.kind in store.integer_kinds
        before = (
            store.find("quantize", f"{weight.name}.input{part or ''}") if runs_in_integers else None
        )
        x = call.input if before is None else before(call.input)
        if store.is_converted:
            y = layer(x, call.bias, before, outputs, **call.options)
        else:
            y = layer(x, tensor, call.bias, grid=before, outputs=outputs, **call.options)
        if before is None or store.integer_kinds[layout.kind]:
            return y
        after = store.find("quantize", f"{weight.name}.output")
        return y if after is None else after(y, escapes=True)


def _is_use(func: Any, name: str, args: tuple[Any, ...]) -> bool:
    """Whether a function computes with its arguments' values, as opposed to asking or writing."""
    if name.startswith(_NOT_A_USE) or name.endswith("_like") or name in ("data", "grad"):
        return False
    if name.startswith("__"):
        return name.strip("_").removeprefix("r") in ("getitem", "matmul", "pow", "sub", "div")
    is_write = name.endswith("_") and isinstance(args[0], torch.Tensor)
    return not is_write and result_type(func, args) in (ValueType.TENSOR, ValueType.TENSORS)
