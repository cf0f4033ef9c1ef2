"""Keyed dropout on a CPU."""

from __future__ import annotations

from torch import Tensor

from ..dropout import column_keys, threshold
from .launching import Program, launch, programs_for, share
from .memory import Floats, Int32s, given, load, store
from .vectors import LANES, Vector, inline, jit, where


def mask_arguments(
    keys: Tensor | None, site: int, p: float, columns: int
) -> tuple[Tensor | None, Tensor | None, int, float]:
    """The `keys`, `hashes`, `cut` and `gain` that a kernel with dropout takes."""
    hashes = None if keys is None else column_keys(site, columns, keys.device)
    return keys, hashes, threshold(p), 1 / (1 - p)


@inline
def dropped(
    x: Vector, keys: Int32s, hashes: Int32s, cut: int, gain: float, row: int, column: int, left: int
) -> Vector:
    if not given(keys):
        return x
    return where(load(hashes, column, left) * (keys[row] | 1) >= cut, x * gain, 0)


@jit
def _kernel(
    program: Program,
    x: Floats,
    out: Floats,
    keys: Int32s,
    hashes: Int32s,
    cut: int,
    gain: float,
    count: int,
    width: int,
) -> None:
    for row in share(program, count):
        for column in range(0, width, LANES):
            at, left = row * width + column, width - column
            kept = dropped(load(x, at, left), keys, hashes, cut, gain, row, column, left)
            store(out, at, kept, left)


def drop(x: Tensor, keys: Tensor, out: Tensor, site: int, p: float) -> None:
    launch(_kernel, programs_for(x), x, out, *mask_arguments(keys, site, p, x.shape[1]), *x.shape)
