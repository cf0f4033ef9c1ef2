"""SIMD vectors for Numba, whose compiler does not find them reliably in loops over 16-bit values.

A `Vector` is `LANES` fp32 values, int32 values or flags. It takes the usual operators, with another
vector or with a number. `load` and `store` move one between registers and a tensor's memory.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_jitable,
    register_model,
    type_callable,
)

_, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()  # What Numba compiles for.
LANES = 32 if "+avx512f" in _FEATURES else 16  # Two registers, whose instructions then overlap.
LOG2_E = 1 / math.log(2)

# A kernel's annotations say how each tensor reaches it. All but the first can be indexed.
Floats: TypeAlias = Any  # An address and its number in `DTYPES`, so one build serves every dtype.
Float32s: TypeAlias = Any
Int32s: TypeAlias = Any
Int64s: TypeAlias = Any
Bools: TypeAlias = Any
Vector: TypeAlias = Any
DTYPES = {torch.bfloat16: 1, torch.float32: 2, torch.float16: 3}  # 0 stands for None.

jit = register_jitable(error_model="numpy", no_cfunc_wrapper=True)
inline = register_jitable(error_model="numpy", no_cfunc_wrapper=True, forceinline=True)

_FLOAT, _INT, _SHORT = ir.FloatType(), ir.IntType(32), ir.IntType(16)
_FLOATS, _INTS, _SHORTS, _HALVES = (
    ir.VectorType(each, LANES) for each in (_FLOAT, _INT, _SHORT, ir.HalfType())
)
_LANE_NUMBERS = _INTS([_INT(n) for n in range(LANES)])
_SUFFIXES = {_FLOAT: "f32", _INT: "i32", _SHORT: "i16"}


class _VectorType(types.Type):
    def __init__(self, element: Any, in_llvm: Any) -> None:
        self.element, self.in_llvm = element, in_llvm
        super().__init__(f"vector of {element}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, kind.in_llvm)


_floats, _ints = _VectorType(types.float32, _FLOATS), _VectorType(types.int32, _INTS)
_flags = _VectorType(types.boolean, ir.VectorType(ir.IntType(1), LANES))


def _broadcast(builder: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, value, _INT(0)), empty, _INTS(None))


def _as_vector(context: Any, builder: Any, value: Any, given: Any, wanted: _VectorType) -> Any:
    if given == wanted:
        return value
    return _broadcast(builder, context.cast(builder, value, given, wanted.element))


def _call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, arguments, **options)


def _define_operator(symbols: list[Any], on_floats: Any, on_ints: Any, result: Any = None) -> None:
    def typer(a: Any, b: Any) -> Any:
        vectors = [each for each in (a, b) if isinstance(each, _VectorType)]
        return (result or vectors[0]) if vectors else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = next(each for each in signature.args if isinstance(each, _VectorType))
        pairs = zip(values, signature.args, strict=True)
        a, b = (_as_vector(context, builder, value, given, kind) for value, given in pairs)
        return (on_floats if kind == _floats else on_ints)(builder, a, b)

    for symbol in symbols:
        type_callable(symbol)(lambda _: typer)
        lower_builtin(symbol, _VectorType, types.Any)(lower)
        lower_builtin(symbol, types.Number, _VectorType)(lower)


def _compare(method: Any, how: str) -> Callable[..., Any]:
    return lambda builder, a, b: method(builder, how, a, b)


_Builder = ir.IRBuilder
_FUSED = {"flags": ("contract",)}  # A product and a sum may become one instruction.
_define_operator([operator.add, operator.iadd], partial(_Builder.fadd, **_FUSED), _Builder.add)
_define_operator([operator.sub, operator.isub], partial(_Builder.fsub, **_FUSED), _Builder.sub)
_define_operator([operator.mul, operator.imul], partial(_Builder.fmul, **_FUSED), _Builder.mul)
_define_operator([operator.truediv], _Builder.fdiv, None)
_define_operator([operator.and_], None, _Builder.and_)
_define_operator([operator.or_], None, _Builder.or_)
_define_operator([operator.lshift], None, _Builder.shl)
_define_operator([operator.rshift], None, _Builder.lshr)  # Zeros come in.
for _symbol, _how in ((operator.lt, "<"), (operator.ge, ">=")):
    _define_operator(
        [_symbol],
        _compare(_Builder.fcmp_ordered, _how),
        _compare(_Builder.icmp_signed, _how),
        _flags,
    )


@intrinsic
def full(_: Any, value: Any) -> Any:
    """An fp32 vector with `value` in every lane."""
    return _floats(value), lambda c, b, s, given: _as_vector(c, b, given[0], s.args[0], _floats)


@intrinsic
def lane_numbers(_: Any) -> Any:
    return _ints(), lambda *_: _LANE_NUMBERS


@intrinsic
def where(_: Any, flags: Any, a: Any, b: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values[1:], signature.args[1:], strict=True)
        return builder.select(
            values[0], *(_as_vector(context, builder, *p, _floats) for p in pairs)
        )

    return _floats(flags, a, b), lower


def _llvm_function(name: str, result: Any, *first: Any, **options: Any) -> Any:
    """LLVM's function of one fp32 vector."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind = context.get_value_type(result)
        return _call(builder, f"llvm.{name}.v{LANES}f32", kind, *first, *values, **options)

    return intrinsic(lambda _, x: (result(x), lower))


