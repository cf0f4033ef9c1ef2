"""Variable-length attention in Triton: a program takes one block of one head of one sequence.

The backward pass recomputes the probabilities from each row's log-sum-exp, and needs no atomics: a
program owns its block once as keys and once as queries. One program past the last sequence zeroes
the rows that belong to none. With a window, a program visits only the tiles that reach into it.

Hoisting addresses out of the loops would cost registers, and so programs at a time. `disable_licm`
stops that.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from ._backend import architecture, cdiv, jit, launch, power_of_two, tl
from .dropout import hash_column, threshold


@jit
def _load(
    base: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    dims = tl.arange(0, PADDED)
    tile = (rows < length)[:, None] & (dims < DIM)[None, :]
    return tl.load(base + rows[:, None] * STRIDE + dims[None, :], tile, 0.0)


@jit
def _store(
    base: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    values: tl.tensor,
    STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    dims = tl.arange(0, PADDED)
    tile = (rows < length)[:, None] & (dims < DIM)[None, :]
    tl.store(base + rows[:, None] * STRIDE + dims[None, :], values, tile)


@jit
def _add_to_sums(
    sums: tl.tensor, values: tl.tensor, again: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr
) -> None:
    """Writes the sum of the rows of `values`, or adds it if the program has come round `again`."""
    dims = tl.arange(0, PADDED)
    total = tl.sum(values, 0)
    if again:
        total += tl.load(sums + dims, dims < DIM, 0.0)
        tl.debug_barrier()  # Threads share a column, so all read it before one writes.
    tl.store(sums + dims, total, dims < DIM)


@jit
def _span(offsets: tl.tensor, sequences: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    sequence = tl.program_id(0)
    start = tl.load(offsets + sequence).to(tl.int64)
    end = tl.load(offsets + sequence + 1, sequence < sequences, tokens).to(tl.int64)
    start = tl.minimum(tl.maximum(start, 0), tokens)  # Bad offsets never reach outside the tensor.
    return start, (tl.minimum(end, tokens) - start).to(tl.int32)


@jit
def _reach(
    first: tl.tensor, attended: tl.tensor, window: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """The first and the end of the tokens that the block from `first` on attends to."""
    low, high = first * 0, attended
    if window is not None:
        low, high = tl.maximum(first - window, 0), tl.minimum(first + BLOCK + window, attended)
    return low, high


@jit
def _windowed(
    scores: tl.tensor, rows: tl.tensor, columns: tl.tensor, window: tl.tensor
) -> tl.tensor:
    if window is not None:
        scores = tl.where(tl.abs(rows[:, None] - columns[None, :]) <= window, scores, -1e30)
    return scores


@jit
def _forward_kernel(
    qkv: tl.tensor,
    offsets: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    site: tl.tensor,
    cut: tl.tensor,
    gain: tl.tensor,
    window: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * DIM
    head = tl.program_id(1)
    start, length = _span(offsets, sequences, tokens)
    source = qkv + start * (3 * WIDTH) + head * DIM
    out += start * WIDTH + head * DIM
    log_sums += start * HEADS + head
    attended = tl.where(tl.program_id(0) < sequences, length, 0)
    own, turn = tl.program_id(2) * BLOCK, tl.num_programs(2) * BLOCK
    for first in tl.range(own, length, turn, disable_licm=True):
        rows = first + tl.arange(0, BLOCK)
        low, high = _reach(first, attended, window, BLOCK)
        q = _load(source, rows, attended, 3 * WIDTH, DIM, PADDED)
        peak = tl.full((BLOCK,), -1e30, tl.float32)
        total = tl.zeros((BLOCK,), tl.float32)
        mixed = tl.zeros((BLOCK, PADDED), tl.float32)
        if keys is not None:
            row_key = tl.load(keys + start + rows, rows < length, 0) | 1
        for other in tl.range(low, high, STEP, disable_licm=True):
            columns = other + tl.arange(0, STEP)
            k = _load(source + WIDTH, columns, length, 3 * WIDTH, DIM, PADDED)
            v = _load(source + 2 * WIDTH, columns, length, 3 * WIDTH, DIM, PADDED)
            s = tl.dot(q, tl.trans(k), input_precision="tf32x3") * (SCALE * 1.4426950408889634)
            s = tl.where((columns < length)[None, :], _windowed(s, rows, columns, window), -1e30)
            new_peak = tl.maximum(peak, tl.max(s, 1))
            p, fade = tl.exp2(s - new_peak[:, None]), tl.exp2(peak - new_peak)
            total = total * fade + tl.sum(p, 1)
            if keys is not None:
                draws = row_key[:, None] * hash_column(site, columns * HEADS + head)[None, :]
                p = tl.where(draws >= cut, p, 0.0)
            mixed = tl.dot(p.to(v.dtype), v, mixed * fade[:, None], input_precision="tf32x3")
            peak = new_peak
        total = tl.maximum(total, 1e-30)
        _store(out, rows, length, mixed * (gain / total)[:, None], WIDTH, DIM, PADDED)
        tl.store(log_sums + rows * HEADS, peak + tl.log2(total), rows < length)


@jit
def _backward_kernel(
    qkv: tl.tensor,
    offsets: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    upstream: tl.tensor,
    d_qkv: tl.tensor,
    partial: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    site: tl.tensor,
    cut: tl.tensor,
    gain: tl.tensor,
    window: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * DIM
    head = tl.program_id(1)
    start, length = _span(offsets, sequences, tokens)
    source = qkv + start * (3 * WIDTH) + head * DIM
    target = d_qkv + start * (3 * WIDTH) + head * DIM
    out += start * WIDTH + head * DIM
    upstream += start * WIDTH + head * DIM
    log_sums += start * HEADS + head
    attended = tl.where(tl.program_id(0) < sequences, length, 0)
    TO_LOG2: tl.constexpr = SCALE * 1.4426950408889634
    own, turn = tl.program_id(2) * BLOCK, tl.num_programs(2) * BLOCK
    if partial is not None:
        program = tl.program_id(0).to(tl.int64) * tl.num_programs(2) + tl.program_id(2)
        partial += program * (2 * WIDTH) + head * DIM
        if own >= length:
            dims = tl.arange(0, PADDED)
            for part in tl.static_range(2):
                tl.store(partial + part * WIDTH + dims, 0.0, dims < DIM)

    # As keys and values. Tiles here are [keys, queries].
    for first in tl.range(own, length, turn, disable_licm=True):
        mine, again = first + tl.arange(0, BLOCK), first > own
        low, high = _reach(first, attended, window, BLOCK)
        k = _load(source + WIDTH, mine, attended, 3 * WIDTH, DIM, PADDED)
        v = _load(source + 2 * WIDTH, mine, attended, 3 * WIDTH, DIM, PADDED)
        dk = tl.zeros((BLOCK, PADDED), tl.float32)
        dv = tl.zeros((BLOCK, PADDED), tl.float32)
        for other in tl.range(low, high, STEP, disable_licm=True):
            rows = other + tl.arange(0, STEP)
            q = _load(source, rows, length, 3 * WIDTH, DIM, PADDED)
            g = _load(upstream, rows, length, WIDTH, DIM, PADDED)
            o = _load(out, rows, length, WIDTH, DIM, PADDED)
            expected = tl.sum(g.to(tl.float32) * o.to(tl.float32), 1) / gain
            log_sum = tl.load(log_sums + rows * HEADS, rows < length, 1e30)
            s = tl.dot(k, tl.trans(q), input_precision="tf32x3") * TO_LOG2
            s = _windowed(s, mine, rows, window)
            p = tl.exp2(tl.where((mine < length)[:, None], s, -1e30) - log_sum[None, :])
            dp = tl.dot(v, tl.trans(g), input_precision="tf32x3")
            kept = p
            if keys is not None:
                row_key = tl.load(keys + start + rows, rows < length, 0) | 1
                keep = hash_column(site, mine * HEADS + head)[:, None] * row_key[None, :] >= cut
                kept, dp = tl.where(keep, p, 0.0), tl.where(keep, dp, 0.0)
            dv = tl.dot(kept.to(g.dtype), g, dv, input_precision="tf32x3")
            dk = tl.dot((p * (dp - expected[None, :])).to(q.dtype), q, dk, input_precision="tf32x3")
        _store(target + WIDTH, mine, length, dk * (SCALE * gain), 3 * WIDTH, DIM, PADDED)
        _store(target + 2 * WIDTH, mine, length, dv * gain, 3 * WIDTH, DIM, PADDED)
        if partial is not None:
            _add_to_sums(partial + WIDTH, dv * gain, again, DIM, PADDED)

    # As queries. Tiles here are [queries, keys]. Triton 3.6 lets no name change its shape.
    for first in tl.range(own, length, turn, disable_licm=True):
        mine, again = first + tl.arange(0, BLOCK), first > own
        low, high = _reach(first, attended, window, BLOCK)
        q = _load(source, mine, attended, 3 * WIDTH, DIM, PADDED)
        g = _load(upstream, mine, attended, WIDTH, DIM, PADDED)
        o = _load(out, mine, attended, WIDTH, DIM, PADDED)
        expected = tl.sum(g.to(tl.float32) * o.to(tl.float32), 1) / gain
        log_sum = tl.load(log_sums + mine * HEADS, mine < length, 1e30)
        dq = tl.zeros((BLOCK, PADDED), tl.float32)
        for other in tl.range(low, high, STEP, disable_licm=True):
            columns = other + tl.arange(0, STEP)
            their_k = _load(source + WIDTH, columns, length, 3 * WIDTH, DIM, PADDED)
            their_v = _load(source + 2 * WIDTH, columns, length, 3 * WIDTH, DIM, PADDED)
            s = tl.dot(q, tl.trans(their_k), input_precision="tf32x3") * TO_LOG2
            s = _windowed(s, mine, columns, window)
            p = tl.exp2(tl.where((columns < length)[None, :], s, -1e30) - log_sum[:, None])
            dp = tl.dot(g, tl.trans(their_v), input_precision="tf32x3")
            if keys is not None:
                row_key = tl.load(keys + start + mine, mine < length, 0) | 1
                keep = row_key[:, None] * hash_column(site, columns * HEADS + head)[None, :] >= cut
                dp = tl.where(keep, dp, 0.0)
            dq = tl.dot(
                (p * (dp - expected[:, None])).to(their_k.dtype),
                their_k,
                dq,
                input_precision="tf32x3",
            )
        dq *= SCALE * gain
        _store(target, mine, length, dq, 3 * WIDTH, DIM, PADDED)
        if partial is not None:
            _add_to_sums(partial, dq, again, DIM, PADDED)


class Tiling(NamedTuple):
    block: int  # The tokens that a program owns.
    step: int  # The tokens that it meets at a time.
    programs: int  # For each head of each sequence.
    warps: int
    registers: int


def tiling(qkv: Tensor, offsets: Tensor, backward: bool) -> Tiling:
    """The mean length sets it, so a launch depends on shapes alone. A longer sequence just takes
    its programs more than one turn.

    For 16-bit heads of up to 64, these are the largest tiles that fit in 128 registers a thread, with
    which a multiprocessor holds 16 warps. Hopper's products of 64 rows need fewer registers.
    """
    typical = cdiv(len(qkv), max(len(offsets) - 1, 1))
    usual = qkv.element_size() == 2 and qkv.shape[3] <= 64
    step = 32 if usual else 16
    wide = usual and typical > 48 and (not backward or architecture(qkv.device) == 90)
    block, warps = 64 if wide else step, 8 if wide and backward else 4
    programs = min(cdiv(2 * typical, block), 65_535)  # CUDA's limit for a grid's third axis.
    return Tiling(block, step, programs, warps, 128 if usual else 255)


def _launch(
    kernel: Any,
    qkv: Tensor,
    offsets: Tensor,
    keys: Tensor | None,
    tensors: tuple[Tensor | None, ...],
    site: int,
    p: float,
    window: int | None,
) -> None:
    tokens, _, heads, dim = qkv.shape
    sequences, padded = len(offsets) - 1, max(power_of_two(dim), 16)
    block, step, programs, warps, registers = tiling(qkv, offsets, kernel is _backward_kernel)
    if keys is None and block == 64 and architecture(qkv.device) != 90:
        registers = 168  # That one build would spill.
    launch(
        kernel,
        (sequences + 1, heads, programs),
        qkv,
        offsets,
        keys,
        *tensors,
        sequences,
        tokens,
        site,
        threshold(p),
        1 / (1 - p),
        window,
        SCALE=dim**-0.5,
        HEADS=heads,
        DIM=dim,
        PADDED=padded,
        BLOCK=block,
        STEP=step,
        num_warps=warps,
        num_stages=1,
        maxnreg=registers,
    )


def forward(
    qkv: Tensor, offsets: Tensor, keys: Tensor | None, out: Tensor, log_sums: Tensor, *options: Any
) -> None:
    _launch(_forward_kernel, qkv, offsets, keys, (out, log_sums), *options)


def backward(qkv: Tensor, offsets: Tensor, keys: Tensor | None, *rest: Any) -> None:
    *tensors, site, p, window = rest
    _launch(_backward_kernel, qkv, offsets, keys, tuple(tensors), site, p, window)
