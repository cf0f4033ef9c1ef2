"""Cuts a stream into lists of about one size, so that memory stays flat however long it is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator


def batched_by_size[T](
    items: Iterable[T], size_of: Callable[[T], int], limit: int
) -> Iterator[list[T]]:
    """A batch ends with the item that brings it to `limit`. The last batch may be empty."""
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= limit:
            yield batch
            batch, size = [], 0
    yield batch