absolute, sqrt = _llvm_function("fabs", _floats), _llvm_function("sqrt", _floats)
sum_lanes = _llvm_function("vector.reduce.fadd", types.float32, _FLOAT(0), fastmath=("reassoc",))
max_lanes = _llvm_function("vector.reduce.fmax", types.float32, fastmath=("nnan",))


@intrinsic
def reinterpret(_: Any, x: Any) -> Any:
    """The same bits, as integers if they were floats and as floats if they were integers."""
    other = _ints if x == _floats else _floats
    return other(x), lambda _c, builder, _s, given: builder.bitcast(given[0], other.in_llvm)


@inline
def maximum(best: Vector, x: Vector) -> Vector:
    """A NaN in `x` is passed over."""
    return where(best < x, x, best)


_TAYLOR = tuple(math.log(2) ** n / math.factorial(n) for n in range(6, -1, -1))
_ROUNDER = 1.5 * 2**23  # Adding this leaves a number's nearest integer in the low bits of the sum.


@inline
def exp2(x: Vector) -> Vector:
    """`2**x` for `x` below 128, to fp32's precision. It is 0 below -100, to avoid slow subnormals."""
    shifted = x + _ROUNDER
    fraction, series = x - (shifted - _ROUNDER), full(_TAYLOR[0])
    for coefficient in _TAYLOR[1:]:
        series = series * fraction + coefficient
    return where(x < -100, 0, series * reinterpret((reinterpret(shifted) + 127) << 23))


def _from_bf16(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(bits, _INTS), _INTS(_INT(16))), _FLOATS)


class _Bfloat(ir.Type):
    """LLVM has this type, but llvmlite has no class for it."""

    def _to_string(self) -> str:
        return "bfloat"


def _to_bf16(builder: Any, x: Any) -> Any:
    """Rounds to the nearest, and a tie to the even one."""
    if "+avx512bf16" in _FEATURES:
        return builder.bitcast(builder.fptrunc(x, ir.VectorType(_Bfloat(), LANES)), _SHORTS)
    bits, sixteen = builder.bitcast(x, _INTS), _INTS(_INT(16))
    odd = builder.and_(builder.lshr(bits, sixteen), _INTS(_INT(1)))
    rounded = builder.add(builder.add(bits, _INTS(_INT(0x7FFF))), odd)
    rounded = builder.select(builder.fcmp_unordered("uno", x, x), _INTS(_INT(-1)), rounded)
    return builder.trunc(builder.lshr(rounded, sixteen), _SHORTS)


# For each dtype's number: what memory holds, the way from that to fp32, and the way back.
_FORMATS: dict[int, tuple[Any, Callable[..., Any], Callable[..., Any]]] = {
    DTYPES[torch.bfloat16]: (_SHORTS, _from_bf16, _to_bf16),
    DTYPES[torch.float32]: (_FLOATS, lambda _, x: x, lambda _, x: x),
    DTYPES[torch.float16]: (
        _SHORTS,
        lambda builder, bits: builder.fpext(builder.bitcast(bits, _HALVES), _FLOATS),
        lambda builder, x: builder.bitcast(builder.fptrunc(x, _HALVES), _SHORTS),
    ),
}


def _access(builder: Any, kind: Any, start: Any, index: Any, count: Any, value: Any = None) -> Any:
    """Loads, or stores `value`. Only the first `count` lanes touch memory, or all if that is None."""
    pointer = builder.bitcast(builder.gep(start, [index]), kind.as_pointer())
    loaded, name = cgutils.alloca_once(builder, kind), f"v{LANES}{_SUFFIXES[kind.element]}.p0"
    count = _INT(LANES) if count is None else builder.trunc(count, _INT)
    with builder.if_else(builder.icmp_signed(">=", count, _INT(LANES)), True) as (whole, part):
        with whole:
            if value is None:
                builder.store(builder.load(pointer, align=1), loaded)
            else:
                builder.store(value, pointer, align=1)
        with part:
            place = (
                pointer,
                _INT(1),
                builder.icmp_signed("<", _LANE_NUMBERS, _broadcast(builder, count)),
            )
            if value is None:
                builder.store(
                    _call(builder, f"llvm.masked.load.{name}", kind, *place, kind(None)), loaded
                )
            else:
                _call(builder, f"llvm.masked.store.{name}", ir.VoidType(), value, *place)
    return builder.load(loaded)


