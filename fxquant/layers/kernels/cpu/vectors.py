"""Vectors of 16 floats, for Numba.

Its own vectorizer gives up on a loop that writes where it reads, on a minimum that must notice a
NaN, and on half precision. A comparison gives an integer with one bit for each lane.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from fxquant.layers.kernels.sizes import BFLOAT16, FLOAT16, FLOAT32, LANES

_I16, _I32, _I64 = map(ir.IntType, (16, 32, 64))
_FLAGS, _HALVES, _FLOATS, _SHORTS, _INTEGERS = (
    ir.VectorType(each, LANES)
    for each in (ir.IntType(1), ir.HalfType(), ir.FloatType(), _I16, _I32)
)
_STORED = {FLOAT32: (_FLOATS, "f32"), FLOAT16: (_SHORTS, "i16"), BFLOAT16: (_SHORTS, "i16")}
_NAN_AS_BFLOAT16 = 0x7FC0
_VECTORS_AHEAD = 64  # the processor's own prefetching stops at the end of each page


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Vector) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_VECTOR, _BITS, _INTEGER = Vector(), types.uint16, types.int64


def _instruction(result: Any, *parameters: Any) -> Callable[[Any], Any]:
    """Makes a function of ``emit(builder, *values)``. A parameter of None takes a constant."""

    def decorate(emit: Any) -> Any:
        def typer(context: Any, *arguments: Any) -> Any:
            pairs = list(zip(parameters, arguments, strict=True))

            def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
                values = cgutils.unpack_tuple(builder, packed[0], len(pairs))
                return emit(
                    builder,
                    *(
                        context.cast(builder, value, own, wanted) if wanted else own.literal_value
                        for value, (wanted, own) in zip(values, pairs, strict=True)
                    ),
                )

            return result(types.StarArgTuple.from_types(tuple(arguments))), generate

        return intrinsic(prefer_literal=True)(typer)

    return decorate


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    values = tuple(
        builder.bitcast(v, cgutils.voidptr_t) if isinstance(v.type, ir.PointerType) else v
        for v in values
    )
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _in_each_lane(builder: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, LANES)(ir.Undefined)
    first = builder.insert_element(empty, value, _I32(0))
    return builder.shuffle_vector(first, empty, _INTEGERS(None))


def _widened(builder: Any, stored: Any, dtype: int) -> Any:
    if dtype == FLOAT32:
        return stored
    if dtype == FLOAT16:
        return builder.fpext(builder.bitcast(stored, _HALVES), _FLOATS)
    return builder.bitcast(builder.shl(builder.zext(stored, _INTEGERS), _INTEGERS(16)), _FLOATS)


def _narrowed(builder: Any, x: Any, dtype: int) -> Any:
    if dtype == FLOAT32:
        return x
    if dtype == FLOAT16:
        return builder.bitcast(builder.fptrunc(x, _HALVES), _SHORTS)
    bits = builder.bitcast(x, _INTEGERS)
    is_odd = builder.and_(builder.lshr(bits, _INTEGERS(16)), _INTEGERS(1))
    bits = builder.lshr(builder.add(bits, builder.add(is_odd, _INTEGERS(0x7FFF))), _INTEGERS(16))
    is_nan = builder.fcmp_unordered("uno", x, x)
    return builder.select(is_nan, _SHORTS(_NAN_AS_BFLOAT16), builder.trunc(bits, _SHORTS))


def _place(builder: Any, address: Any, index: Any, kind: Any) -> Any:
    start = builder.inttoptr(address, kind.element.as_pointer())
    return builder.bitcast(builder.gep(start, [index]), kind.as_pointer())


def _lanes_below(builder: Any, count: Any) -> Any:
    counts = _in_each_lane(builder, builder.trunc(count, _I32))
    return builder.icmp_signed("<", _INTEGERS(list(range(LANES))), counts)


@_instruction(_VECTOR, _INTEGER, _INTEGER, _INTEGER, None)
def load(builder: Any, address: Any, index: Any, count: Any, dtype: int) -> Any:
    """The elements from ``index`` on. Lanes beyond ``count`` are not read, and hold zeros."""
    kind, suffix = _STORED[dtype]
    place, result = _place(builder, address, index, kind), cgutils.alloca_once(builder, kind)
    with builder.if_else(builder.icmp_signed(">=", count, _I64(LANES)), True) as (whole, part):
        with whole:
            ahead = builder.gep(place, [_I64(_VECTORS_AHEAD)])
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), ahead, _I32(0), _I32(2), _I32(1))
            builder.store(builder.load(place, align=1), result)
        with part:
            name, lanes = f"llvm.masked.load.v{LANES}{suffix}.p0", _lanes_below(builder, count)
            builder.store(_call(builder, name, kind, place, _I32(1), lanes, kind(None)), result)
    return _widened(builder, builder.load(result), dtype)


@_instruction(types.void, _INTEGER, _INTEGER, _INTEGER, None, _VECTOR)
def store(builder: Any, address: Any, index: Any, count: Any, dtype: int, x: Any) -> None:
    kind, suffix = _STORED[dtype]
    place, x = _place(builder, address, index, kind), _narrowed(builder, x, dtype)
    with builder.if_else(builder.icmp_signed(">=", count, _I64(LANES)), True) as (whole, part):
        with whole:
            builder.store(x, place, align=1)
        with part:
            name, lanes = f"llvm.masked.store.v{LANES}{suffix}.p0", _lanes_below(builder, count)
            _call(builder, name, ir.VoidType(), x, place, _I32(1), lanes)


@_instruction(types.float32, _INTEGER, _INTEGER)
def load_one(builder: Any, address: Any, index: Any) -> Any:
    start = builder.inttoptr(address, ir.FloatType().as_pointer())
    return builder.load(builder.gep(start, [index]))


@_instruction(_BITS, _INTEGER, _INTEGER)
def load_bits(builder: Any, address: Any, index: Any) -> Any:
    return builder.load(builder.gep(builder.inttoptr(address, _I16.as_pointer()), [index]))


@_instruction(types.void, _INTEGER, _INTEGER, _BITS)
def store_bits(builder: Any, address: Any, index: Any, bits: Any) -> None:
    builder.store(bits, builder.gep(builder.inttoptr(address, _I16.as_pointer()), [index]))


@_instruction(_INTEGER, types.voidptr)
def next_part(builder: Any, job: Any) -> Any:
    """Counts up the first field of a job, which all threads share."""
    return builder.atomic_rmw("add", builder.bitcast(job, _I64.as_pointer()), _I64(1), "monotonic")


@_instruction(_VECTOR, types.float32)
def full(builder: Any, value: Any) -> Any:
    return _in_each_lane(builder, value)


@_instruction(_VECTOR, _VECTOR, None)
def in_precision(builder: Any, x: Any, dtype: int) -> Any:
    return _widened(builder, _narrowed(builder, x, dtype), dtype)


@_instruction(_VECTOR, _VECTOR)
def rounded(builder: Any, x: Any) -> Any:
    """Half to even."""
    return _call(builder, f"llvm.rint.v{LANES}f32", _FLOATS, x)


@_instruction(_VECTOR, _VECTOR, _VECTOR, _VECTOR)
def multiply_add(builder: Any, x: Any, y: Any, z: Any) -> Any:
    return _fused(builder, x, y, z)


def _fused(builder: Any, x: Any, y: Any, z: Any) -> Any:
    return _call(builder, f"llvm.fma.v{LANES}f32", _FLOATS, x, y, z)


@_instruction(_VECTOR, _VECTOR, _VECTOR)
def quotient(builder: Any, x: Any, divisor: Any) -> Any:
    """A finite ``x`` over a divisor that a loop does not change, by Markstein's correction.

    It is as exact as a division, and several times as fast.
    """
    inverse = builder.fdiv(_FLOATS(1.0), divisor)
    estimate = builder.fmul(x, inverse)
    return _fused(builder, _fused(builder, builder.fneg(estimate), divisor, x), inverse, estimate)


@_instruction(_VECTOR, _VECTOR)
def power_of_two(builder: Any, exponent: Any) -> Any:
    biased = builder.add(builder.fptosi(exponent, _INTEGERS), _INTEGERS(127))
    return builder.bitcast(builder.shl(biased, _INTEGERS(23)), _FLOATS)


@_instruction(_VECTOR, _VECTOR)
def magnitude(builder: Any, x: Any) -> Any:
    return _call(builder, f"llvm.fabs.v{LANES}f32", _FLOATS, x)


@_instruction(_VECTOR, _VECTOR, _VECTOR)
def at_least(builder: Any, x: Any, limit: Any) -> Any:
    """A NaN stays one. As a limit, it stands for none."""
    return builder.select(builder.fcmp_ordered("<", x, limit), limit, x)


@_instruction(_VECTOR, _VECTOR, _VECTOR)
def at_most(builder: Any, x: Any, limit: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, limit), limit, x)


@_instruction(types.float32, _VECTOR)
def largest(builder: Any, x: Any) -> Any:
    return _call(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", ir.FloatType(), x)


@_instruction(_BITS, _VECTOR, _VECTOR)
def is_at_most(builder: Any, x: Any, y: Any) -> Any:
    """False for a NaN."""
    return builder.bitcast(builder.fcmp_ordered("<=", x, y), _I16)


@_instruction(_VECTOR, _BITS, _VECTOR)
def only(builder: Any, bits: Any, x: Any) -> Any:
    """Zeros in the other lanes."""
    return builder.select(builder.bitcast(bits, _FLAGS), x, _FLOATS(None))


def _define(symbol: Any, name: str) -> None:
    apply = _instruction(_VECTOR, _VECTOR, _VECTOR)(lambda b, x, y: getattr(b, name)(x, y))

    @overload(symbol, strict=False)
    def on_vectors(x: Any, y: Any) -> Any:
        return (lambda x, y: apply(x, y)) if x == _VECTOR == y else None


for _symbol, _name in (
    (operator.add, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
    (operator.truediv, "fdiv"),
):
    _define(_symbol, _name)
