"""Variable-length attention in PyTorch: sequences of like length are padded and batched together.

A group of long sequences is worked through a tile of queries at a time. With a window, a tile meets
only the keys that it can reach. The backward pass computes the probabilities again.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from ._arguments import sequence_lengths
from ._backend import cdiv, power_of_two
from .dropout import column_keys, keep_mask
from .sums import column_sums

_GROUP_COST = 20_000  # What one more group's calls cost, in scores.
_ROW_COST = 32  # What moving one padded row costs, in scores.
_MAX_SCORES = 2**21  # In one group, so that its passes stay in cache.
_SHORT = 96  # Up to here fp32 products are as fast as bf16 ones, and need no set-up per shape.

_LONG = 1024  # Longer sequences are worked through in tiles.
_TILE = 128  # Queries.
_MASKED = -1e30  # Not -inf, since a padding row may have nothing but padding in its window.

Tile = tuple[slice, slice]  # Queries, and the keys that they attend to.


@dataclass
class _Group:
    rows: slice  # Its part of the padded layout, which is [sequences, heads, length].
    length: int
    dtype: torch.dtype  # Of its products.
    tokens: Tensor  # [sequences, 1, length, 1], the token at each place
    real: Tensor  # [sequences * heads, length, 1], 1 or 0
    padding: Tensor  # [sequences * heads, 1, length], 0 or _MASKED


@dataclass
class _Layout:
    groups: list[_Group]
    size: int  # Padded rows. One more, of zeros, serves the tokens that are in no sequence.
    from_qkv: Tensor
    from_out: Tensor
    to_qkv: Tensor
    to_out: Tensor


def _group_sizes(lengths: list[int], heads: int) -> list[tuple[int, int]]:
    """The cheapest split of `lengths`, shortest first, into (sequences, padded length)."""
    counts = sorted(
        Counter(cdiv(n, s) * s for n in lengths for s in [4 if n <= _SHORT else 32]).items()
    )
    best: list[tuple[int, list[tuple[int, int]]]] = [(0, [])]
    for end, (length, _) in enumerate(counts):
        options, members = [], 0
        for begin in range(end, -1, -1):
            members += counts[begin][1]
            cost = best[begin][0] + _GROUP_COST + members * heads * length * (length + _ROW_COST)
            options.append((cost, begin, members))
        cost, begin, members = min(options)
        best.append((cost, [*best[begin][1], (members, length)]))
    sizes = []
    for members, length in best[-1][1]:
        most = max(_MAX_SCORES // (heads * length * length), 1)
        sizes += [(min(most, members - done), length) for done in range(0, members, most)]
    return sizes


@lru_cache(maxsize=2)  # Every layer of an encoder asks for the same one.
def _layout(
    sizes: tuple[int, ...], tokens: int, heads: int, device: torch.device, dtype: torch.dtype
) -> _Layout:
    unsorted = torch.tensor(sizes, dtype=torch.int64, device=device)
    lengths, order = unsorted.sort(stable=True)
    starts, lengths = (unsorted.cumsum(0) - unsorted)[order][lengths > 0], lengths[lengths > 0]
    head = torch.arange(heads, device=device)[:, None]
    groups, sources, reals, size, done = [], [starts[:0]], [starts[:0].bool()], 0, 0
    for count, length in _group_sizes(lengths.tolist(), heads):
        members, done = slice(done, done + count), done + count
        place = torch.arange(length, device=device)
        real = place < lengths[members, None]
        token = starts[members, None] + place * real  # Padding repeats the first token.
        products = dtype if dtype == torch.bfloat16 and length > _SHORT else torch.float32
        real = real.repeat_interleave(heads, 0)
        sources.append((token[:, None] * heads + head).flatten())
        reals.append(real.flatten())
        rows, padding = slice(size, size + real.numel()), (~real[:, None]).to(products) * _MASKED
        groups.append(
            _Group(
                rows,
                length,
                products,
                token[:, None, :, None],
                real[:, :, None].to(products),
                padding,
            )
        )
        size = rows.stop
    from_out, real = torch.cat(sources), torch.cat(reals)
    to_out = from_out.new_full((tokens * heads,), size)
    to_out[from_out[real]] = real.nonzero()[:, 0]
    part = torch.arange(3, device=device)[:, None]
    from_qkv = from_out + from_out // heads * (2 * heads) + part * heads
    to_qkv = to_out.view(tokens, 1, heads) + part * (size + 1)
    return _Layout(groups, size, from_qkv.flatten(), from_out, to_qkv.flatten(), to_out)


def _layout_for(qkv: Tensor, offsets: Tensor) -> _Layout:
    tokens, _, heads, _ = qkv.shape
    return _layout(tuple(sequence_lengths(offsets, tokens)), tokens, heads, qkv.device, qkv.dtype)


def _tiles(length: int, window: int | None) -> list[Tile]:
    reach = length if window is None else window
    step = _TILE if length > min(2 * (reach + _TILE), _LONG) else length
    return [
        (slice(n, min(n + step, length)), slice(max(n - reach, 0), min(n + step + reach, length)))
        for n in range(0, length, step)
    ]


@lru_cache(maxsize=64)
def _band(
    rows: int, columns: int, shift: int, window: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """0 within the window and -inf outside it, for a tile whose first query is key `shift`."""
    distance = torch.arange(shift, shift + rows, device=device)[:, None] - torch.arange(
        columns, device=device
    )
    return (distance.abs() <= window).to(dtype).log()


@dataclass
class _Softmax:
    """How a tile's queries and keys become its probabilities, before and after dropout."""

    heads: int
    keys: Tensor | None
    site: int
    p: float
    window: int | None

    def __call__(self, group: _Group, tile: Tile, q: Tensor, k: Tensor) -> list[Tensor]:
        (rows, columns), dtype = tile, q.dtype
        padding = group.padding[:, :, columns]
        scores = torch.baddbmm(padding, q[:, rows], k[:, columns].mT, alpha=q.shape[2] ** -0.5)
        if self.window is not None and self.window < group.length - 1:
            scores += _band(
                *scores.shape[1:], rows.start - columns.start, self.window, dtype, q.device
            )
        probabilities = torch.softmax(scores, 2, out=scores)
        if self.keys is None:
            return [probabilities, probabilities]
        hashes = column_keys(self.site, power_of_two(group.length) * self.heads, q.device)
        hashes = hashes.view(-1, self.heads)[columns].T.contiguous()[:, None]
        keep = keep_mask(self.keys[group.tokens[:, :, rows]], hashes, self.p, dtype)
        return [probabilities, keep.view_as(scores).mul_(probabilities)]


