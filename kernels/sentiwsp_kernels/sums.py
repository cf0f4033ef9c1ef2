"""Sums over rows, in an order that is the same on every run.

A kernel that sums over rows, such as for a bias's gradient, leaves one partial sum for each of its
programs in a buffer `partial` [programs, columns]. The caller adds those up, and can do so for many
launches at once.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ._backend import Kernel, cdiv, form_for, jit, launch, multiprocessors, tl


def partial_sums(x: Tensor, each_multiprocessor: float = 1) -> int:
    """The programs that should sum over the rows of `x`."""
    form = form_for(x.device)
    if form == "triton":
        return min(
            cdiv(x.shape[0], 8), max(round(each_multiprocessor * multiprocessors(x.device)), 1)
        )
    return min(cdiv(x.shape[0], 64), 64) if form == "numba" else 1


def column_sums(x: Tensor) -> Tensor:
    """Sums in fp32. PyTorch does so for bf16 already, and asking for it makes a CPU copy `x`."""
    return x.sum(0).float() if x.dtype == torch.bfloat16 else x.sum(0, dtype=torch.float32)


@jit
def _column_kernel(
    partial: tl.tensor, out: tl.tensor, count: tl.tensor, width: tl.tensor, ROWS: tl.constexpr
) -> None:
    columns, total = tl.program_id(0) * 32 + tl.arange(0, 32), tl.zeros((ROWS, 32), tl.float32)
    for start in range(0, count, ROWS):
        rows = start + tl.arange(0, ROWS)
        tile = (rows < count)[:, None] & (columns < width)[None, :]
        total += tl.load(partial + rows[:, None] * width + columns[None, :], tile, 0.0)
    tl.store(out + columns, tl.sum(total, 0), columns < width)


# `out`, of any dtype, becomes the sum of the rows of `partial`.
add_up = Kernel(
    triton=lambda partial, out: launch(
        _column_kernel, (cdiv(len(out), 32),), partial, out, *partial.shape, ROWS=64
    ),
    numba=None,
    reference=lambda partial, out: out.copy_(partial.sum(0)),
)


def _accumulate(total: Tensor, values: Tensor, scale: Tensor | None, overwrite: bool) -> None:
    values = values if scale is None else values.float() * scale
    if overwrite:
        total.copy_(values)
    else:
        total.add_(values)


# `total` gains `values` times the scalar `scale`, or with `overwrite` becomes that.
accumulate = Kernel(triton=_accumulate, numba="sums.accumulate", reference=_accumulate)


def _sums_of_squares(x: Tensor) -> Tensor:
    # In rows, since a CPU would add up one long vector in a single fp32 sum.
    return x.view(-1, 1024).norm(dim=1).square_()


# Partial sums of the squares of `x`, whose length is a multiple of 1,024.
sums_of_squares = Kernel(
    triton=_sums_of_squares, numba="sums.sums_of_squares", reference=_sums_of_squares
)
