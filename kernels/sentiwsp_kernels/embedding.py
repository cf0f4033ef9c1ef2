"""An embedding table's gradient, added up in the same order on every run.

    table[i] += sum of rows[n] over the n with ids[n] = i      table [V, H], ids [N], rows [N, H]

On a GPU `index_add_` uses atomics, whose order varies, so no two runs would have the same bits.
Here the ids are sorted, and the program at the start of each run of equal ids adds that run up.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ._backend import cdiv, form_for, jit, launch, tl

_ROWS, _COLUMNS = 16, 128


@jit
def _kernel(
    table: tl.tensor,
    sorted_ids: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    skip: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    start = tl.program_id(0)
    own = tl.load(sorted_ids + start)
    if (own != tl.load(sorted_ids + start - 1, start > 0, -1)) & (own != skip):
        columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        while tl.load(sorted_ids + start, start < count, -1) == own:
            places = start + tl.arange(0, ROWS)
            same = tl.load(sorted_ids + places, places < count, -1) == own
            at = tl.load(order + places, same, 0)[:, None] * width + columns[None, :]
            total += tl.load(rows + at, same[:, None] & (columns < width)[None, :], 0.0)
            start += ROWS
        target = table + own.to(tl.int64) * width + columns
        updated = tl.load(target, columns < width) + tl.sum(total, 0)
        tl.debug_barrier()  # Threads may share a column, so all read it before one writes.
        tl.store(target, updated, columns < width)


def add_rows(table: Tensor, ids: Tensor, rows: Tensor, skip: int | None = None) -> None:
    """Adds each of the fp32 `rows` to the row of `table` that its id names, unless that is `skip`."""
    if form_for(table.device) == "triton":
        count, width = rows.shape
        launch(
            _kernel,
            (count, cdiv(width, _COLUMNS)),
            table,
            *torch.sort(ids, stable=True),
            rows.contiguous(),
            count,
            width,
            -1 if skip is None else skip,
            ROWS=_ROWS,
            COLUMNS=_COLUMNS,
        )
        return
    if skip is not None:
        rows = rows * (ids != skip)[:, None].float()
    # Each device has one call whose order is fixed. On a GPU, it is the one that sorts.
    if table.is_cpu:
        table.index_add_(0, ids.long(), rows)
    else:
        table.index_put_((ids.long(),), rows, accumulate=True)
