"""Variable-length attention on a CPU: one head of one sequence at a time.

A thread widens the head to fp32 in its scratch memory, and works through it a block of queries at a time.
A block's scores are laid out [keys, queries], so each lane of a vector is one query, and a softmax
needs no sum across lanes. The backward pass computes the probabilities again.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arguments import sequence_lengths
from .._backend import cdiv, power_of_two
from .dropout import mask_arguments
from .launching import Program, launch, share
from .memory import (
    Float32s,
    Floats,
    Int32s,
    Int64s,
    advance,
    given,
    load,
    prefetch,
    store,
    transpose,
)
from .sums import add_to, clear
from .tiles import ROWS, product
from .vectors import LANES, LOG2_E, exp2, full, inline, jit, lane_numbers, maximum, where

_BLOCK = 64  # Queries.


class _Head(NamedTuple):
    """One head of one sequence."""

    number: int
    heads: int
    dim: int
    padded: int  # `dim` in whole vectors, which is a row's size in the scratch memory.
    start: int
    length: int


class _Mask(NamedTuple):
    keys: Int32s
    hashes: Int32s
    cut: int
    gain: float
    window: int


@inline
def _round_up(count: int, step: int) -> int:
    return (count + step - 1) // step * step


@jit
def _read(
    rows: Float32s, x: Floats, parts: int, part: int, head: _Head, first: int, count: int
) -> None:
    """Widens `count` tokens of `x` [tokens, parts, heads, dim]. Zeros fill up the last tile."""
    for row in range(_round_up(count, LANES)):
        at = (((head.start + first + row) * parts + part) * head.heads + head.number) * head.dim
        for column in range(0, head.padded, LANES):
            left = head.dim - column if row < count else 0
            store(rows, row * head.padded + column, load(x, at + column, left))


@jit
def _write(
    rows: Float32s,
    scale: float,
    x: Floats,
    parts: int,
    part: int,
    head: _Head,
    first: int,
    count: int,
    sums: Float32s,
) -> None:
    """The way back from `_read`. `sums` [2, heads, dim], if given, adds up queries and values."""
    own, summed = head.number * head.dim, given(sums) and part != 1
    width = head.heads * head.dim
    for row in range(count):
        at = ((head.start + first + row) * parts + part) * width + own
        for column in range(0, head.dim, LANES):
            v = load(rows, row * head.padded + column) * scale
            store(x, at + column, v, head.dim - column)
            if summed:
                add_to(sums, part // 2 * width + own + column, v, head.dim - column)


@jit
def _dots(
    out: Float32s,
    keys: Float32s,
    reach: int,
    queries: Float32s,
    count: int,
    turned: Float32s,
    head: _Head,
) -> None:
    """`out[key, query]` is the dot product of those two rows. `turned` is memory to work in."""
    for row in range(0, count, LANES):
        for column in range(0, head.padded, LANES):
            source = advance(queries, row * head.padded + column)
            transpose(source, head.padded, advance(turned, column * _BLOCK + row), _BLOCK)
    product(out, keys, head.padded, 1, turned, _BLOCK, reach, count, head.dim, False)


@jit
def _softmax(
    scores: Float32s, kept: Float32s, head: _Head, mask: _Mask, first: int, low: int, high: int
) -> None:
    """Turns a block's scores into probabilities, and writes them after dropout to `kept`."""
    to_log2, end = LOG2_E / head.dim**0.5, min(first + _BLOCK, head.length)
    for query in range(first, end, LANES):
        column, peak, total = query - first, full(-1e30), full(0)
        for key in range(low, high):
            at, distance = (key - low) * _BLOCK + column, lane_numbers() + (query - key)
            seen = (distance >= -mask.window) & (distance < mask.window + 1)
            s = where(seen, load(scores, at) * to_log2, -1e30)
            store(scores, at, s)
            peak = maximum(peak, s)
        for key in range(high - low):
            e = exp2(load(scores, key * _BLOCK + column) - peak)
            store(scores, key * _BLOCK + column, e)
            total += e
        inverse, drops = 1 / total, given(mask.keys)
        row_keys = load(mask.keys, head.start + query, end - query if drops else 0) | 1
        for key in range(low, high):
            at = (key - low) * _BLOCK + column
            p = load(scores, at) * inverse
            store(scores, at, p)
            if drops:
                p = where(row_keys * mask.hashes[key * head.heads + head.number] >= mask.cut, p, 0)
            store(kept, at, p)


@jit
def _score_gradients(d: Float32s, p: Float32s, kept: Float32s, reach: int, count: int) -> None:
    """Turns `d`, the gradient of `kept`, into that of the scores."""
    for column in range(0, count, LANES):
        expected = full(0)
        for key in range(reach):
            expected += load(d, key * _BLOCK + column) * load(kept, key * _BLOCK + column)
        for key in range(reach):
            at = key * _BLOCK + column
            store(d, at, load(d, at) * load(kept, at) - load(p, at) * expected)
        for key in range(reach, _round_up(reach, ROWS)):  # A product takes whole tiles.
            store(d, key * _BLOCK + column, full(0))
            store(kept, key * _BLOCK + column, full(0))


@jit
def _prefetch(x: Floats, parts: int, head: _Head) -> None:
    """A head is short pieces far apart, which the CPU does not fetch ahead by itself."""
    for piece in range(head.start * parts, (head.start + min(head.length, _BLOCK)) * parts):
        for column in range(0, head.dim, 32):  # A cache line of bf16.
            prefetch(x, (piece * head.heads + head.number) * head.dim + column)


