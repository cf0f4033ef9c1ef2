"""Bias, dropout, residual and LayerNorm on a CPU. A row stays in the cache between its loops."""

from __future__ import annotations

import math

from torch import Tensor

from .dropout import dropped, mask_arguments
from .launching import Program, launch, programs_for, share
from .memory import Float32s, Floats, Int32s, advance, load, store
from .sums import add_to, clear
from .vectors import LANES, full, jit, lane_numbers, sum_lanes, where


@jit
def _forward_kernel(
    program: Program,
    x: Floats,
    residual: Floats,
    x_bias: Floats,
    weight: Floats,
    bias: Floats,
    out: Floats,
    total: Floats,
    stats: Float32s,
    keys: Int32s,
    hashes: Int32s,
    cut: int,
    gain: float,
    count: int,
    width: int,
    eps: float,
    drops_out: bool,
) -> None:
    values = program.scratch
    for row in share(program, count):
        start = row * width
        for column in range(0, width, LANES):
            left = width - column
            v = load(x, start + column, left) + load(x_bias, column, left)
            if not drops_out:
                v = dropped(v, keys, hashes, cut, gain, row, column, left)
            store(total, start + column, v + load(residual, start + column, left), left)
        # The statistics are of the rounded sum, which is what the backward pass reads.
        sums, squares = full(0), full(0)
        for column in range(0, width, LANES):
            v = load(total, start + column, width - column)
            store(values, column, v)
            sums += v
        mean = sum_lanes(sums) / width
        for column in range(0, width, LANES):
            v = where(lane_numbers() < width - column, load(values, column) - mean, 0)
            squares += v * v
        rstd = 1 / math.sqrt(sum_lanes(squares) / width + eps)
        for column in range(0, width, LANES):
            left, unit = width - column, (load(values, column) - mean) * rstd
            v = unit * load(weight, column, left) + load(bias, column, left)
            if drops_out:
                v = dropped(v, keys, hashes, cut, gain, row, column, left)
            store(out, start + column, v, left)
        stats[row], stats[count + row] = mean, rstd


@jit
def _backward_kernel(
    program: Program,
    upstream: Floats,
    d_total: Floats,
    total: Floats,
    stats: Float32s,
    weight: Floats,
    dx: Floats,
    d_residual: Floats,
    partial: Float32s,
    keys: Int32s,
    hashes: Int32s,
    cut: int,
    gain: float,
    count: int,
    width: int,
    drops_out: bool,
) -> None:
    sums = advance(partial, program.number * 3 * width)
    clear(sums, 3 * width)
    units, weighted = program.scratch, advance(program.scratch, -(-width // LANES) * LANES)
    for row in share(program, count):
        start, mean, rstd = row * width, stats[row], stats[count + row]
        plain, radial = full(0), full(0)
        for column in range(0, width, LANES):
            left = width - column
            g = load(upstream, start + column, left)
            if drops_out:
                g = dropped(g, keys, hashes, cut, gain, row, column, left)
            unit = (load(total, start + column, left) - mean) * rstd
            add_to(sums, width + column, g * unit, left)
            add_to(sums, 2 * width + column, g, left)
            g *= load(weight, column, left)
            plain += g
            radial += g * unit
            store(units, column, unit)
            store(weighted, column, g)
        shift, along = sum_lanes(plain) / width, sum_lanes(radial) / width
        for column in range(0, width, LANES):
            left = width - column
            d = (load(weighted, column) - shift - load(units, column) * along) * rstd
            d += load(d_total, start + column, left)
            store(d_residual, start + column, d, left)
            if not drops_out:
                d = dropped(d, keys, hashes, cut, gain, row, column, left)
            store(dx, start + column, d, left)
            add_to(sums, column, d, left)


def forward(
    x: Tensor,
    residual: Tensor | None,
    x_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    keys: Tensor | None,
    out: Tensor,
    total: Tensor,
    stats: Tensor,
    site: int,
    p: float,
    eps: float,
    drops_out: bool = False,
) -> None:
    tensors, (count, width) = (x, residual, x_bias, weight, bias, out, total, stats), x.shape
    mask = mask_arguments(keys, site, p, width)
    launch(
        _forward_kernel,
        programs_for(x),
        *tensors,
        *mask,
        count,
        width,
        eps,
        drops_out,
        scratch=width,
    )


def backward(
    upstream: Tensor,
    d_total: Tensor | None,
    total: Tensor,
    stats: Tensor,
    weight: Tensor,
    keys: Tensor | None,
    dx: Tensor,
    d_residual: Tensor | None,
    partial: Tensor,
    site: int,
    p: float,
    drops_out: bool = False,
) -> None:
    tensors = upstream, d_total, total, stats, weight, dx, d_residual, partial
    count, width = total.shape
    mask, scratch = mask_arguments(keys, site, p, width), 2 * (width + LANES)
    launch(
        _backward_kernel, len(partial), *tensors, *mask, count, width, drops_out, scratch=scratch
    )
