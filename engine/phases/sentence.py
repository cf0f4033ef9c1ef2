"""The sentence phase (section 3.2): a query finds its sentence among the batch, then among hard
negatives too."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..data.draws import dropout_keys
from ..data.ragged import Arrays, Ragged
from ..models.encoder import Encoder
from ..models.groups import parameter_groups
from ..models.layers import Batch
from ..models.pooling import Pooling
from ..models.pretrained import Pretrained
from ..presets import PRESETS, capped_steps
from ..runtime.backend import Backend
from ..runtime.marks import mark
from ..runtime.optimizer import linear_schedule
from ..runtime.phase import Outcome, Phase, Step
from ..runtime.tracking import Metrics
from ..settings import Settings
from .contrast import contrastive_loss
from .pairs import Pairs
from .windows import Windows

_INBATCH_WARMUP, _HARD_WARMUP = 500 / 2000, 500 / 8000


@dataclass
class ContrastStep(Step):
    places: Arrays  # `ids`, and `rows`: where this rank's sequences sit in the whole batch.
    sizes: list[int]  # Real sequences in each pass.


class SentencePhase(Phase):
    model: Encoder

    def __init__(
        self, settings: Settings, source: Pretrained, backend: Backend, say: Callable[[str], None]
    ) -> None:
        super().__init__(settings, backend, say)
        s, preset = settings, PRESETS[settings.preset]
        self.source, self.pairs = source, Pairs(s, source.tokenizer, say)
        total = preset.inbatch_steps + preset.hard_steps
        share = capped_steps(total, len(self.pairs.corpus), s.batch_size) / total
        s.fill(
            inbatch_steps=round(preset.inbatch_steps * share),
            steps=max(round(preset.hard_steps * share), 1),
        )
        s.fill(refresh_every=min(max(-(-s.steps // preset.windows), 1), 2000))
        self.steps, self.profile_from = s.inbatch_steps + s.steps, s.inbatch_steps + 3
        self.model = source.encoder(s.seed, s.dropout).to(backend.device)
        self.model.recompute = s.activation_checkpointing
        self.groups = parameter_groups(self.model, s.weight_decay)
        self.inputs = self.pairs.corpus.inputs() | {
            "model": (source.name, source.digest(s.data_rules))
        }
        self.misfits = self.pairs.corpus.misfits
        say(
            f"in-batch steps: {s.inbatch_steps:,}, hard-negative steps: {s.steps:,}, "
            f"refreshed every {s.refresh_every:,}"
        )
        self.windows = Windows(s, self.pairs, self.model, backend, say) if s.steps else None

    def lr(self, step: int) -> float:
        s = self.settings
        steps, warmup = s.inbatch_steps, _INBATCH_WARMUP
        if step >= s.inbatch_steps:
            step, steps, warmup = step - s.inbatch_steps, s.steps, _HARD_WARMUP
        return s.lr * linear_schedule(step, steps, warmup if s.warmup is None else s.warmup)

    def before(self, step: int) -> Metrics:
        if self.windows is None or step < self.settings.inbatch_steps:
            return {}
        with mark("refresh"):
            return self.windows.before(step)

    def sequences(self, step: int) -> tuple[Ragged, np.ndarray]:
        """Queries, positives and negatives in one batch, and the sentence behind the last two."""
        ids = self.pairs.rows(step)
        if self.windows and step >= self.settings.inbatch_steps:
            ids = np.concatenate([ids, self.windows.negatives(step).ravel()])
        return Ragged.join([self.pairs.queries(step), self.pairs.sentences(ids)]), ids

    def batch(self, step: int) -> ContrastStep:
        (sequences, ids), backend = self.sequences(step), self.backend
        sequences.columns["keys"] = dropout_keys(self.settings.seed, step, sequences.tokens)
        parts = backend.micro_batches(sequences.lengths)
        passes = [
            sequences.take(rows).packed(backend.round_tokens, backend.round_sequences(len(rows)))
            for rows in parts
        ]
        places = {"ids": ids, "rows": np.concatenate([ids[:0], *parts])}
        return ContrastStep(passes, sequences.tokens, places, [len(rows) for rows in parts])

    def embed(self, batch: Batch) -> Tensor:
        return self.model.embed(batch, self.backend.dtype).float()

    def train(self, step: ContrastStep) -> Tensor:  # type: ignore[override]
        """The loss sees the whole batch, however many passes and ranks that is spread over.

        Its gradient for each embedding is cached, and every pass but the last runs again to use it.
        """
        places, ranks = self.backend.put(step.places), self.backend.ranks
        rows = places["rows"].split(step.sizes)
        shape = self.settings.batch_size + len(places["ids"]), self.model.shape.hidden
        embeddings = torch.zeros(shape, device=self.backend.device)
        for number, arrays in enumerate(step.passes):
            if number < len(step.passes) - 1:
                with mark("forward"):
                    states = self.graphs.run(self.embed, arrays)
            else:
                states, backward = self.graphs.forward(self.embed, arrays)
            embeddings[rows[number]] = states[: step.sizes[number]]
        with mark("forward"):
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
        size, (sequences, _) = self.settings.batch_size, self.sequences(self.steps - 1)
        ids = np.split(sequences.columns["ids"], sequences.starts[1:])
        texts = ["".join(self.source.tokenizer.pieces(row[1:-1])) for row in ids]
        each = len(texts) // size - 2
        shown = [
            (texts[n], texts[size + n], texts[2 * size + n * each :][:each])
            for n in range(min(size, 4))
        ]
        return Outcome({"sentences": len(self.pairs.corpus)}, {"queries": shown})

    def export(self, folder: Path) -> None:
        self.source.export(folder / "model", {"encoder": self.model}, pooling=Pooling())
