"""How a CPU kernel reads and writes tensors: a `Vector` at a time, in fp32 whatever their dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .vectors import (
    FEATURES,
    FLOAT,
    FLOATS,
    INT,
    INTS,
    LANE_NUMBERS,
    LANES,
    broadcast,
    call_llvm,
    float_vector,
    int_vector,
)

# A kernel's annotations say how each tensor reaches it. All but the first can be indexed.
type Floats = Any  # An address and its number in `DTYPES`, so one build serves every dtype.
type Float32s = Any
type Int32s = Any
type Int64s = Any
type Bools = Any
DTYPES = {torch.bfloat16: 1, torch.float32: 2, torch.float16: 3}  # 0 stands for None.

_SHORT = ir.IntType(16)
_SHORTS, _HALVES = ir.VectorType(_SHORT, LANES), ir.VectorType(ir.HalfType(), LANES)
_SUFFIXES = {FLOAT: "f32", INT: "i32", _SHORT: "i16"}


def _from_bf16(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(bits, INTS), INTS(INT(16))), FLOATS)


class _Bfloat(ir.Type):
    """LLVM has this type, but llvmlite has no class for it."""

    def _to_string(self) -> str:
        return "bfloat"


def _to_bf16(builder: Any, x: Any) -> Any:
    """Rounds to the nearest, and a tie to the even one."""
    if "+avx512bf16" in FEATURES:
        return builder.bitcast(builder.fptrunc(x, ir.VectorType(_Bfloat(), LANES)), _SHORTS)
    bits, sixteen = builder.bitcast(x, INTS), INTS(INT(16))
    odd = builder.and_(builder.lshr(bits, sixteen), INTS(INT(1)))
    rounded = builder.add(builder.add(bits, INTS(INT(0x7FFF))), odd)
    rounded = builder.select(builder.fcmp_unordered("uno", x, x), INTS(INT(-1)), rounded)
    return builder.trunc(builder.lshr(rounded, sixteen), _SHORTS)


# For each dtype's number: what memory holds, the way from that to fp32, and the way back.
_FORMATS: dict[int, tuple[Any, Callable[..., Any], Callable[..., Any]]] = {
    DTYPES[torch.bfloat16]: (_SHORTS, _from_bf16, _to_bf16),
    DTYPES[torch.float32]: (FLOATS, lambda _, x: x, lambda _, x: x),
    DTYPES[torch.float16]: (
        _SHORTS,
        lambda builder, bits: builder.fpext(builder.bitcast(bits, _HALVES), FLOATS),
        lambda builder, x: builder.bitcast(builder.fptrunc(x, _HALVES), _SHORTS),
    ),
}


def _access(builder: Any, kind: Any, start: Any, index: Any, count: Any, value: Any = None) -> Any:
    """Loads, or stores `value`. Only the first `count` lanes touch memory, or all if that is None."""
    pointer = builder.bitcast(builder.gep(start, [index]), kind.as_pointer())
    loaded, name = cgutils.alloca_once(builder, kind), f"v{LANES}{_SUFFIXES[kind.element]}.p0"
    count = INT(LANES) if count is None else builder.trunc(count, INT)
    with builder.if_else(builder.icmp_signed(">=", count, INT(LANES)), True) as (whole, part):
        with whole:
            if value is None:
                builder.store(builder.load(pointer, align=1), loaded)
            else:
                builder.store(value, pointer, align=1)
        with part:
            place = (
                pointer,
                INT(1),
                builder.icmp_signed("<", LANE_NUMBERS, broadcast(builder, count)),
            )
            if value is None:
                builder.store(
                    call_llvm(builder, f"llvm.masked.load.{name}", kind, *place, kind(None)), loaded
                )
            else:
                call_llvm(builder, f"llvm.masked.store.{name}", ir.VoidType(), value, *place)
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
    result = int_vector if tensor == types.CPointer(types.int32) else float_vector

    def lower(_: Any, builder: Any, signature: Any, values: Any) -> Any:
        start, at, limit = values
        limit = None if signature.args[2] == types.none else limit
        if isinstance(tensor, types.CPointer):
            return _access(builder, result.in_llvm, start, at, limit)
        loaded = cgutils.alloca_once_value(builder, FLOATS(None))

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
            _access(builder, FLOATS, start, at, limit, x)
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
            call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT(0), INT(2), INT(1))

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
            return _access(builder, FLOATS, start, index, None, value)

        half, rows = LANES // 2, [access(values[0], values[1], n) for n in range(LANES)]
        orders = [
            INTS([INT(first + n // 2 + n % 2 * LANES) for n in range(LANES)]) for first in (0, half)
        ]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(a, b, order) for a, b in pairs for order in orders]
        for number, row in enumerate(rows):
            access(values[2], values[3], number, row)
        return context.get_dummy_value()

    return types.none(source, types.int64, target, types.int64), lower