def _product(a: Tensor, b: Tensor, scale: float) -> Tensor:
    return torch.baddbmm(a.new_empty(()), a, b, beta=0, alpha=scale)


def _padded(qkv: Tensor, layout: _Layout) -> list[Tensor]:
    """Each group's q, k and v, as [3, sequences * heads, length, dim]."""
    dim = qkv.shape[3]
    rows = qkv.view(-1, dim).index_select(0, layout.from_qkv).view(3, layout.size, dim)
    return [rows[:, g.rows].unflatten(1, (-1, g.length)).to(g.dtype) for g in layout.groups]


def forward(
    qkv: Tensor,
    offsets: Tensor,
    keys: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
    site: int,
    p: float,
    window: int | None,
) -> None:
    _, _, heads, dim = qkv.shape
    layout, softmax = _layout_for(qkv, offsets), _Softmax(heads, keys, site, p, window)
    padded = qkv.new_empty(layout.size + 1, dim)
    padded[-1] = 0
    for group, (q, k, v) in zip(layout.groups, _padded(qkv, layout), strict=True):
        for rows, columns in _tiles(group.length, window):
            _, dropped = softmax(group, (rows, columns), q, k)
            padded[group.rows].view_as(q)[:, rows] = _product(dropped, v[:, columns], 1 / (1 - p))
    torch.index_select(padded, 0, layout.to_out, out=out.view(-1, dim))


def backward(
    qkv: Tensor,
    offsets: Tensor,
    keys: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
    upstream: Tensor,
    d_qkv: Tensor,
    partial: Tensor | None,
    site: int,
    p: float,
    window: int | None,
) -> None:
    _, _, heads, dim = qkv.shape
    layout, softmax = _layout_for(qkv, offsets), _Softmax(heads, keys, site, p, window)
    padded = upstream.view(-1, dim).index_select(0, layout.from_out)
    grads = upstream.new_empty(3, layout.size + 1, dim)
    grads[:, -1] = 0
    gain = 1 / (1 - p)
    for group, (q, k, v) in zip(layout.groups, _padded(qkv, layout), strict=True):
        g = padded[group.rows].view_as(q).to(q.dtype).mul_(group.real)
        tiles, target = _tiles(group.length, window), grads[:, group.rows].unflatten(1, q.shape[:2])
        # Where several tiles share a key, its gradients are added up in fp32.
        sums = q.new_zeros(2, *q.shape, dtype=torch.float32) if len(tiles) > 1 else None
        for rows, columns in tiles:
            probabilities, dropped = softmax(group, (rows, columns), q, k)
            ds = torch.bmm(g[:, rows], v[:, columns].mT).mul_(dropped)
            ds.addcmul_(probabilities, ds.sum(2, keepdim=True), value=-1)
            target[0, :, rows] = _product(ds, k[:, columns], gain * dim**-0.5)
            dk = _product(ds.mT, q[:, rows], gain * dim**-0.5)
            dv = _product(dropped.mT, g[:, rows], gain)
            if sums is None:
                target[1], target[2] = dk, dv
            else:
                sums[0, :, columns].add_(dk)
                sums[1, :, columns].add_(dv)
        if sums is not None:
            target[1:] = sums
    torch.index_select(grads.view(-1, dim), 0, layout.to_qkv, out=d_qkv.view(-1, dim))
    if partial is not None:
        partial[0] = column_sums(d_qkv[:, ::2].flatten(1))
