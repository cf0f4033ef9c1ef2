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

from ...config.topics import LONGEST
from ...data.ragged import Arrays, Ragged, padded, spans
from ...errors import UserError
from ..backbone import Backbone
from ..config import Config
from ..family import Family, Parts
from ..heads import Classifier, ClassifierHead
from ..layers import Batch, Dense, Embedding, as_dtype, dropout
from ..pooling import Pooling
from ..weights import Weights, stored_weights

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


class BiLSTM(Backbone):
    width = 2 * WIDTH

    def __init__(self, vocabulary: int, attention: bool, dropout: float = DROPOUT) -> None:
        super().__init__()
        self.dropout, self.weighs_tokens = dropout, attention
        self.words = Embedding(vocabulary, EMBEDDING)
        self.lstm = nn.LSTM(EMBEDDING, WIDTH, LAYERS, bidirectional=True)  # Holds the weights only.
        if attention:
            self.score = nn.Linear(2 * WIDTH, 1, bias=False)

    def extra_arrays(self, texts: Ragged, tokens: int, sequences: int, on_gpu: bool) -> Arrays:
        return time_major(texts, tokens, sequences, one_chunk=on_gpu)

    def _direction(self, x: Tensor, batch: Batch, layer: int, direction: int) -> Tensor:
        suffix = f"_l{layer}_reverse" if direction else f"_l{layer}"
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

    def forward(self, batch: Batch, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
        x = self.words(batch["ids"]).to(dtype)
        for layer in range(LAYERS):
            x = dropout(x, self.dropout, batch.get("keys"), layer) if layer else x
            x = torch.cat(
                [self._direction(x, batch, layer, direction) for direction in range(2)], 1
            )
        return x if rows is None else x[rows]

    def _attention(self, states: Tensor, batch: Batch) -> Tensor:
        scores = self.score(states)[:, 0][batch["grid"]]
        return scores.masked_fill(~batch["inside"], -1e30).softmax(1)

    def pooled(self, batch: Batch, dtype: torch.dtype, pooling: Pooling | None = None) -> Tensor:
        """The attention-weighted sum of the states, or else each direction's last state."""
        x, grid = self(batch, dtype).float(), batch["grid"]
        if not self.weighs_tokens:
            return torch.cat([x[batch["last"], :WIDTH], x[batch["first"], WIDTH:]], 1)
        weights = self._attention(x, batch)
        return (weights[:, None] @ x.index_select(0, grid.flatten()).unflatten(0, grid.shape))[:, 0]

    def token_weights(self, batch: Batch) -> Tensor:
        return self._attention(self(batch, torch.float32), batch)


def _same_name(ours: str) -> list[str]:
    return [ours]


def new_config(vocabulary: int, attention: bool) -> dict[str, Any]:
    return {"model_type": Lstm.model_types[0], "vocab_size": vocabulary, "attention": attention}


class Lstm(Family):
    model_types = ("sentiwsp-bilstm",)
    path = "Bi-LSTM"
    pretrains = in_transformers = False
    predicts_in_fp32 = True  # Rounding builds up along a text.
    adam_eps = 1e-8
    defaults = {"batch_size": 64, "lr": 1e-3, "warmup": 0.0, "weight_decay": 0.0}
    usual_epochs = 10
    width, layers, embedding = 2 * WIDTH, LAYERS, EMBEDDING
    positions = max_length = LONGEST
    usual_length = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if not {"vocab_size", "attention"} <= config.keys():
            raise UserError(f"The config.json of {config.name} does not describe a Bi-LSTM.")
        self.vocabulary = config.size("vocab_size")

    def backbone(self, site: int = 0) -> BiLSTM:
        rate = DROPOUT if self.config.dropout is None else self.config.dropout
        return BiLSTM(self.vocabulary, bool(self.config["attention"]), rate)

    def encoder(self, weights: Weights, seed: int, site: int = 0) -> Backbone:
        return self.classifier(weights, 1, seed).encoder

    def classifier(
        self, weights: Weights, outputs: int, seed: int, whole: bool = False
    ) -> Classifier:
        head = ClassifierHead(Dense(2 * WIDTH, WIDTH), torch.relu, outputs)
        model = Classifier(self.backbone(), head)
        # This is PyTorch's start for each kind of layer, but with small embeddings, which learn sooner.
        draws = torch.Generator().manual_seed(seed)
        for name, weight in model.named_parameters():
            bound = 0.1 if name == "encoder.words.weight" else WIDTH**-0.5
            weight.detach().uniform_(-bound, bound, generator=draws)
        if not weights.from_scratch:
            weights.fill(model.encoder, _same_name)
            weights.fill(head.dense, lambda leaf: [f"dense.{leaf}"])
            model.loaded_dense = True
        return model

    def output_layer_name(self) -> str:
        return "out"

    def stored(self, parts: Parts, untouched: dict[str, Tensor]) -> tuple[dict[str, Tensor], None]:
        encoder, head = (stored_weights(part, _same_name) for part in parts.values())
        return encoder | head, None
