"""SIMD vectors for Numba, whose compiler does not find them reliably in loops over 16-bit values.

A `Vector` is `LANES` fp32 values, int32 values or flags. It takes the usual operators, with another
vector or with a number.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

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

_, _, FEATURES = cpu_target.target_context.codegen().magic_tuple()  # What Numba compiles for.
LANES = 32 if "+avx512f" in FEATURES else 16  # Two registers, whose instructions then overlap.
LOG2_E = 1 / math.log(2)

type Vector = Any

jit = register_jitable(error_model="numpy", no_cfunc_wrapper=True)
inline = register_jitable(error_model="numpy", no_cfunc_wrapper=True, forceinline=True)

FLOAT, INT = ir.FloatType(), ir.IntType(32)
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES)
LANE_NUMBERS = INTS([INT(n) for n in range(LANES)])


class _VectorType(types.Type):
    def __init__(self, element: Any, in_llvm: Any) -> None:
        self.element, self.in_llvm = element, in_llvm
        super().__init__(f"vector of {element}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, kind.in_llvm)


float_vector, int_vector = _VectorType(types.float32, FLOATS), _VectorType(types.int32, INTS)
flag_vector = _VectorType(types.boolean, ir.VectorType(ir.IntType(1), LANES))


def broadcast(builder: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, value, INT(0)), empty, INTS(None))


def _as_vector(context: Any, builder: Any, value: Any, given: Any, wanted: _VectorType) -> Any:
    if given == wanted:
        return value
    return broadcast(builder, context.cast(builder, value, given, wanted.element))


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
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
        return (on_floats if kind == float_vector else on_ints)(builder, a, b)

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
        flag_vector,
    )


@intrinsic
def full(_: Any, value: Any) -> Any:
    """An fp32 vector with `value` in every lane."""
    return float_vector(value), lambda c, b, s, given: _as_vector(
        c, b, given[0], s.args[0], float_vector
    )


@intrinsic
def lane_numbers(_: Any) -> Any:
    return int_vector(), lambda *_: LANE_NUMBERS


@intrinsic
def where(_: Any, flags: Any, a: Any, b: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values[1:], signature.args[1:], strict=True)
        return builder.select(
            values[0], *(_as_vector(context, builder, *p, float_vector) for p in pairs)
        )

    return float_vector(flags, a, b), lower


def _llvm_function(name: str, result: Any, *first: Any, **options: Any) -> Any:
    """LLVM's function of one fp32 vector."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind = context.get_value_type(result)
        return call_llvm(builder, f"llvm.{name}.v{LANES}f32", kind, *first, *values, **options)

    return intrinsic(lambda _, x: (result(x), lower))


absolute, sqrt = _llvm_function("fabs", float_vector), _llvm_function("sqrt", float_vector)
sum_lanes = _llvm_function("vector.reduce.fadd", types.float32, FLOAT(0), fastmath=("reassoc",))
max_lanes = _llvm_function("vector.reduce.fmax", types.float32, fastmath=("nnan",))


@intrinsic
def reinterpret(_: Any, x: Any) -> Any:
    """The same bits, as integers if they were floats and as floats if they were integers."""
    other = int_vector if x == float_vector else float_vector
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
