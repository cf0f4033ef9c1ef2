"""The Bi-LSTM baselines, with and without attention. Padding reaches neither.

Each direction is a one-way LSTM over sequences that start together, so whatever follows a
sequence's end can't reach its states. Time is cut into chunks, and a chunk leaves out the
sequences that have ended.
"""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.ragged import Arrays, Ragged, padded, spans
from .encoder import dropped
from .layers import Batch, Dense, Table, as_dtype

EMBEDDING, WIDTH, LAYERS, DROPOUT = 128, 256, 2, 0.1
_CHUNK = 12  # Steps. Shorter chunks waste less on ended sequences, but each call has a set-up cost.
_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")

# cuDNN gathers the weights on each call. They live in the optimizer's buffer, and they are small.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


def time_major(texts: Ragged, tokens: int, sequences: int, one_chunk: bool) -> Arrays:
    """What the model needs beside the packed batch.

    `chunk*` [2, steps, sequences] is the token that each direction reads, and `slots` [2, tokens]
    is where its state comes out. `grid` [sequences, longest] is the same tokens by sequence.
    """
    order, longest = np.argsort(-texts.lengths, kind="stable"), int(texts.lengths.max())
    lengths, starts = (
        padded(texts.lengths[order], sequences),
        padded(texts.starts[order], sequences),
    )
    steps = -(-longest // 16) * 16 if one_chunk else _CHUNK
    batch: Arrays = {}
    slots, done = np.zeros((2, tokens), np.int64), 0
    for first in range(0, longest, steps):
        active = (
            sequences if one_chunk else min(-(-int((lengths > first).sum()) // 4) * 4, sequences)
        )
        time = np.arange(first, first + steps)[:, None]
        real = time < lengths[:active]
        chunk = (
            starts[:active] + np.stack(np.broadcast_arrays(time, lengths[:active] - 1 - time))
        ) * real
        for direction in range(2):
            slots[direction, chunk[direction][real]] = done + np.flatnonzero(real)
        batch[f"chunk{len(batch)}"], done = chunk, done + real.size
    inside = np.arange(steps * len(batch)) < padded(texts.lengths, sequences)[:, None]
    grid = np.zeros(inside.shape, np.int64)
    grid[inside] = spans(texts.starts, texts.lengths)
    last = padded(texts.starts + texts.lengths - 1, sequences)
    return batch | {"slots": slots, "grid": grid, "inside": inside, "last": last}


class BiLSTM(nn.Module):
    def __init__(
        self, vocabulary: int, classes: int, attention: bool, dropout: float = DROPOUT
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.words = Table(vocabulary, EMBEDDING)
        self.lstm = nn.LSTM(EMBEDDING, WIDTH, LAYERS, bidirectional=True)  # Holds the weights only.
        self.score = nn.Linear(2 * WIDTH, 1, bias=False) if attention else None
        self.dense, self.out = Dense(2 * WIDTH, WIDTH), Dense(WIDTH, classes)

    def initialise(self, seed: int) -> None:
        """PyTorch's start for each kind of layer, but with small embeddings, which learn sooner."""
        draws = torch.Generator().manual_seed(seed)
        for name, weight in self.named_parameters():
            bound = 0.1 if name == "words.weight" else WIDTH**-0.5
            weight.detach().uniform_(-bound, bound, generator=draws)

    def _direction(self, x: Tensor, batch: Batch, layer: int, direction: int) -> Tensor:
        suffix = f"_l{layer}" + "_reverse" * direction
        weights = [as_dtype(getattr(self.lstm, name + suffix), x.dtype) for name in _WEIGHTS]
        chunks = [chunk[direction] for name, chunk in batch.items() if name.startswith("chunk")]
        read = x.index_select(0, torch.cat([chunk.flatten() for chunk in chunks]))
        state: Any = [x.new_zeros(1, chunks[0].shape[1], WIDTH)] * 2
        outputs = []
        for chunk, rows in zip(
            chunks, read.split([chunk.numel() for chunk in chunks]), strict=True
        ):
            state = [part[:, : chunk.shape[1]] for part in state]
            learning = torch.is_grad_enabled()
            output, *state = torch.lstm(
                rows.unflatten(0, chunk.shape), state, weights, True, 1, 0.0, learning, False, False
            )
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs).index_select(0, batch["slots"][direction])

    def pool(self, batch: Batch, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """One vector a text, and with attention each token's weight [sequences, longest]."""
        x = self.words(batch["ids"]).to(dtype)
        for layer in range(LAYERS):
            x = dropped(x, self.dropout, batch.get("keys"), layer) if layer else x
            x = torch.cat(
                [self._direction(x, batch, layer, direction) for direction in range(2)], 1
            )
        x = x.float()
        if self.score is None:
            return torch.cat([x[batch["last"], :WIDTH], x[batch["first"], WIDTH:]], 1), None
        grid = batch["grid"]
        weights = self.score(x)[:, 0][grid].masked_fill(~batch["inside"], -1e30).softmax(1)
        return (weights[:, None] @ x.index_select(0, grid.flatten()).unflatten(0, grid.shape))[
            :, 0
        ], weights

    def forward(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        return self.out(self.dense(self.pool(batch, dtype)[0]).relu())
