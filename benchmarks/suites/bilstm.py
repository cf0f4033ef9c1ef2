"""A training step of the Bi-LSTM with attention, beside `nn.LSTM`.

Only packed stock does the engine's maths. In the others padding reaches the LSTM, as it does in the
article, so they are compared with the engine on one text at a time.
"""

from __future__ import annotations

from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from engine.models.families.bilstm import DROPOUT, EMBEDDING, LAYERS, WIDTH

from .. import layouts, ours, stock
from ..best_stock import GROUPED, PACKED, Tuner
from ..measure import ENGINE, PADDED, Build, Case
from ..stock_models import Batch, over_grids
from ..workload import LENGTHS, Plan, Workload, on_host
from .finetune import labelled


@cache  # Packing needs them on the host, and stock gets its batches ready-made.
def _lengths(real: Tensor) -> Tensor:
    return real.sum(1).cpu()


class StockLSTM(nn.Module):
    watched = "lstm.weight_ih_l0"

    def __init__(self, weights: dict[str, Tensor], packed: bool = False) -> None:
        super().__init__()
        self.words = nn.Embedding(len(weights["words.weight"]), EMBEDDING)
        self.lstm = nn.LSTM(EMBEDDING, WIDTH, LAYERS, batch_first=True, bidirectional=True)
        self.score = nn.Linear(2 * WIDTH, 1, bias=False)
        self.dense = nn.Linear(2 * WIDTH, WIDTH)
        self.out = nn.Linear(WIDTH, len(weights["out.bias"]))
        self.load_state_dict(weights)
        self.packed = packed

    def _pool(self, ids: Tensor, real: Tensor) -> Tensor:
        words = self.words(ids)
        if self.packed:
            packed = pack_padded_sequence(words, _lengths(real), True, enforce_sorted=False)
            states = pad_packed_sequence(self.lstm(packed)[0], True)[0]
            scores = self.score(states).masked_fill(~real[:, :, None], -torch.inf)
        else:
            states = self.lstm(words)[0]
            scores = self.score(states)
        return (scores.softmax(1) * states).sum(1)

    def forward(self, batch: Batch) -> Tensor:
        self.lstm.train()  # cuDNN differentiates only in training mode.
        self.lstm.dropout = DROPOUT if self.training else 0.0

        def pool(tokens: Tensor, _: Tensor, real: Tensor) -> Tensor:
            ids = batch["ids"][tokens]
            if self.training or self.packed:
                return self._pool(ids, real)
            alone = zip(ids, real, strict=True)
            return torch.cat([self._pool(row[inside][None], inside) for row, inside in alone])

        logits = self.out(self.dense(over_grids(batch, pool)).relu())
        first_tokens = over_grids(batch, lambda tokens, *_: tokens[:, 0].contiguous())
        return F.cross_entropy(
            logits, batch["labels"][torch.searchsorted(batch["first"], first_tokens)]
        )


def _case(load: Workload, length: str, name: str) -> Case:
    flags, steps = ["--phase=finetune", "--model=bilstm-attention", load.labelled(length)], 4
    phase = on_host(flags)
    checked = labelled(phase, phase.rows(0)[: ours.CHECKED])
    data = stock.Data(checked, [labelled(phase, phase.rows(step)) for step in range(steps)])
    make = partial(StockLSTM, phase.model.encoder.state_dict() | phase.model.head.state_dict())
    tuner = Tuner(load, make, data)
    contenders: dict[str, Build] = {
        ENGINE: partial(ours.trainer, flags, steps, f"encoder.{StockLSTM.watched}"),
        PACKED: partial(stock.trainer, partial(make, packed=True), data),
        GROUPED: tuner.build(tuner.grouped()),
        PADDED: tuner.build({}),
        "the article's recipe": tuner.build(
            {
                "layout": partial(layouts.pad, width=phase.settings.training.max_length),
                "tuned": False,
            }
        ),
    }
    flops = 6 * sum(weight.numel() for weight in phase.model.encoder.lstm.parameters())
    return Case(name, "tokens", contenders, flops, 1e-2)


def plan(load: Workload) -> Plan:
    for length in LENGTHS:
        yield f"{length}, batch 64", partial(_case, load, length)
