"""Compiles a CPU kernel on first use, and runs it on the threads that PyTorch's own ops use.

A kernel is a function whose first argument is a `Program`. As on a GPU, it is called once for each
program of a launch, and threads take the programs in turn. Numba's own parallel loops would start a
second pool of threads on some installations, which then competes with PyTorch's for the cores.
"""

from __future__ import annotations

import ctypes
import hashlib
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numba
import torch
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic
from torch import Tensor

from .memory import DTYPES, Float32s, advance
from .vectors import LANES, inline

# PyTorch's OpenMP runtime calls a function once on each of its threads.
_on_each_thread = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_on_each_thread.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
_on_each_thread.restype = None

_VALUES_A_PROGRAM = 2**14  # Fewer than this do not repay handing them to another thread.
_INDEXED = {
    "Float32s": (types.float32, torch.float32),
    "Int32s": (types.int32, torch.int32),
    "Int64s": (types.int64, torch.int64),
    "Bools": (types.uint8, torch.bool),
}
_ARGUMENTS = {  # For each annotation: its type in Numba, and its code in `struct`.
    "int": (types.int64, "q"),
    "bool": (types.int64, "q"),
    "float": (types.float64, "d"),
    "Floats": (types.UniTuple(types.int64, 2), "qq"),
} | {name: (types.CPointer(element), "Q") for name, (element, _) in _INDEXED.items()}


class Program(NamedTuple):
    number: int
    total: int  # Programs in the launch.
    scratch: Float32s  # This thread's own memory, of the size that the launch asked for.


@inline
def share(program: Program, count: int) -> range:
    """This program's part of `count` rows."""
    number, total = program.number, program.total
    return range(number * count // total, (number + 1) * count // total)


def programs_for(values: Tensor) -> int:
    """Enough programs to share the rows of `values` evenly."""
    return min(
        values.shape[0], -(-values.numel() // _VALUES_A_PROGRAM), 2 * torch.get_num_threads()
    )


@intrinsic
def _take_number(_: Any, launch: Any, counter: Any) -> Any:
    """Adds 1 to one of the two counters at the start of `launch`, and returns what it held."""

    def lower(_c: Any, builder: Any, _s: Any, values: Any) -> Any:
        counters = builder.bitcast(values[0], values[1].type.as_pointer())
        place = builder.gep(counters, [values[1]])
        return builder.atomic_rmw("add", place, values[1].type(1), "monotonic")

    return types.int64(launch, types.int64), lower


@cache
def _version() -> str:
    sources = b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))
    return hashlib.sha256(sources).hexdigest()[:16]


@cache
def compiled(kernel: Callable[..., None]) -> tuple[Any, struct.Struct, list[str]]:
    kinds = list(kernel.__annotations__.values())[1:-1]

    def on_one_thread(launch: Any) -> None:
        _, _, programs, scratch, size, arguments = launch[0]
        own = advance(scratch, size * _take_number(launch, 0))
        number = _take_number(launch, 1)
        while number < programs:
            kernel(Program(number, programs, own), *arguments)
            number = _take_number(launch, 1)

    # Numba names a cached build after the function, and would notice a change to this file only.
    on_one_thread.__qualname__ = f"{kernel.__module__}.{kernel.__name__}_{_version()}"
    arguments = types.Tuple([_ARGUMENTS[kind][0] for kind in kinds])
    fields = [*[types.int64] * 3, types.CPointer(types.float32), types.int64, arguments]
    # The kernels are vectorised already. More optimising takes half as long again, and gains nothing.
    settings = {"OPT": type(numba.config.OPT)(1), "LOOP_VECTORIZE": False}
    signature = types.void(types.CPointer(types.Tuple(fields)))
    with global_compiler_lock, mock.patch.multiple(numba.config, **settings):
        try:
            function = numba.cfunc(signature, cache=True)(on_one_thread)
        except (RuntimeError, OSError):  # No folder takes the build, so it is this process's alone.
            function = numba.cfunc(signature)(on_one_thread)
    return function, struct.Struct("qqqQq" + "".join(_ARGUMENTS[k][1] for k in kinds)), kinds


def launch(kernel: Callable[..., None], programs: int, *args: Any, scratch: int = 0) -> None:
    """Tensors must be contiguous, or None. Each thread gets `scratch` fp32 values, in whole vectors."""
    function, layout, kinds = compiled(kernel)
    threads, size = torch.get_num_threads() if programs > 1 else 1, -(-scratch // LANES) * LANES
    memory = torch.empty(threads * size, dtype=torch.float32, device="cpu") if size else None
    values = [0, 0, programs, 0 if memory is None else memory.data_ptr(), size]
    for kind, value in zip(kinds, args, strict=True):
        if value is None:
            values += (0, 0) if kind == "Floats" else (0,)
        elif not isinstance(value, Tensor):
            values.append(value)
        elif kind == "Floats" and value.is_contiguous():
            values += value.data_ptr(), DTYPES[value.dtype]
        elif value.is_contiguous() and value.dtype == _INDEXED[kind][1]:
            values.append(value.data_ptr())
        else:
            raise TypeError(f"{kernel.__name__} needs contiguous {kind}, and got {value.dtype}")
    # The threads count in the first two fields of these bytes, which nothing else refers to.
    _on_each_thread(function.address, layout.pack(*values), threads, 0)
