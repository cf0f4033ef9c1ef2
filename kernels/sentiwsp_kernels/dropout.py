"""Keyed dropout, the same in every implementation.

    keep[row, column] = int32(keys[row] * hash(site, column)) >= threshold(p)

Both factors are odd, so this is multiply-shift hashing, and the comparison reads the product's well
mixed high bits. A value costs one multiplication and no mask is stored. A row's mask follows from
its random 32-bit key alone, wherever the row sits in a batch. `site` tells apart the places in a
model that share the keys.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from ._arguments import check
from ._backend import Kernel, cdiv, jit, launch, row_tile, tl

MAX_SITES = 2048


def _hash_column(site: tl.tensor, column: tl.tensor) -> tl.tensor:
    x = (column + site * 1048576 + 1) * 0x2C9277B5
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x7FEB352D
    x = (x ^ ((x >> 15) & 0x1FFFF)) * 0x46CA68B5
    return (x ^ ((x >> 16) & 0xFFFF)) | 1


hash_column = jit(_hash_column)


@cache
def column_keys(site: int, count: int, device: torch.device) -> Tensor:
    return _hash_column(site, torch.arange(count, dtype=torch.int32, device=device))


def threshold(p: float) -> int:
    return max(int(p * 2**32) - 2**31, 1 - 2**31)


def keep_mask(keys: Tensor, columns: Tensor, p: float, dtype: torch.dtype) -> Tensor:
    """Ones and zeros. A bool mask would put the CPU on its slow mixed-dtype loops."""
    return ((keys | 1) * columns).ge_(threshold(p)).to(dtype)


def row_keys(
    p: float, keys: Tensor | None, site: int, shape: torch.Size, device: torch.device
) -> Tensor | None:
    """One key for each row of a batch of `shape`: the caller's, or fresh ones from torch's generator."""
    if not 0 <= p < 1:
        raise ValueError(f"dropout is {p}; expected at least 0 and below 1")
    if not 0 <= site < MAX_SITES:
        raise ValueError(f"site is {site}; expected 0 to {MAX_SITES - 1}")
    if p == 0:
        return None
    if keys is None:
        keys = torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32, device=device)
    check("keys", keys, shape, device, (torch.int32,))
    return keys.reshape(-1)


def keep_like(x: Tensor, keys: Tensor, site: int, p: float) -> Tensor:
    return keep_mask(keys[:, None], column_keys(site, x.shape[1], x.device), p, x.dtype)


def keyed_dropout(x: Tensor, p: float, keys: Tensor | None, site: int) -> Tensor:
    """Dropout on `x` [rows, width] in plain PyTorch, for places too small to need a kernel."""
    keys = row_keys(p, keys, site, x.shape[:1], x.device)
    return x if keys is None else x * keep_like(x, keys, site, p) / (1 - p)


@jit
def dropped(
    x: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    columns: tl.tensor,
    site: tl.tensor,
    cut: tl.tensor,
    gain: tl.tensor,
) -> tl.tensor:
    """Dropout on the tile `x` [rows, columns], unless `keys` is None."""
    if keys is not None:
        draws = (tl.load(keys + rows, inside, 0) | 1)[:, None] * hash_column(site, columns)[None, :]
        x = tl.where(draws >= cut, x * gain, 0.0)
    return x


@jit
def _kernel(
    x: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    site: tl.tensor,
    cut: tl.tensor,
    gain: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns, inside = tl.arange(0, COLUMNS), rows < count
    at, tile = (
        rows[:, None] * width + columns[None, :],
        inside[:, None] & (columns < width)[None, :],
    )
    v = tl.load(x + at, tile, 0.0).to(tl.float32)
    tl.store(out + at, dropped(v, keys, rows, inside, columns, site, cut, gain), tile)


def _triton(x: Tensor, keys: Tensor, out: Tensor, site: int, p: float) -> None:
    tile, mask = row_tile(x.shape[1], 2048), (site, threshold(p), 1 / (1 - p))
    launch(_kernel, (cdiv(len(x), tile["ROWS"]),), x, keys, out, *x.shape, *mask, **tile)


def _reference(x: Tensor, keys: Tensor, out: Tensor, site: int, p: float) -> None:
    out.copy_(keyed_dropout(x, p, keys, site))


# It is its own backward pass, and `out` may be `x`.
drop = Kernel(triton=_triton, numba="dropout.drop", reference=_reference)
