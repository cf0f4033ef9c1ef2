"""The polarity phase, which is not in the paper: a classifier learns how positive each text is.

Its targets come from a lexicon, ratings or a teacher. Some words are masked, so that the model must
also learn what their context says.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..config.settings import Say
from ..data.corpus.masking import choose_words, token_ids
from ..data.draws import Order, Purpose, random_stream
from ..data.polarity.aspects import StandInAspects
from ..data.polarity.scale import class_shares
from ..data.polarity.scoring import aspect_polarities, polarity_of, text_polarities
from ..data.ragged import Ragged
from ..inference.scoring import scores_of
from ..models.classifiers import export_classifier, new_classifier
from ..models.heads import Classifier
from ..models.inputs import Inputs
from ..models.layers import Batch
from ..models.pretrained import Pretrained
from ..runtime.backend import Backend
from ..runtime.phase import Outcome, Phase, Step
from ..tasks import SingleLabel
from .polarity_settings import PolaritySettings
from .polarity_signal import Signal

_CLEAR_SCORE = 0.45  # Words of at least this strength are also taught by themselves.
_EXAMPLES = 8  # Texts that the report shows.


class PolarityPhase(Phase):
    sums = ("loss", "agreement")
    settings: PolaritySettings
    model: Classifier

    def __init__(
        self,
        settings: PolaritySettings,
        source: Pretrained,
        signal: Signal,
        backend: Backend,
        say: Say,
    ) -> None:
        super().__init__(settings, source, backend, say)
        corpus, tokenizer, seed = signal.corpus, source.tokenizer, settings.run.seed
        self.signal, self.order = signal, Order(len(corpus), seed)
        self.steps, self.misfits = settings.training.steps, corpus.misfits
        self.inputs = corpus.inputs() | self.inputs
        self.mask_id, self.task = tokenizer.special("mask"), SingleLabel(signal.labels)
        model, head = new_classifier(source, self.task, seed)
        self.adopt(model)

        length = settings.training.max_length
        self.aspects = None
        if corpus.for_aspects and signal.scores:
            self.aspects = StandInAspects(tokenizer, corpus.codes, length)
        # A small corpus has few of the lexicon's words, so each step adds some as texts of their own.
        clear = {word: score for word, score in signal.scores.items() if abs(score) >= _CLEAR_SCORE}
        self.words = tokenizer.encode(list(clear), None, length)
        self.word_targets = class_shares(polarity_of(np.array(list(clear.values()))))
        around = ", around a word that stands in for an aspect" if self.aspects else ""
        say(f"polarity: from {signal.name}{around}; classifier head: {head}")

    def texts(self, step: int) -> tuple[Ragged, np.ndarray]:
        """The step's texts with their masks, and their targets [texts, labels]."""
        settings, corpus = self.settings, self.signal.corpus
        size, share = settings.training.batch_size, settings.polarity_mask
        rows = self.order.take(step * size, size)
        texts, draws = corpus.take(rows), random_stream(settings.run.seed, step, Purpose.MASK)
        _, hidden = choose_words(texts, share / 3, share, draws)
        shown = np.where(hidden, np.int32(self.mask_id), token_ids(texts))
        if self.aspects:
            aspects = self.aspects.choose(texts, draws)
            polarities = aspect_polarities(texts, aspects)
            return self.aspects.paired(texts, shown, aspects), class_shares(polarities)
        masked = Ragged(texts.lengths, {"ids": shown})
        if corpus.targets is not None:
            return masked, corpus.targets[rows]
        return masked, class_shares(text_polarities(texts))

    def examples(self, step: int) -> tuple[Ragged, np.ndarray]:
        """Those texts, and then half as many single words, if there is a lexicon."""
        texts, targets = self.texts(step)
        if not len(self.words):
            return texts, targets
        draws = random_stream(self.settings.run.seed, step, Purpose.WORDS)
        rows = draws.integers(len(self.words), size=len(texts) // 2)
        words = self.words.take(rows)
        words.columns["types"] = np.zeros_like(words.columns["ids"])
        return Ragged.join([texts, words]), np.concatenate([targets, self.word_targets[rows]])

    def batch(self, step: int) -> Step:
        texts, targets = self.examples(step)
        return self.labelled_step(step, texts, self.model.encoder, labels=targets)

    def loss(self, batch: Batch) -> Tensor:
        """The cross-entropy, and how often the likeliest label is the target's. Filler has no target."""
        logits, targets = self.model(batch, self.backend.dtype), batch["labels"]
        agrees = (logits.argmax(1) == targets.argmax(1)) * targets.sum(1)
        return (
            torch.stack([-(targets * logits.log_softmax(1)).sum(), agrees.sum()]) / batch["count"]
        )

    def train(self, step: Step) -> Tensor:
        return self.accumulate(self.loss, step)

    def finish(self) -> Outcome:
        (texts, targets), tokenizer = self.texts(self.steps), self.source.tokenizer
        texts, labels = texts.take(np.arange(min(len(texts), _EXAMPLES))), self.task.labels
        scores = scores_of(self.model, self.task, texts, self.backend)
        shown = [
            (
                "".join(tokenizer.pieces(tokenizer.unframed(ids.tolist()))),
                [(labels[row.argmax()], row.max()) for row in (targets[n], scores[n])],
            )
            for n, ids in enumerate(np.split(texts.columns["ids"], texts.starts[1:]))
        ]
        summary = {"sentences": len(self.signal.corpus), "signal": self.signal.name}
        return Outcome(summary | {"labels": labels}, {"polarities": shown})

    def export(self, folder: Path) -> None:
        inputs = Inputs(self.settings.training.max_length, aspects=self.aspects is not None)
        export_classifier(
            folder / "model", self.source, self.model, self.task, inputs, polarity=True
        )
