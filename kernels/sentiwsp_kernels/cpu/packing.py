"""Packs a weight for oneDNN, whose products are then faster.

Given a plain weight, oneDNN packs pieces of it again and again inside the product, and its own call
to pack one beforehand costs more than that saves. With AVX-512 its layout is [outputs / 64][inputs]
[64], where two neighbouring bf16 inputs count as one value. This kernel writes that to a buffer that
all weights of a shape share, so it stays in the cache.
"""

from __future__ import annotations

import ctypes
import threading
from functools import lru_cache

import torch
from torch import Tensor

from .launching import Program, launch, share
from .memory import Float32s, Floats, advance, load, store, transpose
from .vectors import LANES, jit, reinterpret

_PANEL = 64  # Outputs.
_LARGEST = 2**23  # Values. A larger buffer would leave the cache.


@jit
def _by_outputs_kernel(
    program: Program, weight: Float32s, out: Float32s, outputs: int, inputs: int
) -> None:
    """`weight` is [outputs, inputs] in 32-bit values."""
    for square in share(program, outputs // LANES):
        row = square * LANES
        target = advance(out, row // _PANEL * _PANEL * inputs + row % _PANEL)
        for column in range(0, inputs, LANES):
            source = advance(weight, row * inputs + column)
            transpose(source, inputs, advance(target, column * _PANEL), _PANEL)


@jit
def _by_inputs_kernel(
    program: Program, weight: Floats, out: Float32s, outputs: int, inputs: int, in_pairs: bool
) -> None:
    """`weight` is [inputs, outputs], or `in_pairs` of bf16 has twice the rows."""
    for row in share(program, inputs):
        for column in range(0, outputs, LANES):
            at = (row << in_pairs) * outputs + column
            v = load(weight, at)
            if in_pairs:  # A widened bf16 has its bits in the high half.
                v = reinterpret(reinterpret(v) >> 16 | reinterpret(load(weight, at + outputs)))
            store(out, (column // _PANEL * inputs + row) * _PANEL + column % _PANEL, v)


def _pack(weight: Tensor, memory: Tensor) -> None:
    outputs, programs = weight.shape[0], torch.get_num_threads()
    sizes = outputs, memory.shape[0] // outputs
    if weight.is_contiguous():
        launch(_by_outputs_kernel, programs, weight.view(torch.float32), memory, *sizes)
    else:
        launch(_by_inputs_kernel, programs, weight.T, memory, *sizes, weight.element_size() == 2)


@lru_cache(maxsize=32)
def _buffer(shape: torch.Size, dtype: torch.dtype, thread: int) -> tuple[Tensor, Tensor] | None:
    """A packed weight and its memory, or None where oneDNN's layout is not the kernel's."""
    if shape[0] % _PANEL or shape[1] % (2 * LANES) or shape.numel() > _LARGEST:
        return None
    probe = torch.rand(shape, generator=torch.Generator(), device="cpu").to(dtype)
    packed = torch.ops.mkldnn._reorder_linear_weight(probe, 1024)
    if torch.ops.mkldnn._nbytes(packed) != probe.nbytes:
        return None
    raw = (ctypes.c_char * probe.nbytes).from_address(torch.ops.mkldnn.data_ptr(packed))
    memory = torch.frombuffer(raw, dtype=torch.float32)
    _pack(probe, ours := torch.empty_like(memory))
    return (packed, memory) if torch.equal(ours, memory) else None


def packed(weight: Tensor) -> Tensor:
    """`weight`, as oneDNN multiplies it fastest. It is valid until this thread's next call."""
    dense = weight.is_contiguous() or weight.T.is_contiguous()
    buffer = _buffer(weight.shape, weight.dtype, threading.get_ident()) if dense else None
    if buffer is None:
        return weight
    _pack(weight, buffer[1])
    return buffer[0]
