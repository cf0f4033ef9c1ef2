"""The word phase (section 3.1 of the paper).

1. Mask: choose words at random, and more of the sentiment words.
2. Generate: a masked language model predicts each chosen token.
3. Replace: a sample from that prediction takes the token's place.
4. Detect: the discriminator says of every token whether it was replaced.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..config.settings import Say, check_length
from ..data.corpus.corpus import Corpus
from ..data.corpus.masking import choose_words, token_ids
from ..data.draws import Order, Purpose, dropout_keys, random_stream
from ..data.ragged import IGNORED, Arrays, Ragged, padded
from ..data.rules import RULES
from ..models.layers import Batch
from ..models.pretrained import Pretrained
from ..models.word_models import WordModels, find_generator
from ..runtime.backend import Backend
from ..runtime.phase import Outcome, Phase, Step
from ..runtime.tracking import Metrics
from .word_settings import WordSettings

_EXAMPLES = 8  # Sentences that the report shows.


class WordPhase(Phase):
    sums = ("loss", "generator_loss", "detection_loss", "replaced", "flagged", "caught")
    settings: WordSettings
    model: WordModels

    def masked(self, step: int) -> Ragged:
        """The step's sentences with their masks, and every other random draw that it will need."""
        settings, seed, size = (
            self.settings,
            self.settings.run.seed,
            self.settings.training.batch_size,
        )
        sentences = self.corpus.take(self.order.take(step * size, size))
        draws = random_stream(seed, step, Purpose.MASK)
        chosen, hidden = choose_words(sentences, settings.mask_share, settings.p_w, draws)
        original = token_ids(sentences)
        columns = {
            "ids": np.where(hidden, np.int32(self.mask_id), original),
            "original": original,
            "chosen": chosen,
            "uniform": random_stream(seed, step, Purpose.REPLACE).random(len(original), np.float32),
            "keys": dropout_keys(seed, step, len(original)),
        }
        return Ragged(sentences.lengths, columns)

    def generate_and_replace(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The generator's summed loss, and the sentences with its samples in the chosen places."""
        generator, head = self.model.generator, self.model.generator_head
        states = generator(batch, self.backend.dtype, batch["rows"])  # [chosen, hidden]
        loss, samples = head(states, generator.word_table(), batch["labels"], batch["uniform"])
        return loss, torch.where(batch["chosen"], samples[batch["slot"]], batch["original"])

    def detect(self, batch: Batch, corrupted: Tensor) -> tuple[Tensor, Tensor]:
        """The discriminator's summed loss, and the tokens that it takes for replaced."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and "head_only" not in batch):
            states = self.model.discriminator(batch | {"ids": corrupted}, self.backend.dtype)
        replaced = corrupted != batch["original"]
        loss, logits = self.model.detection_head(states, replaced, batch["real"])
        return loss, (logits > 0) & batch["real"]

    def loss(self, batch: Batch) -> Tensor:
        """This pass's part of each of `sums`."""
        generator_loss, corrupted = self.generate_and_replace(batch)
        detection_loss, flagged = self.detect(batch, corrupted)
        losses = torch.stack([generator_loss, detection_loss]) / batch["counts"]
        total = losses[:1] + self.settings.rtd_weight * losses[1:]
        replaced = corrupted != batch["original"]
        counts = torch.stack([replaced, flagged, replaced & flagged]).sum(1)
        return torch.cat([total, losses, counts])

    # The rest connects those steps to the training loop.

    def __init__(
        self, settings: WordSettings, source: Pretrained, corpus: Corpus, backend: Backend, say: Say
    ) -> None:
        super().__init__(settings, source, backend, say)
        generator = self.generator_source = find_generator(
            source,
            settings.generator,
            settings.start.revision,
            settings.generator_layers,
            settings.preset.generator_shape,
        )
        check_length(settings.training.max_length, generator.facts())
        self.corpus, self.order = corpus, Order(len(corpus), settings.run.seed)
        self.mask_id = source.tokenizer.special("mask")
        self.adopt(WordModels(generator, source, settings.run.seed))
        say(self.model.description)
        self.steps, self.misfits = settings.training.steps, corpus.misfits
        self.inputs = corpus.inputs() | self.inputs
        self.inputs["generator"] = generator.identity(RULES[settings.data_rules])

    def _pass(self, sentences: Ragged, counts: np.ndarray) -> Arrays:
        batch = self.backend.pack(sentences, self.model.generator, self.model.discriminator)
        chosen = np.flatnonzero(batch["chosen"])
        size = self.backend.round_tokens(len(chosen))
        return batch | {
            "rows": padded(chosen, size),
            "labels": padded(batch["original"][chosen], size, IGNORED),
            "uniform": padded(batch["uniform"][chosen], size),
            "slot": np.maximum(batch["chosen"].cumsum() - 1, 0),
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
        batch = super().comparable_batch(step)
        for arrays in batch.passes:
            arrays["uniform"][:] = 0
        return batch

    def train(self, step: Step) -> Tensor:
        return self.accumulate(self.loss, step)

    def metrics(self, means: Metrics) -> Metrics:
        replaced, flagged, caught = (means.pop(name) for name in ("replaced", "flagged", "caught"))
        return means | {"precision": caught / (flagged or 1), "recall": caught / (replaced or 1)}

    @torch.no_grad()
    def finish(self) -> Outcome:
        sentences = self.masked(self.steps)
        sentences = sentences.take(np.arange(min(len(sentences), _EXAMPLES)))
        del sentences.columns["keys"]
        batch = self.backend.put(self._pass(sentences, np.ones(2, np.float32)))
        _, corrupted = self.generate_and_replace(batch)
        _, flagged = self.detect(batch, corrupted)
        tokenizer = self.source.tokenizer
        columns = (
            tokenizer.pieces(batch["original"].tolist()),
            tokenizer.pieces(corrupted.tolist()),
            batch["chosen"].tolist(),
            flagged.tolist(),
        )
        tokens = list(zip(*columns, strict=True))
        shown = [
            tokenizer.unframed(tokens[start : start + length])
            for start, length in zip(sentences.starts, sentences.lengths, strict=True)
        ]
        return Outcome({"sentences": len(self.corpus)}, {"replacements": shown})

    def export(self, folder: Path) -> None:
        model = self.model
        generator = {"encoder": model.generator, "generator": model.generator_head}
        self.generator_source.export(folder / "generator", generator)
        self.source.export(
            folder / "model", {"encoder": model.discriminator}, detection=model.detection_head
        )