def _for_each_dtype(builder: Any, tensor: Any, work: Callable[..., Any]) -> None:
    address, number = cgutils.unpack_tuple(builder, tensor, 2)
    done = builder.append_basic_block()
    for each, (kind, widen, narrow) in _FORMATS.items():
        with builder.if_then(builder.icmp_signed("==", number, number.type(each))):
            work(kind, builder.inttoptr(address, kind.element.as_pointer()), widen, narrow)
            builder.branch(done)
    builder.branch(done)
    builder.position_at_end(done)


def _count_type(count: Any) -> Any:
    return types.int64 if isinstance(count, types.Integer) else types.none


@intrinsic
def load(_: Any, tensor: Any, index: Any, count: Any = None) -> Any:
    """The values from `index` on. Lanes from `count` on are 0, and so is all of an absent `Floats`."""
    result = _ints if tensor == types.CPointer(types.int32) else _floats

    def lower(_: Any, builder: Any, signature: Any, values: Any) -> Any:
        start, at, limit = values
        limit = None if signature.args[2] == types.none else limit
        if isinstance(tensor, types.CPointer):
            return _access(builder, result.in_llvm, start, at, limit)
        loaded = cgutils.alloca_once_value(builder, _FLOATS(None))

        def read(kind: Any, first: Any, widen: Any, _: Any) -> None:
            builder.store(widen(builder, _access(builder, kind, first, at, limit)), loaded)

        _for_each_dtype(builder, start, read)
        return builder.load(loaded)

    return result(tensor, types.int64, _count_type(count)), lower


@intrinsic
def store(_: Any, tensor: Any, index: Any, value: Any, count: Any = None) -> Any:
    """Writes the first `count` lanes of `value` from `index` on. An absent `Floats` takes nothing."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start, at, x, limit = values
        limit = None if signature.args[3] == types.none else limit

        def write(kind: Any, first: Any, _: Any, narrow: Any) -> None:
            _access(builder, kind, first, at, limit, narrow(builder, x))

        if isinstance(tensor, types.CPointer):
            _access(builder, _FLOATS, start, at, limit, x)
        else:
            _for_each_dtype(builder, start, write)
        return context.get_dummy_value()

    return types.none(tensor, types.int64, value, _count_type(count)), lower


@intrinsic
def prefetch(_: Any, tensor: Any, index: Any) -> Any:
    """Starts to bring a `Floats` value into the cache. An index outside the tensor does no harm."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        def fetch(kind: Any, first: Any, *_: Any) -> None:
            pointer = builder.bitcast(builder.gep(first, [values[1]]), cgutils.voidptr_t)
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _INT(0), _INT(2), _INT(1))

        _for_each_dtype(builder, values[0], fetch)
        return context.get_dummy_value()

    return types.none(tensor, types.int64), lower


@intrinsic
def advance(_: Any, tensor: Any, count: Any) -> Any:
    """The same memory from its value `count` on."""
    return tensor(tensor, types.int64), lambda _c, builder, _s, v: builder.gep(v[0], [v[1]])


@intrinsic
def given(_: Any, tensor: Any) -> Any:
    """Whether a tensor that can be indexed was passed, and not None."""
    return types.boolean(tensor), lambda _c, builder, _s, v: cgutils.is_not_null(builder, v[0])


@intrinsic
def transpose(_: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Any:
    """Copies a square of `LANES` fp32 rows, and turns it. Each round interleaves pairs of rows."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        def access(start: Any, stride: Any, row: int, value: Any = None) -> Any:
            index = builder.mul(stride, stride.type(row))
            return _access(builder, _FLOATS, start, index, None, value)

        half, rows = LANES // 2, [access(values[0], values[1], n) for n in range(LANES)]
        orders = [
            _INTS([_INT(first + n // 2 + n % 2 * LANES) for n in range(LANES)])
            for first in (0, half)
        ]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(a, b, order) for a, b in pairs for order in orders]
        for number, row in enumerate(rows):
            access(values[2], values[3], number, row)
        return context.get_dummy_value()

    return types.none(source, types.int64, target, types.int64), lower
