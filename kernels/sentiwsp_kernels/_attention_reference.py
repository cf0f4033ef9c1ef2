"""Variable-length attention in PyTorch: sequences of like length are padded and batched together.

A group of long sequences is worked through a tile of queries at a time. With a window, a tile meets
only the keys that it can reach.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from operator import itemgetter

import torch
from torch import Tensor

from ._backend import cdiv, power_of_two
from .dropout import column_keys, keep_mask

_GROUP_COST = 20_000  # What one more group's calls cost, in scores.
_ROW_COST = 32  # What moving one padded row costs, in scores.
_MAX_SCORES = 2**21  # In one group, so that its passes stay in cache.
_SHORT = 96  # Up to here fp32 products are as fast as bf16 ones, and need no set-up per shape.

_SHARED_ROW = 64  # Tokens.
_LONG = 1024  # Past this many keys a query, the backward pass computes the probabilities again.
_TILE = 128  # Queries.
_MASKED = -1e30  # Not -inf, since a padding row may have nothing but padding in its window.

# For each group: its q, k and v, and then each tile's probabilities before and after dropout.
Kept = list[Tensor]
Rows = tuple[
    Tensor, Tensor, Tensor
]  # For each cell: its token, whether it is real, and what it sees.
Tile = tuple[slice, slice]  # Queries, and the keys that they attend to.


@dataclass
class _Group:
    rows: slice  # Its part of the padded layout, which is [sequences, heads, length].
    length: int
    dtype: torch.dtype  # Of its products.
    tokens: Tensor  # [sequences, 1, length, 1], the token at each place
    real: Tensor  # [sequences * heads, length, 1], 1 or 0
    padding: Tensor  # [sequences * heads, 1 or length, length], 0 or _MASKED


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


def _padded_rows(starts: Tensor, lengths: Tensor, heads: int) -> Iterator[Rows]:
    """A row for each sequence, in groups of like length. `lengths` rises."""
    done = 0
    for count, length in _group_sizes(lengths.tolist(), heads):
        place = torch.arange(length, device=starts.device)
        real = place < lengths[done : done + count, None]
        # Padding repeats the first token.
        yield starts[done : done + count, None] + place * real, real, real[:, None]
        done += count


def _shared_rows(starts: Tensor, lengths: Tensor, heads: int) -> Iterator[Rows]:
    """Several short sequences in each row: the longest that is left, and then those that fit best."""
    left, tokens, owners = list(zip(lengths.tolist(), starts.tolist(), strict=True)), [], []
    while left:
        row: list[int] = []
        owner: list[int] = []
        while fitting := bisect_right(left, _SHARED_ROW - len(row), key=itemgetter(0)):
            length, start = left.pop(fitting - 1)
            row += range(start, start + length)
            owner += [start] * length
        tokens.append(row + row[:1] * (_SHARED_ROW - len(row)))
        owners.append(owner + [-1] * (_SHARED_ROW - len(row)))
    most = max(_MAX_SCORES // (heads * _SHARED_ROW**2), 1)
    for first in range(0, len(tokens), most):
        token, of = (starts.new_tensor(each[first : first + most]) for each in (tokens, owners))
        yield token, of >= 0, of[:, :, None] == of[:, None]


@lru_cache(maxsize=2)  # Every layer of an encoder asks for the same one.
def _layout(
    offsets: tuple[int, ...],
    tokens: int,
    heads: int,
    device: torch.device,
    dtype: torch.dtype,
    share_rows: bool,
) -> _Layout:
    bounds = torch.tensor(offsets, device=device)
    lengths, order = bounds.diff().sort(stable=True)
    if offsets[0] != 0 or offsets[-1] > tokens or (lengths < 0).any():
        raise ValueError(f"offsets must rise from 0 to at most {tokens}")
    starts, lengths = bounds[order][lengths > 0], lengths[lengths > 0]
    shared = int((lengths <= _SHARED_ROW).sum()) if share_rows else 0
    head = torch.arange(heads, device=device)[:, None]
    groups, sources, reals, size = [], [bounds[:0]], [bounds[:0].bool()], 0
    for token, real, seen in chain(
        _shared_rows(starts[:shared], lengths[:shared], heads),
        _padded_rows(starts[shared:], lengths[shared:], heads),
    ):
        length = token.shape[1]
        fast_in_bf16 = dtype == torch.bfloat16 and (length > _SHORT or share_rows)
        products = torch.bfloat16 if fast_in_bf16 else torch.float32
        real, seen = (each.repeat_interleave(heads, 0) for each in (real, seen))
        sources.append((token[:, None] * heads + head).flatten())
        reals.append(real.flatten())
        rows, padding = slice(size, size + real.numel()), (~seen).to(products) * _MASKED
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


def _layout_for(like: Tensor, offsets: Tensor, keys: Tensor | None, learning: bool) -> _Layout:
    """Short sequences share rows where that is faster: in bf16 training with no dropout to apply.

    Rows of one width take few calls and few set-ups, but they have twice the scores to mask.
    """
    share_rows = learning and keys is None and like.dtype == torch.bfloat16
    tokens, heads = len(like), like.shape[-2]
    return _layout(tuple(offsets.tolist()), tokens, heads, like.device, like.dtype, share_rows)


def _tiles(length: int, window: int | None) -> list[Tile]:
    reach = length if window is None else window
    step = _TILE if length > min(2 * (reach + _TILE), _LONG) else length
    return [
        (slice(n, min(n + step, length)), slice(max(n - reach, 0), min(n + step + reach, length)))
        for n in range(0, length, step)
    ]


def _is_kept(tile: Tile) -> bool:
    _, columns = tile
    return bool(columns.stop - columns.start <= _LONG)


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


def forward(
    qkv: Tensor,
    offsets: Tensor,
    keys: Tensor | None,
    site: int,
    p: float,
    window: int | None,
    keep: bool,
) -> tuple[Tensor, Kept]:
    tokens, _, heads, dim = qkv.shape
    layout = _layout_for(qkv, offsets, keys, keep)
    softmax = _Softmax(heads, keys, site, p, window)
    padded = qkv.reshape(-1, dim).index_select(0, layout.from_qkv).view(3, layout.size, dim)
    out, kept = qkv.new_empty(layout.size + 1, dim), []
    out[-1] = 0
    for group in layout.groups:
        parts = padded[:, group.rows].unflatten(1, (-1, group.length))
        q, k, v = parts.to(group.dtype)
        kept += [parts] if keep else []
        for rows, columns in _tiles(group.length, window):
            _, dropped = both = softmax(group, (rows, columns), q, k)
            out[group.rows].view_as(q)[:, rows] = _product(dropped, v[:, columns], 1 / (1 - p))
            kept += both if keep and _is_kept((rows, columns)) else []
    return out.index_select(0, layout.to_out).view(tokens, heads, dim), kept


def backward(
    upstream: Tensor,
    offsets: Tensor,
    keys: Tensor | None,
    site: int,
    p: float,
    window: int | None,
    kept: Kept,
) -> Tensor:
    tokens, heads, dim = upstream.shape
    layout = _layout_for(upstream, offsets, keys, True)
    softmax, stored = _Softmax(heads, keys, site, p, window), iter(kept)
    padded = upstream.reshape(-1, dim).index_select(0, layout.from_out)
    grads = upstream.new_empty(3, layout.size + 1, dim)
    grads[:, -1] = 0
    gain = 1 / (1 - p)
    for group in layout.groups:
        q, k, v = next(stored).to(group.dtype)
        g = padded[group.rows].view_as(q).to(q.dtype).mul_(group.real)
        tiles, target = _tiles(group.length, window), grads[:, group.rows].unflatten(1, q.shape[:2])
        # Where several tiles share a key, its gradients are added up in fp32.
        sums = q.new_zeros(2, *q.shape, dtype=torch.float32) if len(tiles) > 1 else None
        for tile in tiles:
            rows, columns = tile
            both = [next(stored), next(stored)] if _is_kept(tile) else softmax(group, tile, q, k)
            probabilities, dropped = both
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
    return grads.view(-1, dim).index_select(0, layout.to_qkv).view(tokens, 3, heads, dim)
