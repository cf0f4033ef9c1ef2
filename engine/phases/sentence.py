"""The sentence phase (section 3.2): a query finds its sentence among the batch, then among hard
negatives too."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..config.settings import Say
from ..data.corpus.corpus import Corpus
from ..data.draws import dropout_keys
from ..data.ragged import Arrays, Ragged
from ..models.backbone import Backbone
from ..models.layers import Batch
from ..models.pretrained import Pretrained
from ..runtime.backend import Backend
from ..runtime.nvtx import nvtx_range
from ..runtime.optimizer import linear_schedule
from ..runtime.phase import Outcome, Phase, Step
from ..runtime.tracking import Metrics
from .contrast import contrastive_loss
from .pairs import Pairs
from .sentence_settings import SentenceSettings
from .windows import Windows

_INBATCH_WARMUP, _HARD_WARMUP = 500 / 2000, 500 / 8000


@dataclass
class ContrastStep(Step):
    places: Arrays  # `ids`, and `rows`: where this rank's sequences sit in the whole batch.
    sizes: list[int]  # Real sequences in each pass.


class SentencePhase(Phase):
    settings: SentenceSettings
    model: Backbone

    def __init__(
        self,
        settings: SentenceSettings,
        source: Pretrained,
        corpus: Corpus,
        backend: Backend,
        say: Say,
    ) -> None:
        super().__init__(settings, source, backend, say)
        warm_up, hard = settings.inbatch_steps, settings.training.steps
        self.steps, self.profile_from = warm_up + hard, warm_up + self.profile_from
        self.inputs, self.misfits = corpus.inputs() | self.inputs, corpus.misfits
        self.pairs = Pairs(settings, corpus, source.tokenizer.special("mask"))
        self.adopt(source.encoder(settings.run.seed))
        say(
            f"in-batch steps: {warm_up:,}, hard-negative steps: {hard:,}, refreshed every {settings.refresh_every:,}"
        )
        self.windows = None
        if hard:
            snapshot = source.family.backbone()
            self.windows = Windows(settings, self.pairs, self.model, snapshot, backend, say)

    def lr(self, step: int) -> float:
        """Each of the two stages has a schedule of its own."""
        training, steps, warmup = (
            self.settings.training,
            self.settings.inbatch_steps,
            _INBATCH_WARMUP,
        )
        if step >= steps:
            step, steps, warmup = step - steps, training.steps, _HARD_WARMUP
        if training.warmup is not None:
            warmup = training.warmup
        return training.lr * linear_schedule(step, steps, warmup)

    def before(self, step: int) -> Metrics:
        if self.windows is None or step < self.settings.inbatch_steps:
            return {}
        with nvtx_range("refresh"):
            return self.windows.before(step)

    def sequences(self, step: int) -> tuple[Ragged, np.ndarray]:
        """Queries, positives and negatives in one batch, and the sentence behind the last two."""
        ids = self.pairs.rows(step)
        if self.windows and step >= self.settings.inbatch_steps:
            ids = np.concatenate([ids, self.windows.negatives(step).ravel()])
        return Ragged.join([self.pairs.queries(step), self.pairs.sentences(ids)]), ids

    def batch(self, step: int) -> ContrastStep:
        (sequences, ids), backend = self.sequences(step), self.backend
        sequences.columns["keys"] = dropout_keys(self.settings.run.seed, step, sequences.tokens)
        parts = backend.micro_batches(sequences.lengths)
        passes = [backend.pack(sequences.take(rows), self.model) for rows in parts]
        places = {"ids": ids, "rows": np.concatenate([ids[:0], *parts])}
        return ContrastStep(passes, sequences.tokens, places, [len(rows) for rows in parts])

    def embed(self, batch: Batch) -> Tensor:
        return self.model.pooled(batch, self.backend.dtype).float()

    def train(self, step: ContrastStep) -> Tensor:  # type: ignore[override]
        """The loss sees the whole batch, however many passes and ranks that is spread over.

        Its gradient for each embedding is cached, and every pass but the last runs again to use it.
        """
        places, ranks = self.backend.put(step.places), self.backend.ranks
        rows = places["rows"].split(step.sizes)
        shape = self.settings.training.batch_size + len(places["ids"]), self.model.width
        embeddings = torch.zeros(shape, device=self.backend.device)
        for number, arrays in enumerate(step.passes):
            if number < len(step.passes) - 1:
                with nvtx_range("forward"):
                    states = self.graphs.run(self.embed, arrays)
            else:
                states, backward = self.graphs.forward(self.embed, arrays)
            embeddings[rows[number]] = states[: step.sizes[number]]
        with nvtx_range("forward"):
            loss = contrastive_loss(
                ranks.sum(embeddings).requires_grad_(), places["ids"], self.settings
            )
            (cached,) = torch.autograd.grad(loss, embeddings)
        for number in reversed(range(len(step.passes))):
            if number < len(step.passes) - 1:
                states, backward = self.graphs.forward(self.embed, step.passes[number])
            upstream = torch.zeros_like(states)
            upstream[: step.sizes[number]] = cached[rows[number]]
            backward(upstream)
        return loss.detach()[None] / ranks.size

    def state(self) -> dict[str, Tensor]:
        return self.windows.state() if self.windows else {}

    def finish(self) -> Outcome:
        size, (sequences, _) = self.settings.training.batch_size, self.sequences(self.steps - 1)
        ids = np.split(sequences.columns["ids"], sequences.starts[1:])
        tokenizer = self.source.tokenizer
        texts = ["".join(tokenizer.pieces(tokenizer.unframed(row.tolist()))) for row in ids]
        each = len(texts) // size - 2
        shown = [
            (texts[n], texts[size + n], texts[2 * size + n * each :][:each])
            for n in range(min(size, 4))
        ]
        return Outcome({"sentences": len(self.pairs.corpus)}, {"queries": shown})

    def export(self, folder: Path) -> None:
        self.source.export(folder / "model", {"encoder": self.model}, pooling=self.model.pooling)
