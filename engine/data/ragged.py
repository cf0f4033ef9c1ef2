"""Sequences laid end to end on the host, and how they become one batch for the encoder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

Arrays = dict[str, np.ndarray]
IGNORED = -100  # The label of a filler row, which the losses skip.


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`starts[0] .. starts[0] + lengths[0]`, then the next span, and so on."""
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())


def padded(values: np.ndarray, size: int, fill: int = 0) -> np.ndarray:
    result = np.full((size, *values.shape[1:]), fill, values.dtype)
    result[: len(values)] = values
    return result


@dataclass
class Ragged:
    lengths: np.ndarray  # [sequences]
    columns: Arrays  # each [tokens]

    @classmethod
    def of(cls, **columns: Sequence[Sequence[int]]) -> Ragged:
        lengths = np.array([len(row) for row in columns["ids"]], np.int64)
        return cls(lengths, {n: np.fromiter(chain(*rows), np.int32) for n, rows in columns.items()})

    @classmethod
    def join(cls, parts: Sequence[Ragged]) -> Ragged:
        columns = {n: np.concatenate([p.columns[n] for p in parts]) for n in parts[0].columns}
        return cls(np.concatenate([part.lengths for part in parts]), columns)

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    @cached_property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    def take(self, rows: np.ndarray) -> Ragged:
        at = spans(self.starts[rows], self.lengths[rows])
        return Ragged(
            self.lengths[rows], {name: values[at] for name, values in self.columns.items()}
        )

    def packed(self, round_tokens: Callable[[int], int], sequences: int | None = None) -> Arrays:
        """Every column with `positions`, `offsets` and each sequence's `first` token.

        Filler tokens, in no sequence, and empty sequences bring the counts to the sizes asked for.
        """
        size, count = round_tokens(self.tokens), sequences or len(self)
        positions = spans(np.zeros_like(self.lengths), self.lengths)
        batch = {
            n: padded(values, size)
            for n, values in (self.columns | {"positions": positions}).items()
        }
        offsets = padded(self.starts, count + 1, self.tokens).astype(np.int32)
        return batch | {"offsets": offsets, "first": padded(self.starts, count)}


def by_token_budget(lengths: np.ndarray, budget: int) -> list[np.ndarray]:
    """Rows in batches of at most `budget` tokens, with like lengths together.

    A row that is longer than the budget is a batch by itself.
    """
    order = np.argsort(lengths, kind="stable")
    before = np.concatenate([[0], lengths[order].cumsum()])  # Tokens before each row.
    batches, start = [], 0
    while start < len(order):
        end = max(int(before.searchsorted(before[start] + budget, "right")) - 1, start + 1)
        batches.append(order[start:end])
        start = end
    return batches


def length_groups(lengths: np.ndarray, most: int, cost: int = 0) -> list[np.ndarray]:
    """Rows in up to `most` groups of like length, cut so that padding each group wastes least.

    Each group also counts as `cost` padded tokens.
    """
    order = np.argsort(lengths, kind="stable")
    longest, counts = np.unique(lengths, return_counts=True)
    edges = np.concatenate([[0], counts.cumsum()])  # The places in `order` where a cut may be.
    members = edges[None, :] - edges[:, None]
    # [a, b] is the price of one group from edge a to edge b. From an edge to itself is no group.
    price = np.where(members > 0, members * np.concatenate([[0], longest]) + cost, np.inf)
    np.fill_diagonal(price, 0)
    best, starts = price[0], list[np.ndarray]()
    for _ in range(most - 1):
        totals = best[:, None] + price
        best, starts = totals.min(0), [totals.argmin(0), *starts]
    cuts = [len(edges) - 1]
    for start in starts:
        cuts.append(start[cuts[-1]])
    return [rows for rows in np.split(order, edges[cuts[::-1]]) if len(rows)]
