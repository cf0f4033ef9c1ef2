"""The ways in which stock PyTorch can lay one batch of sequences out in rows.

A layout turns the sequences' lengths into one or more grids, numbered from 0. `tokens0`
[rows, width] says which token of the batch sits in each cell, `positions0` gives its position, and
`mask0` is the attention mask. `places` [tokens] is each token's cell, counted over all the grids.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from engine.data.ragged import Arrays, length_groups, padded, spans

Layout = Callable[[np.ndarray], Arrays]


def _grids(lengths: np.ndarray, starts: np.ndarray, shapes: list[tuple[int, int]]) -> Arrays:
    """Puts each sequence at its cell in `starts`. Cells that are left over repeat token 0."""
    places, sizes = spans(starts, lengths), [rows * width for rows, width in shapes]
    tokens, positions = np.zeros((2, sum(sizes)), np.int64)
    tokens[places], positions[places] = np.arange(len(places)), spans(0 * lengths, lengths)
    batch = {"places": places}
    for name, cells in (("tokens", tokens), ("positions", positions)):
        for number, part in enumerate(np.split(cells, np.cumsum(sizes)[:-1])):
            batch[f"{name}{number}"] = part.reshape(shapes[number])
    return batch


def _padded_groups(lengths: np.ndarray, groups: list[np.ndarray], width: int = 0) -> Arrays:
    shapes = [(len(rows), width or int(lengths[rows].max())) for rows in groups]
    starts, masks, done = np.zeros_like(lengths), {}, 0
    for number, (rows, (count, longest)) in enumerate(zip(groups, shapes, strict=True)):
        starts[rows], done = done + longest * np.arange(count), done + count * longest
        masks[f"mask{number}"] = np.arange(longest) < lengths[rows, None]
    return _grids(lengths, starts, shapes) | masks


def pad(lengths: np.ndarray, width: int = 0) -> Arrays:
    """One row a sequence, as long as the longest or as `width`."""
    return _padded_groups(lengths, [np.arange(len(lengths))], width)


def group(lengths: np.ndarray, count: int) -> Arrays:
    """Up to `count` groups of like length, each padded apart, cut where that leaves least padding."""
    return _padded_groups(lengths, length_groups(lengths, count))


def pack(lengths: np.ndarray, width: int) -> Arrays:
    """First-fit, longest first, into rows as long as the longest sequence or as `width`.

    The mask [rows, 1, width, width] is the one that `transformers` 5.27 derives from the positions.
    Earlier versions do not derive it, and handing it over spares the step that work.
    """
    width = min(max(width, int(lengths.max())), int(lengths.sum()))
    used, starts = np.zeros_like(lengths), np.zeros_like(lengths)
    for sequence in np.argsort(-lengths, kind="stable"):
        row = int(np.argmax(used + lengths[sequence] <= width))
        starts[sequence] = row * width + used[row]
        used[row] += lengths[sequence]
    batch = _grids(lengths, starts, [(int(np.count_nonzero(used)), width)])
    owner = np.full(batch["tokens0"].shape, -1)
    owner.flat[batch["places"]] = np.repeat(np.arange(len(lengths)), lengths)
    return batch | {"mask0": owner[:, None, :, None] == owner[:, None, None, :]}


def flat(lengths: np.ndarray, round_tokens: Callable[[int], int]) -> Arrays:
    """One row for a variable-length attention, in few shapes so that CUDA graphs can be reused.

    Filler tokens have places too, and make up sequences of their own in `offsets`, since flash
    attention leaves the output of any other token unwritten. The longest sequence must be known on
    the host, so it is carried as the size of `longest`.
    """
    tokens = int(lengths.sum())
    size, longest = round_tokens(tokens), -(-int(lengths.max()) // 128) * 128
    offsets = np.concatenate([[0], lengths.cumsum(), np.arange(tokens + longest, size, longest)])
    entries = len(lengths) + 2 + max(size // 8, 256) // longest  # Rounding adds no more than that.
    return _grids(lengths, offsets[: len(lengths)], [(1, size)]) | {
        "places": np.arange(size),
        "offsets": padded(offsets, entries, size).astype(np.int32),
        "longest": np.zeros(longest, bool),
    }
