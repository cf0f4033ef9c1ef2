"""Training steps as one would write them on `transformers`.

Tuned stock has bf16 autocast, SDPA, padding to the longest, the generator's head on masked
positions only and fused AdamW. The authors' recipe has fp32, padding to 128 and logits for every
position.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    ElectraForMaskedLM,
    ElectraForPreTraining,
)

from engine.data.ragged import Arrays, Ragged
from engine.runtime.backend import Backend

from .measure import Build, Runner

Batch = dict[str, Tensor]
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def pad(sequences: Ragged, length: int | None = None) -> Arrays:
    real = np.arange(length or sequences.lengths.max()) < sequences.lengths[:, None]
    batch = {"real": real}
    for name, values in sequences.columns.items():
        batch[name] = np.zeros(real.shape, np.int64 if values.dtype.kind == "i" else values.dtype)
        batch[name][real] = values
    return batch


def autocast(backend: Backend, on: bool = True) -> torch.autocast:
    enabled = on and backend.dtype != torch.float32
    return torch.autocast(backend.device.type, torch.bfloat16, enabled=enabled)


def multinomial(logits: Tensor) -> Tensor:
    return torch.multinomial(logits.detach().float().softmax(-1), 1)[:, 0]


class Word(nn.Module):
    watched = "discriminator.electra.embeddings.LayerNorm.weight"

    def __init__(self, folder: Path, every_position: bool = False) -> None:
        super().__init__()
        self.generator = ElectraForMaskedLM.from_pretrained(folder / "generator")
        self.discriminator = ElectraForPreTraining.from_pretrained(folder / "model")
        self.discriminator.electra.embeddings = self.generator.electra.embeddings
        self.every_position = every_position

    def forward(self, batch: Batch) -> Tensor:
        generator, chosen, original = self.generator, batch["chosen"], batch["original"]
        states = generator.electra(batch["ids"], batch["real"]).last_hidden_state
        states = states if self.every_position else states[chosen]
        logits = generator.generator_lm_head(generator.generator_predictions(states))
        logits = logits[chosen] if self.every_position else logits
        samples = multinomial(logits) if self.training else torch.zeros_like(original[chosen])
        corrupted = original.masked_scatter(chosen, samples)
        found = self.discriminator(corrupted, batch["real"], labels=corrupted != original)
        return F.cross_entropy(logits, original[chosen]) + 50 * found.loss


class Sentence(nn.Module):
    """Queries, positives and negatives go through together, padded to the longest of them."""

    watched = "encoder.embeddings.LayerNorm.weight"

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(folder)

    def forward(self, batch: Batch) -> Tensor:
        states = self.encoder(batch["ids"], batch["real"]).last_hidden_state[:, 0]
        vectors, ids = F.normalize(states.float()), batch["sentences"]
        size = len(vectors) - len(ids)
        own = torch.arange(size, device=ids.device)
        repeats = (ids[:size, None] == ids).fill_diagonal_(False)
        scores = (vectors[:size] @ vectors[size:].T / 0.05).masked_fill(repeats, -torch.inf)
        return F.cross_entropy(scores, own)


class Classifier(nn.Module):
    watched = "model.electra.embeddings.LayerNorm.weight"

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(folder)

    def forward(self, batch: Batch) -> Tensor:
        return self.model(batch["ids"], batch["real"], labels=batch["labels"]).loss


@dataclass
class Data:
    checked: Arrays
    batches: Sequence[Arrays]
    tokens: float | None = None  # To credit a round with, if not the batches' own.


def _compile(model: nn.Module, backend: Backend) -> None:
    """Whole encoders on a GPU. On a CPU, one layer's code serves each, and builds far sooner."""
    kind = "ElectraModel" if backend.on_gpu else "ElectraLayer"
    for part in model.modules():
        if type(part).__name__ == kind:
            part.compile()


def trainer(
    make: Callable[[], Any],
    data: Data,
    backend: Backend,
    tuned: bool = True,
    compiled: bool = False,
) -> Runner:
    model = make().to(backend.device).eval()
    loss = model(backend.put(data.checked))
    evidence = [loss.detach(), *torch.autograd.grad(loss, model.get_parameter(model.watched))]
    model.train()
    if compiled:
        _compile(model, backend)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, eps=1e-6, fused=tuned or None)
    batches = [backend.put(batch) for batch in data.batches]

    def work() -> None:
        for batch in batches:
            with autocast(backend, tuned):
                loss = model(batch)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return Runner(work, data.tokens or sum(int(b["real"].sum()) for b in data.batches), evidence)


def tuned(make: Callable[[], Any], data: Data, compiles: bool) -> dict[str, Build]:
    eager = partial(trainer, make, data)
    compiled = {"tuned stock, compiled": partial(eager, compiled=True)} if compiles else {}
    return {"tuned stock": eager, **compiled}


def like_lengths(lengths: np.ndarray, size: int, count: int) -> list[np.ndarray]:
    """`count` batches, spread over those that sorting by length makes, as `group_by_length` does."""
    batches = np.argsort(lengths).reshape(-1, size)
    return [batches[(2 * n + 1) * len(batches) // (2 * count)] for n in range(count)]
