"""Fine-tuning: validation after each epoch picks the weights, and the test data is scored once."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.draws import Order, dropout_keys
from ..data.files import Reading
from ..data.fit import vocabulary_misfit
from ..data.labelled import Example
from ..data.ragged import IGNORED, padded
from ..data.sources import splits_of
from ..data.tokenizer import Encoded, Tokenizer
from ..models.bilstm import BiLSTM
from ..models.classifiers import Labeller
from ..models.groups import parameter_groups
from ..models.layers import Batch, cast_shadows
from ..models.pretrained import Pretrained
from ..reporting.scores import score
from ..runtime.backend import Backend
from ..runtime.marks import mark
from ..runtime.phase import Outcome, Phase, Step
from ..runtime.tracking import Metrics
from ..settings import Settings
from .classify import model_inputs, probabilities, word_weights

_HEADLINE = ("accuracy", "macro_f1")
_LSTM_LENGTHS = 64, 2048  # The shortest and the longest default, in tokens.


def _length_for(examples: list[Example]) -> int:
    """An LSTM has no limit of its own. This one leaves 99 in 100 training texts whole."""
    sample, (shortest, longest) = examples[:: len(examples) // 5000 + 1], _LSTM_LENGTHS
    texts = [f"{example.aspect or ''} {example.text}" for example in sample]
    lengths = Tokenizer.bundled().encode(texts, None, longest).lengths
    needed = int(np.percentile(lengths, 99, method="higher")) + 1  # An aspect has a [SEP] too.
    return min(max(-(-needed // 16) * 16, shortest), longest)


class FinetunePhase(Phase):
    def __init__(
        self,
        settings: Settings,
        source: Pretrained | None,
        backend: Backend,
        say: Callable[[str], None],
    ) -> None:
        super().__init__(settings, backend, say)
        s = settings
        splits = self.splits = splits_of(s, Reading.of(s, say))
        self.counts = {name: len(getattr(splits, name)) for name in ("train", "valid", "test")}
        say(
            f"data: {splits.name}, " + ", ".join(f"{n:,} {name}" for name, n in self.counts.items())
            + f"; labels: {', '.join(splits.labels[:20])}" + "; with aspects" * splits.has_aspects
        )  # fmt: skip
        if s.max_length is None:
            s.max_length = _length_for(splits.train)
        self.labeller = Labeller.new(source, splits.labels, splits.has_aspects, s, say)
        self.labeller.columns = splits.columns
        self.model = self.labeller.model.to(backend.device)
        self.groups = parameter_groups(self.model, s.weight_decay, s.layer_decay)
        self.encoded = {name: self._encode(getattr(splits, name)) for name in self.counts}
        self.cut = {name: texts.cut for name, (texts, _) in self.encoded.items()}
        counts = ", ".join(f"{count:,} {name}" for name, count in self.cut.items())
        say(f"max length: {s.max_length:,} tokens; texts cut to it: {counts}")
        if misfit := vocabulary_misfit(
            *self.labeller.tokenizer.count_unknown(self.encoded["train"][0])
        ):
            self.misfits.append(misfit)
        self.order, self.epoch = (
            Order(len(splits.train), s.seed),
            -(-len(splits.train) // s.batch_size),
        )
        if s.steps is None:
            s.fill(epochs=10 if source is None else 8 if splits.has_aspects else 4)
        self.steps = s.steps or s.epochs * self.epoch
        self.adam_eps = 1e-8 if source is None else self.adam_eps
        self.inputs = {
            "data": (splits.name, splits.digest()),
            "model": (s.model, source.digest(s.data_rules) if source else s.model),
        }
        self._best = {
            name: torch.zeros(weight.shape) for name, weight in self.model.named_parameters()
        }
        self._best_so_far = torch.tensor([-1.0, 0.0], dtype=torch.float64)  # accuracy, step

    def _encode(self, examples: list[Example]) -> tuple[Encoded, np.ndarray]:
        aspects = [e.aspect or "" for e in examples] if self.splits.has_aspects else None
        number = {label: index for index, label in enumerate(self.splits.labels)}
        texts = self.labeller.tokenizer.encode(
            [e.text for e in examples], aspects, self.settings.max_length
        )
        return texts, np.array([number[e.label] for e in examples], np.int64)

    def rows(self, step: int) -> np.ndarray:
        size, total = self.settings.batch_size, len(self.splits.train)
        epoch, place = divmod(step, self.epoch)
        return self.order.take(epoch * total + place * size, min(size, total - place * size))

    def batch(self, step: int) -> Step:
        rows, (everything, labels) = self.rows(step), self.encoded["train"]
        texts, passes = everything.take(rows), []
        texts.columns["keys"] = dropout_keys(self.settings.seed, step, texts.tokens)
        for part in self.backend.micro_batches(texts.lengths):
            batch = model_inputs(self.model, texts.take(part), self.backend)
            batch["labels"] = padded(labels[rows[part]], len(batch["first"]), IGNORED)
            passes.append(batch | {"count": np.array([len(rows)], np.float32)})
        return Step(passes, texts.tokens)

    def loss(self, batch: Batch) -> Tensor:
        logits = self.model(batch, self.backend.dtype)
        return F.cross_entropy(logits, batch["labels"], reduction="sum") / batch["count"]

    def train(self, step: Step) -> Tensor:
        return self.accumulate(self.loss, step)

    def _score(self, split: str) -> tuple[dict[str, Any], np.ndarray]:
        texts, truth = self.encoded[split]
        with mark("evaluation"):
            scores = probabilities(self.model, len(self.splits.labels), texts, self.backend)
        return score(truth, scores.argmax(1), self.splits.labels), scores

    def after(self, step: int) -> Metrics:
        done = step + 1
        if done % self.epoch and done != self.steps:
            return {}
        result = self._score("valid")[0]
        if (
            result["accuracy"] >= self._best_so_far[0]
        ):  # A tie goes to the model that trained longer.
            self._best_so_far.copy_(torch.tensor([result["accuracy"], done], dtype=torch.float64))
            for name, weight in self.model.named_parameters():
                self._best[name].copy_(weight.detach())
        return {"epoch": done / self.epoch} | {f"valid_{name}": result[name] for name in _HEADLINE}

    def state(self) -> dict[str, Tensor]:
        return {f"best/{name}": weight for name, weight in self._best.items()} | {
            "best": self._best_so_far
        }

    def _examples(self, split: str, scores: np.ndarray) -> dict[str, Any]:
        examples, labels = getattr(self.splits, split), self.splits.labels
        texts, truth = self.encoded[split]
        wrong = np.flatnonzero(scores.argmax(1) != truth)
        worst = wrong[np.argsort(-scores[wrong].max(1))[:10]]
        shown: dict[str, Any] = {
            "mistakes": [(examples[n], labels[scores[n].argmax()], scores[n].max()) for n in worst]
        }
        if isinstance(self.model, BiLSTM) and self.model.score is not None:
            rows = np.linspace(0, len(texts) - 1, min(len(texts), 8)).astype(int)
            weights = word_weights(
                self.model, texts.take(rows), self.labeller.tokenizer.pieces, self.backend
            )
            shown["attention"] = [
                (labels[scores[n].argmax()], words) for n, words in zip(rows, weights, strict=True)
            ]
        return shown

    def finish(self) -> Outcome:
        self.model.load_state_dict(self._best)
        cast_shadows(self.model, self.backend.dtype)
        summary: dict[str, Any] = {
            "labels": self.splits.labels,
            "examples": self.counts,
            "left_out": self.splits.left_out,
            "test_texts_in_train": self.splits.test_texts_in_train,
            "columns": self.splits.columns,
            "cut": self.cut,
            "best_epoch": self._best_so_far[1].item() / self.epoch,
            "test": None,
        }
        for split in ("valid", "test") if self.splits.test else ("valid",):
            result, scores = self._score(split)
            summary[split] = {name: result[name] for name in _HEADLINE}
        summary["one_class"] = result["one_class"]
        return Outcome(summary, self._examples(split, scores) | {"scores": result, "split": split})

    def export(self, folder: Path) -> None:
        self.labeller.export(folder / "model")
