"""A training step of the Bi-LSTM with attention, beside the article's: fp32, padded to 48."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine.models.bilstm import DROPOUT, EMBEDDING, LAYERS, WIDTH

from .. import ours, stock
from ..measure import ENGINE, Case
from ..workload import LENGTHS, Plan, Workload, on_host
from .finetune import labelled_batch


class Article(nn.Module):
    watched = "lstm.weight_ih_l0"

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.words = nn.Embedding(len(weights["words.weight"]), EMBEDDING)
        self.lstm = nn.LSTM(EMBEDDING, WIDTH, LAYERS, batch_first=True, bidirectional=True)
        self.score = nn.Linear(2 * WIDTH, 1, bias=False)
        self.dense, self.out = (
            nn.Linear(2 * WIDTH, WIDTH),
            nn.Linear(WIDTH, len(weights["out.bias"])),
        )
        self.load_state_dict(weights)

    def logits(self, ids: Tensor) -> Tensor:
        self.lstm.train().dropout = (
            DROPOUT * self.training
        )  # cuDNN differentiates only in training.
        states = self.lstm(self.words(ids))[0]
        return self.out(self.dense((self.score(states).softmax(1) * states).sum(1)).relu())

    def forward(self, batch: stock.Batch) -> Tensor:
        if self.training:
            return F.cross_entropy(self.logits(batch["ids"]), batch["labels"])
        # The article lets padding change the result, so the comparison gives it none.
        alone = [
            self.logits(ids[real][None])
            for ids, real in zip(batch["ids"], batch["real"], strict=True)
        ]
        return F.cross_entropy(torch.cat(alone), batch["labels"])


def _case(load: Workload, length: str, name: str) -> Case:
    flags, steps = ["--phase=finetune", "--model=bilstm-attention", load.labelled(length)], 4
    phase = on_host(flags)
    checked = labelled_batch(phase, phase.rows(0)[: ours.CHECKED])
    data = stock.Data(checked, [labelled_batch(phase, phase.rows(n), 48) for n in range(steps)])
    article = partial(stock.trainer, partial(Article, phase.model.state_dict()), data, tuned=False)
    engine = partial(ours.trainer, flags, steps, Article.watched)
    flops = 6 * sum(weight.numel() for weight in phase.model.lstm.parameters())
    return Case(name, "tokens", {ENGINE: engine, "the article's recipe": article}, flops, 1e-2)


def plan(load: Workload) -> Plan:
    for length in LENGTHS:
        yield f"{length}, batch 64", partial(_case, load, length)
