"""Writes a graph of common float32 ops at fixed sizes straight from one call of the model.

Torch's exporters take several seconds even for a small network, most of it in tracing twice. They
remain for all else: on anything that this file does not know, it gives up.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import onnx_ir as ir
import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fxquant.backends.onnx import common_ops
from fxquant.backends.onnx.common_ops import Builder, UnknownForm
from fxquant.util.interrupts import undone_by
from fxquant.util.torch_private import DispatchMode, below_autograd, schema_of
from fxquant.util.values import tensors_in

_LARGEST_FOLDED = 2**18  # values of a constant that the forward builds from less
# These read a tensor's memory without an op.
_UNSEEN_READS = {"numpy", "tolist", "data_ptr", "untyped_storage", "__array__", "__dlpack__"}


class _GaveUp(BaseException):
    """No ``except Exception`` of the model's stops it."""


class _Computed(NamedTuple):
    value: ir.Value
    writes: int  # to its memory, when it had this value


def recorded(call: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> ir.Model | None:
    """None if ``call`` does anything that is not known here."""
    recorder = _Recorder()
    # A model that raises is left to the exporter too, whose refusal explains it.
    with contextlib.suppress(_GaveUp, Exception):
        for tensor in inputs:
            recorder.note(tensor, recorder.builder.input())
        with torch.no_grad(), below_autograd(), _NoUnseenReads(recorder), undone_by(recorder.stop):
            recorder.start()
            results = call(*inputs)
        return recorder.finished(results)
    return None


class _Recorder(DispatchMode):
    """A tensor is *computed* if it depends on an input or an integer weight. Others are folded."""

    def __init__(self) -> None:
        super().__init__()
        self.builder, self.has_given_up = Builder(), False
        self.computed = WeakIdKeyDictionary()  # by tensor
        self.writes = WeakIdKeyDictionary()  # by the storage of computed tensors
        self.held = WeakIdKeyDictionary()  # the storages of the constants in the graph

    def give_up(self) -> NoReturn:
        self.has_given_up = True  # in case the model catches everything
        raise _GaveUp

    def is_computed(self, tensor: Tensor) -> bool:
        if tensor.layout is not torch.strided or not tensor.is_cpu:
            self.give_up()
        return tensor.untyped_storage() in self.writes

    def note(self, tensor: Tensor, value: ir.Value) -> None:
        if tensor.dtype is not torch.float32 or not tensor.numel():
            self.give_up()
        value.shape, value.dtype = ir.Shape(tensor.shape), ir.DataType.FLOAT
        self.computed[tensor] = _Computed(
            value, self.writes.setdefault(tensor.untyped_storage(), 0)
        )

    def operand(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        if not self.is_computed(item):
            self.held[item.untyped_storage()] = None
            return item
        known = self.computed.get(item)
        if known is None or known.writes != self.writes[item.untyped_storage()]:
            self.give_up()  # it has been written to through another view
        return known.value

    def finished(self, results: Sequence[Tensor]) -> ir.Model:
        values = list(map(self.operand, results))
        are_new = all(isinstance(each, ir.Value) and each.producer() for each in values)
        if self.has_given_up or not are_new or len(set(values)) < len(values):
            self.give_up()
        return self.builder.model(values)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (schema := schema_of(func)) is None:
            self.give_up()
        form = common_ops.form_of(func)
        if form is None and func.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
            with undone_by(self.stop):
                self.start()
                return func.decompose(*args, **kwargs)
        operands, name = tensors_in((args, kwargs)), func.overloadpacket.__name__
        if name.startswith("new_") or name.endswith("_like"):
            operands = operands[1:]  # of the first, it takes only the shape
        if func is not common_ops.DEQUANTIZE and not any(map(self.is_computed, operands)):
            return self._folded(func, args, kwargs, operands)
        if form is None or (schema.is_mutable and not self.is_computed(args[0])):
            self.give_up()
        values, options = fx.node.map_aggregate((args, kwargs), self.operand)
        result = func(*args, **kwargs)
        try:
            outputs = form(self.builder, result, *values, **options)
        except UnknownForm:
            self.give_up()
        if schema.is_mutable:
            self.writes[args[0].untyped_storage()] += 1
        for pair in zip(
            tensors_in(result), outputs if type(outputs) is list else [outputs], strict=True
        ):
            self.note(*pair)
        return result

    def _folded(self, func: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        is_held = any(each.untyped_storage() in self.held for each in operands)
        is_mutable = getattr(schema_of(func), "is_mutable", True)
        if torch.Tag.nondeterministic_seeded in func.tags or (is_mutable and is_held):
            self.give_up()
        result = func(*args, **kwargs)
        most = max([_LARGEST_FOLDED, *(each.nbytes // 4 for each in operands)])
        if any(each.nbytes // 4 > most for each in tensors_in(result)):
            self.give_up()
        return result


class _NoUnseenReads(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _UNSEEN_READS and self.recorder.is_computed(args[0]):
            self.recorder.give_up()
        return func(*args, **(kwargs or {}))
