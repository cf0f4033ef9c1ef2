"""Random draws keyed by seed, step and purpose, so that any step can be rebuilt by itself."""

from __future__ import annotations

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):  # A stored run depends on these numbers.
    ORDER = 0
    SAMPLE = 1
    MASK = 2
    REPLACE = 3
    DROPOUT = 4
    SPLIT = 6
    WORDS = 7


def random_stream(seed: int, step: int, purpose: Purpose) -> np.random.Generator:
    return np.random.default_rng([int(purpose), step, seed])


def dropout_keys(seed: int, step: int, count: int) -> np.ndarray:
    return random_stream(seed, step, Purpose.DROPOUT).integers(-(2**31), 2**31, count, np.int32)


def permuted(places: np.ndarray, size: int, draws: np.random.Generator) -> np.ndarray:
    """What a random order of `range(size)` holds at `places`, without building that order.

    A Feistel network permutes the next power of four, and a value past `size` goes through again.
    """
    half = max((size - 1).bit_length() + 1, 2) // 2
    low = (1 << half) - 1
    keys = draws.integers(2**63, size=6, dtype=np.uint64)
    values = places.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & low
        for key in keys:
            mixed = (right + key) * 0x9E3779B97F4A7C15
            left, right = (
                right,
                left ^ ((mixed ^ (mixed >> 32)) * 0xD6E8FEB86659FD93 >> (64 - half)),
            )
        values[pending] = left << half | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


class Order:
    """Rows of `range(size)` without end, in a fresh random order for each pass."""

    _BLOCK = 16_384

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed
        self._start, self._rows = 0, np.empty(0, np.int64)

    def take(self, start: int, count: int) -> np.ndarray:
        if not self._start <= start <= self._start + len(self._rows) - count:
            ahead = max(count, min(self._BLOCK, self._size))
            passes, places = np.divmod(np.arange(start, start + ahead), self._size)
            parts = [
                permuted(
                    places[passes == n], self._size, random_stream(self._seed, n, Purpose.ORDER)
                )
                for n in range(passes[0], passes[-1] + 1)
            ]
            self._start, self._rows = start, np.concatenate(parts)
        return self._rows[start - self._start :][:count]
