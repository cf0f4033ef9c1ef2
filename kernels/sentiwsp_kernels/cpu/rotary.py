"""Rotary positions on a CPU."""

from __future__ import annotations

from torch import Tensor

from .launching import Program, launch, programs_for, share
from .memory import Floats, load, store
from .vectors import LANES, jit


@jit
def _kernel(
    program: Program,
    qkv: Floats,
    angles: Floats,
    out: Floats,
    sign: float,
    copies_values: bool,
    tokens: int,
    heads: int,
    half: int,
) -> None:
    width = 2 * half * heads
    for token in share(program, tokens):
        start, angle = 3 * token * width, 2 * token * half
        for column in range(0, half, LANES):
            left = half - column
            cos = load(angles, angle + column, left)
            sin = load(angles, angle + half + column, left) * sign
            for at in range(start + column, start + 2 * width, 2 * half):
                a, b = load(qkv, at, left), load(qkv, at + half, left)
                store(out, at, a * cos - b * sin, left)
                store(out, at + half, b * cos + a * sin, left)
        for column in range(0, width if copies_values else 0, LANES):
            at = start + 2 * width + column
            store(out, at, load(qkv, at, width - column), width - column)


def rotate(qkv: Tensor, angles: Tensor, out: Tensor, sign: float) -> None:
    tokens, _, heads, dim = qkv.shape
    launch(
        _kernel, programs_for(qkv), qkv, angles, out, sign, out is not qkv, tokens, heads, dim // 2
    )