@inline
def _head(task: int, offsets: Int64s, sequences: int, tokens: int, heads: int, dim: int) -> _Head:
    """The tokens that are in no sequence follow the last one."""
    sequence, number = divmod(task, heads)
    start, end = offsets[sequence], offsets[sequence + 1] if sequence < sequences else tokens
    return _Head(number, heads, dim, _round_up(dim, LANES), start, end - start)


@jit
def _kernel(
    program: Program,
    qkv: Floats,
    offsets: Int64s,
    upstream: Floats,
    out: Floats,
    partial: Float32s,
    keys: Int32s,
    hashes: Int32s,
    cut: int,
    gain: float,
    window: int,
    sequences: int,
    tokens: int,
    heads: int,
    dim: int,
    backward: bool,
) -> None:
    """The forward pass writes the attended values to `out`, and the backward pass `d_qkv`."""
    mask, parts = _Mask(keys, hashes, cut, gain, window), 3 if backward else 1
    for task in share(program, (sequences + 1) * heads):
        head, sums = _head(task, offsets, sequences, tokens, heads, dim), partial
        if given(partial):
            sums = advance(partial, task // heads * 2 * heads * dim)
            for part in range(2):
                clear(advance(sums, (part * heads + head.number) * dim), dim)
        if task < sequences * heads:
            following = _head(task + 1, offsets, sequences, tokens, heads, dim)
            _attend(qkv, upstream, out, sums, program.scratch, head, following, mask, backward)
            continue
        clear(program.scratch, head.padded)
        for token in range(head.length):
            for part in range(parts):
                _write(program.scratch, 1.0, out, parts, part, head, token, 1, sums)


@jit
def _attend(
    qkv: Floats,
    upstream: Floats,
    out: Floats,
    sums: Float32s,
    scratch: Float32s,
    head: _Head,
    following: _Head,
    mask: _Mask,
    backward: bool,
) -> None:
    length, dim, padded, window, gain = head.length, head.dim, head.padded, mask.window, mask.gain
    block = _BLOCK * padded
    q, g, result, turned = _four(scratch, block)
    size = _round_up(length, LANES) * padded
    k, v, dk, dv = _four(advance(turned, block), size)
    widest = _round_up(min(length, _BLOCK + 2 * window + ROWS), ROWS)
    p, kept, ds, _ = _four(advance(dv, size), widest * _BLOCK)
    _read(k, qkv, 3, 1, head, 0, length)
    _read(v, qkv, 3, 2, head, 0, length)
    if backward:
        clear(dk, 2 * size)

    for first in range(0, length, _BLOCK):
        count, low = min(_BLOCK, length - first), max(first - window, 0) // ROWS * ROWS
        high = min(first + count + window, length)
        reach, seen = high - low, low * padded
        _read(q, qkv, 3, 0, head, first, count)
        if first == 0:
            _prefetch(qkv, 3, following)
        _dots(p, advance(k, seen), reach, q, count, turned, head)
        _softmax(p, kept if backward else p, head, mask, first, low, high)
        if not backward:
            product(result, p, 1, _BLOCK, advance(v, seen), padded, count, dim, reach, False)
            _write(result, gain, out, 1, 0, head, first, count, sums)
            continue
        _read(g, upstream, 1, 0, head, first, count)
        if first == 0:
            _prefetch(upstream, 1, following)
        _dots(ds, advance(v, seen), reach, g, count, turned, head)
        _score_gradients(ds, p, kept, reach, count)
        product(advance(dv, seen), kept, _BLOCK, 1, g, padded, reach, dim, count, True)
        product(advance(dk, seen), ds, _BLOCK, 1, q, padded, reach, dim, count, True)
        product(result, ds, 1, _BLOCK, advance(k, seen), padded, count, dim, reach, False)
        _write(result, gain / dim**0.5, out, 3, 0, head, first, count, sums)
    if backward:
        _write(dk, gain / dim**0.5, out, 3, 1, head, 0, length, sums)
        _write(dv, gain, out, 3, 2, head, 0, length, sums)


@inline
def _four(memory: Float32s, size: int) -> Any:
    return memory, advance(memory, size), advance(memory, 2 * size), advance(memory, 3 * size)


def _launch(
    qkv: Tensor,
    offsets: Tensor,
    keys: Tensor | None,
    tensors: tuple[Tensor | None, Tensor, Tensor | None],
    site: int,
    p: float,
    window: int | None,
) -> None:
    tokens, _, heads, dim = qkv.shape
    longest = max(sequence_lengths(offsets, tokens), default=0)
    rows, padded = cdiv(longest, LANES) * LANES, cdiv(dim, LANES) * LANES
    launch(
        _kernel,
        min(len(offsets) * heads, 8 * torch.get_num_threads()),
        qkv,
        offsets.long(),
        *tensors,
        *mask_arguments(keys, site, p, power_of_two(longest) * heads),
        longest if window is None else min(window, longest),
        len(offsets) - 1,
        tokens,
        heads,
        dim,
        tensors[0] is not None,
        scratch=4 * (_BLOCK + rows) * padded + 3 * rows * _BLOCK,
    )


def forward(
    qkv: Tensor, offsets: Tensor, keys: Tensor | None, out: Tensor, log_sums: Tensor, *options: Any
) -> None:
    _launch(qkv, offsets, keys, (None, out, None), *options)


def backward(
    qkv: Tensor,
    offsets: Tensor,
    keys: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
    upstream: Tensor,
    d_qkv: Tensor,
    partial: Tensor | None,
    *options: Any,
) -> None:
    _launch(qkv, offsets, keys, (upstream, d_qkv, partial), *options)
