"""The word phase (section 3.1 of the paper): mask, generate, replace, detect."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..data.corpus import open_corpus
from ..data.draws import Order, Purpose, dropout_keys, generator
from ..data.masking import choose_words, token_ids
from ..data.ragged import IGNORED, Arrays, Ragged, padded
from ..models.electra import Electra, find_generator
from ..models.groups import parameter_groups
from ..models.layers import Batch
from ..models.pretrained import Pretrained
from ..presets import PRESETS, capped_steps
from ..runtime.backend import Backend
from ..runtime.phase import Outcome, Phase, Step
from ..runtime.tracking import Metrics
from ..settings import Settings
from .start import check_length


class WordPhase(Phase):
    sums = ("loss", "generator_loss", "detection_loss", "replaced", "flagged", "caught")
    model: Electra

    def __init__(
        self, settings: Settings, source: Pretrained, backend: Backend, say: Callable[[str], None]
    ) -> None:
        super().__init__(settings, backend, say)
        self.source, self.generator_source = source, find_generator(settings, source)
        check_length(settings, self.generator_source)
        self.corpus = open_corpus(settings, source.tokenizer, say).sample(
            settings.max_sentences, settings.seed
        )
        self.order, self.mask_id = (
            Order(len(self.corpus), settings.seed),
            source.tokenizer.special("mask"),
        )
        self.model = Electra(self.generator_source, source, settings, say).to(backend.device)
        self.groups = parameter_groups(self.model, settings.weight_decay)
        preset = PRESETS[settings.preset]
        settings.fill(
            steps=capped_steps(preset.word_steps, len(self.corpus), settings.batch_size),
            head_steps=0,
        )
        self.steps, self.misfits = settings.steps, self.corpus.misfits
        self.inputs = self.corpus.inputs() | {
            "model": (source.name, source.digest(settings.data_rules)),
            "generator": (
                self.generator_source.name,
                self.generator_source.digest(settings.data_rules),
            ),
        }

    def masked(self, step: int) -> Ragged:
        """The step's sentences, with every random draw that the step will need."""
        s = self.settings
        sentences = self.corpus.take(self.order.take(step * s.batch_size, s.batch_size))
        chosen, hidden = choose_words(
            sentences, s.mask_share, s.p_w, generator(s.seed, step, Purpose.MASK)
        )
        original = token_ids(sentences)
        columns = {
            "ids": np.where(hidden, np.int32(self.mask_id), original),
            "original": original,
            "chosen": chosen,
            "uniform": generator(s.seed, step, Purpose.REPLACE).random(len(original), np.float32),
            "keys": dropout_keys(s.seed, step, len(original)),
        }
        return Ragged(sentences.lengths, columns)

    def _pass(self, sentences: Ragged, counts: np.ndarray) -> Arrays:
        batch = sentences.packed(
            self.backend.round_tokens, self.backend.round_sequences(len(sentences))
        )
        chosen = np.flatnonzero(batch["chosen"])
        size = self.backend.round_tokens(len(chosen))
        return batch | {
            "rows": padded(chosen, size),
            "labels": padded(batch["original"][chosen], size, IGNORED),
            "uniform": padded(batch["uniform"][chosen], size),
            "slot": np.maximum(
                batch["chosen"].cumsum() - 1, 0
            ),  # A chosen token's place in `rows`.
            "real": np.arange(len(batch["ids"])) < sentences.tokens,
            "counts": counts,
        }

    def batch(self, step: int) -> Step:
        sentences = self.masked(step)
        counts = np.array([max(sentences.columns["chosen"].sum(), 1), sentences.tokens], np.float32)
        passes = [
            self._pass(sentences.take(rows), counts)
            for rows in self.backend.micro_batches(sentences.lengths)
        ]
        if step < self.settings.head_steps:
            passes = [batch | {"head_only": counts} for batch in passes]
        return Step(passes, sentences.tokens)

    def comparable_batch(self, step: int) -> Step:
        """Rounding changes what a random draw samples. A draw of 0 always samples the first id."""
        batch = self.batch(step)
        for arrays in batch.passes:
            arrays["uniform"][:] = 0
        return batch

    def _generate(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The generator's summed loss, and the sentences with its samples in the chosen places."""
        model = self.model
        states = model.generator(batch, self.backend.dtype, batch["rows"])  # [chosen, hidden]
        words = model.generator.embeddings.words.weight
        loss, samples = model.generator_head(states, words, batch["labels"], batch["uniform"])
        return loss, torch.where(batch["chosen"], samples[batch["slot"]], batch["original"])

    def _detect(self, batch: Batch, corrupted: Tensor) -> tuple[Tensor, Tensor]:
        with torch.set_grad_enabled(torch.is_grad_enabled() and "head_only" not in batch):
            states = self.model.discriminator(batch | {"ids": corrupted}, self.backend.dtype)
        loss, logits = self.model.detection_head(
            states, corrupted != batch["original"], batch["real"]
        )
        return loss, (logits > 0) & batch["real"]

    def loss(self, batch: Batch) -> Tensor:
        generator_loss, corrupted = self._generate(batch)
        detection_loss, flagged = self._detect(batch, corrupted)
        losses = torch.stack([generator_loss, detection_loss]) / batch["counts"]
        replaced = corrupted != batch["original"]
        counts = torch.stack([replaced, flagged, replaced & flagged]).sum(1)
        return torch.cat([losses[:1] + self.settings.rtd_weight * losses[1:], losses, counts])

    def train(self, step: Step) -> Tensor:
        return self.accumulate(self.loss, step)

    def metrics(self, means: Metrics) -> Metrics:
        replaced, flagged, caught = (means.pop(name) for name in ("replaced", "flagged", "caught"))
        return means | {"precision": caught / (flagged or 1), "recall": caught / (replaced or 1)}

    @torch.no_grad()
    def finish(self) -> Outcome:
        sentences = self.masked(self.steps).take(np.arange(min(self.settings.batch_size, 8)))
        del sentences.columns["keys"]
        batch = self.backend.put(self._pass(sentences, np.ones(2, np.float32)))
        corrupted = self._generate(batch)[1]
        pieces, flagged = self.source.tokenizer.pieces, self._detect(batch, corrupted)[1]
        columns = (
            pieces(batch["original"].tolist()),
            pieces(corrupted.tolist()),
            batch["chosen"].tolist(),
            flagged.tolist(),
        )
        tokens = list(zip(*columns, strict=True))
        shown = [
            tokens[start + 1 : start + n - 1]
            for start, n in zip(sentences.starts, sentences.lengths, strict=True)
        ]
        return Outcome({"sentences": len(self.corpus)}, {"replacements": shown})

    def export(self, folder: Path) -> None:
        model = self.model
        self.generator_source.export(
            folder / "generator", {"encoder": model.generator, "generator": model.generator_head}
        )
        self.source.export(
            folder / "model", {"encoder": model.discriminator, "detection": model.detection_head}
        )
