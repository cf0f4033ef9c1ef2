"""The sentence phase (section 3.2): a query finds its sentence among the batch, then among hard
negatives too."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config.settings import Say
from ..data.corpus.corpus import Corpus
from ..data.draws import dropout_keys
from ..data.ragged import Ragged, padded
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
    ids: np.ndarray  # The sentence behind each positive and each negative.


class _ThroughTheWholeBatch(torch.autograd.Function):
    """Leaves a pass's vectors among the whole batch's, and later takes their gradients from there."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, places: Tensor, shared: Tensor) -> Tensor:
        ctx.places, (embeddings, ctx.gradients) = places, shared
        embeddings.index_copy_(0, places, vectors)
        return vectors.new_zeros(1)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gradients.index_select(0, ctx.places), None, None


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
        # The whole batch's embeddings and their gradients. Filler sequences share the last row.
        rows = settings.training.batch_size * (2 + settings.negatives * bool(hard)) + 1
        self._shared = torch.zeros(2, rows, self.model.width, device=backend.device)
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

    def state_to_carry_on(self) -> dict[str, Tensor]:
        """No negatives were mined for the steps past the end."""
        if self.windows:
            self.windows.start_afresh()
        return {}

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
        passes, spare = [], self._shared.shape[1] - 1
        for rows in backend.micro_batches(sequences.lengths):
            batch = backend.pack(sequences.take(rows), self.model)
            passes.append(batch | {"places": padded(rows, len(batch["first"]), spare)})
        return ContrastStep(passes, sequences.tokens, ids)

    def embed(self, batch: Batch) -> Tensor:
        vectors = self.model.pooled(batch, self.backend.dtype).float()
        return _ThroughTheWholeBatch.apply(vectors, batch["places"], self._shared)

    def loss(self, batch: Batch) -> Tensor:
        """This rank's share of it. It leaves each embedding's gradient in `_shared`."""
        count, (embeddings, gradients) = self._sequences(batch["ids"]), self._shared
        with torch.enable_grad():
            whole = embeddings[:count].clone().requires_grad_()
            loss = contrastive_loss(whole, batch["ids"], self.settings)
            (gradient,) = torch.autograd.grad(loss, whole)
        gradients[:count] = gradient
        return loss.detach()[None] / self.backend.ranks.size

    def _sequences(self, ids: Tensor | np.ndarray) -> int:
        return self.settings.training.batch_size + len(ids)

    def train(self, step: ContrastStep) -> Tensor:  # type: ignore[override]
        """The loss sees the whole batch, however many passes and ranks that is spread over.

        Its gradient for each embedding is cached, and every pass but the last runs again to use it.
        """
        earlier, last = step.passes[:-1], step.passes[-1:]
        if self.backend.ranks.size > 1:  # Each rank fills its own rows, so their sum is the whole.
            self._shared[0].zero_()
        with nvtx_range("forward"):
            for arrays in earlier:
                self.graphs.run(self.embed, arrays)
        backward = self.graphs.forward(self.embed, last[0])[1] if last else None
        with nvtx_range("forward"):
            self.backend.ranks.sum(self._shared[0, : self._sequences(step.ids)])
            loss = self.graphs.run(self.loss, {"ids": step.ids})
        if backward:
            backward(self._loss_only)
        for arrays in earlier:
            self.graphs.forward(self.embed, arrays)[1](self._loss_only)
        return loss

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
