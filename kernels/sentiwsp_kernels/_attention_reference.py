"""Variable-length attention in PyTorch: sequences of like length are padded and batched together."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from ._backend import cdiv, power_of_two
from .dropout import column_keys, keep_mask

_GROUP_COST = 20_000  # What one more group's calls cost, in scores.
_ROW_COST = 32  # What moving one padded row costs, in scores.
_MAX_SCORES = 2**21  # In one group, so that its passes stay in cache.
_SHORT = 96  # Up to here fp32 products are as fast as bf16 ones, and need no set-up per shape.

Kept = list[Tensor]  # For each group: its q, k and v, its probabilities, and those after dropout.


@dataclass
class _Group:
    rows: slice  # Its part of the padded layout, which is [sequences, heads, length].
    length: int
    tokens: Tensor  # [sequences, 1, length, 1], the token at each place
    real: Tensor  # [sequences * heads, length, 1], 1 or 0
    padding: Tensor  # [sequences * heads, 1, length], 0 or -inf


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
def _layout(offsets: tuple[int, ...], tokens: int, heads: int, device: torch.device) -> _Layout:
    bounds = torch.tensor(offsets, device=device)
    lengths, order = bounds.diff().sort(stable=True)
    if offsets[0] != 0 or offsets[-1] > tokens or (lengths < 0).any():
        raise ValueError(f"offsets must rise from 0 to at most {tokens}")
    starts, lengths = bounds[order][lengths > 0], lengths[lengths > 0]
    head = torch.arange(heads, device=device)[:, None]
    groups, sources, reals, done, size = [], [bounds[:0]], [bounds[:0].bool()], 0, 0
    for count, length in _group_sizes(lengths.tolist(), heads):
        place = torch.arange(length, device=device)
        real = place < lengths[done : done + count, None, None]
        token = starts[done : done + count, None, None] + place * real  # Padding repeats the first.
        real = real.expand(count, heads, length).reshape(-1, length)
        sources.append((token * heads + head).flatten())
        reals.append(real.flatten())
        rows = slice(size, size + real.numel())
        ones = real.float()
        groups.append(_Group(rows, length, token[..., None], ones[:, :, None], ones.log()[:, None]))
        done, size = done + count, rows.stop
    from_out, real = torch.cat(sources), torch.cat(reals)
    to_out = from_out.new_full((tokens * heads,), size)
    to_out[from_out[real]] = real.nonzero()[:, 0]
    part = torch.arange(3, device=device)[:, None]
    from_qkv = from_out + from_out // heads * (2 * heads) + part * heads
    to_qkv = to_out.view(tokens, 1, heads) + part * (size + 1)
    return _Layout(groups, size, from_qkv.flatten(), from_out, to_qkv.flatten(), to_out)


def _dtype(group: _Group, qkv: Tensor) -> torch.dtype:
    fast_in_bf16 = group.length > _SHORT and qkv.dtype == torch.bfloat16
    return torch.bfloat16 if fast_in_bf16 else torch.float32


def forward(
    qkv: Tensor, offsets: Tensor, keys: Tensor | None, site: int, p: float, keep: bool
) -> tuple[Tensor, Kept]:
    tokens, _, heads, dim = qkv.shape
    layout = _layout(tuple(offsets.tolist()), tokens, heads, qkv.device)
    padded = qkv.reshape(-1, dim).index_select(0, layout.from_qkv).view(3, layout.size, dim)
    out, kept = qkv.new_empty(layout.size + 1, dim), []
    out[-1] = 0
    for group in layout.groups:
        dtype, length = _dtype(group, qkv), group.length
        parts = padded[:, group.rows].unflatten(1, (-1, length))
        q, k, v = parts.to(dtype)
        scores = torch.baddbmm(group.padding.to(dtype), q, k.mT, alpha=dim**-0.5)
        dropped = probabilities = torch.softmax(scores, 2, out=scores)
        if keys is not None:
            columns = column_keys(site, power_of_two(length) * heads, qkv.device)
            columns = columns.view(-1, heads)[:length].T.contiguous()[:, None]
            dropped = keep_mask(keys[group.tokens], columns, p, dtype).view_as(scores).mul_(scores)
        out[group.rows] = torch.baddbmm(v, dropped, v, beta=0, alpha=1 / (1 - p)).view(-1, dim)
        if keep:
            kept += [parts, probabilities, dropped]
    return out.index_select(0, layout.to_out).view(tokens, heads, dim), kept


def backward(upstream: Tensor, offsets: Tensor, kept: Kept, p: float) -> Tensor:
    tokens, heads, dim = upstream.shape
    layout = _layout(tuple(offsets.tolist()), tokens, heads, upstream.device)
    padded = upstream.reshape(-1, dim).index_select(0, layout.from_out)
    grads = upstream.new_empty(3, layout.size + 1, dim)
    grads[:, -1] = 0
    gain = 1 / (1 - p)
    for index, group in enumerate(layout.groups):
        parts, probabilities, dropped = kept[3 * index : 3 * index + 3]
        q, k, v = parts.to(dropped.dtype)
        g = padded[group.rows].view_as(q).to(q.dtype).mul_(group.real.to(q.dtype))
        ds = torch.bmm(g, v.mT).mul_(dropped)
        ds.addcmul_(probabilities, ds.sum(2, keepdim=True), value=-1)
        products = (ds, k, gain * dim**-0.5), (ds.mT, q, gain * dim**-0.5), (dropped.mT, g, gain)
        for grad, (a, b, alpha) in zip(grads[:, group.rows], products, strict=True):
            grad.copy_(torch.baddbmm(b, a, b, beta=0, alpha=alpha).view(-1, dim))
    return grads.view(-1, dim).index_select(0, layout.to_qkv).view(tokens, 3, heads, dim)
