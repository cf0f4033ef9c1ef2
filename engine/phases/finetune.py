"""Fine-tuning: validation after each epoch picks the weights, and the test data is scored once."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config.settings import Say
from ..data.draws import Order, dropout_keys
from ..data.fit import vocabulary_misfit
from ..data.labelled.examples import Example
from ..data.labelled.splits import Splits
from ..data.ragged import IGNORED, padded
from ..data.tokenizer import Encoded
from ..inference.scoring import scores_of, word_weights
from ..models.classifiers import Inputs, export_classifier, new_classifier
from ..models.groups import Group, parameter_groups
from ..models.heads import Classifier
from ..models.layers import Batch
from ..models.pretrained import Pretrained
from ..runtime.backend import Backend
from ..runtime.nvtx import nvtx_range
from ..runtime.phase import Outcome, Phase, Step
from ..runtime.tracking import Metrics
from ..tasks import SingleLabel, Task
from .finetune_settings import FinetuneSettings


class FinetunePhase(Phase):
    settings: FinetuneSettings
    model: Classifier

    def __init__(
        self,
        settings: FinetuneSettings,
        source: Pretrained,
        splits: Splits,
        backend: Backend,
        say: Say,
    ) -> None:
        super().__init__(settings, source, backend, say)
        training, seed = settings.training, settings.run.seed
        self.splits, self.inputs = splits, {"data": (splits.name, splits.digest())} | self.inputs
        self.task: Task = SingleLabel(splits.labels)
        model, head = new_classifier(source, self.task, seed)
        self.adopt(model)
        say(f"classifier head: {head}")

        self.encoded = {name: self._encode(getattr(splits, name)) for name in splits.counts()}
        self.cut = {name: texts.cut for name, (texts, _) in self.encoded.items()}
        counts = ", ".join(f"{count:,} {name}" for name, count in self.cut.items())
        say(f"max length: {training.max_length:,} tokens; texts cut to it: {counts}")
        if misfit := vocabulary_misfit(*source.tokenizer.count_unknown(self.encoded["train"][0])):
            self.misfits.append(misfit)

        self.order = Order(len(splits.train), seed)
        self.epoch = math.ceil(len(splits.train) / training.batch_size)  # In steps.
        self.steps = training.steps or settings.epochs * self.epoch
        self._best = {name: torch.zeros(weight.shape) for name, weight in model.named_parameters()}
        self._best_so_far = torch.tensor(
            [-1.0, 0.0], dtype=torch.float64
        )  # Its score and its step.

    def groups(self) -> dict[str, Group]:
        settings = self.settings
        return parameter_groups(self.model, settings.training.weight_decay, settings.layer_decay)

    def _encode(self, examples: list[Example]) -> tuple[Encoded, np.ndarray]:
        aspects = [e.aspect or "" for e in examples] if self.splits.has_aspects else None
        texts = self.source.tokenizer.encode(
            [e.text for e in examples], aspects, self.settings.training.max_length
        )
        return texts, self.task.targets([e.label for e in examples])

    def rows(self, step: int) -> np.ndarray:
        size, total = self.settings.training.batch_size, len(self.splits.train)
        epoch, place = divmod(step, self.epoch)
        return self.order.take(epoch * total + place * size, min(size, total - place * size))

    def batch(self, step: int) -> Step:
        rows, (everything, targets) = self.rows(step), self.encoded["train"]
        texts, passes = everything.take(rows), []
        texts.columns["keys"] = dropout_keys(self.settings.run.seed, step, texts.tokens)
        for part in self.backend.micro_batches(texts.lengths):
            batch = self.backend.pack(texts.take(part), self.model.encoder)
            batch["labels"] = padded(targets[rows[part]], len(batch["first"]), IGNORED)
            passes.append(batch | {"count": np.array([len(rows)], np.float32)})
        return Step(passes, texts.tokens)

    def loss(self, batch: Batch) -> Tensor:
        logits = self.model(batch, self.backend.dtype)
        return self.task.loss(logits, batch["labels"]) / batch["count"]

    def train(self, step: Step) -> Tensor:
        return self.accumulate(self.loss, step)

    def _score(self, split: str) -> tuple[dict[str, Any], np.ndarray]:
        texts, targets = self.encoded[split]
        with nvtx_range("evaluation"):
            scores = scores_of(self.model, self.task, texts, self.backend)
        return self.task.metrics(targets, scores), scores

    def after(self, step: int) -> Metrics:
        done = step + 1
        if done % self.epoch and done != self.steps:
            return {}
        result, headline = self._score("valid")[0], self.task.headline
        score = result[headline[0]]
        if score >= self._best_so_far[0]:  # A tie goes to the model that trained longer.
            self._best_so_far.copy_(torch.tensor([score, done], dtype=torch.float64))
            for name, weight in self.model.named_parameters():
                self._best[name].copy_(weight.detach())
        return {"epoch": done / self.epoch} | {f"valid_{name}": result[name] for name in headline}

    def state(self) -> dict[str, Tensor]:
        weights = {f"best/{name}": weight for name, weight in self._best.items()}
        return weights | {"best": self._best_so_far}

    def _examples(self, split: str, scores: np.ndarray) -> dict[str, Any]:
        examples, labels = getattr(self.splits, split), self.splits.labels
        texts, truth = self.encoded[split]
        wrong = np.flatnonzero(scores.argmax(1) != truth)
        worst = wrong[np.argsort(-scores[wrong].max(1))[:10]]
        shown: dict[str, Any] = {
            "mistakes": [(examples[n], labels[scores[n].argmax()], scores[n].max()) for n in worst]
        }
        if self.model.encoder.weighs_tokens:
            rows = np.linspace(0, len(texts) - 1, min(len(texts), 8)).astype(int)
            pieces = self.source.tokenizer.pieces
            weights = word_weights(self.model.encoder, texts.take(rows), pieces, self.backend)
            shown["attention"] = [
                (labels[scores[n].argmax()], words) for n, words in zip(rows, weights, strict=True)
            ]
        return shown

    def finish(self) -> Outcome:
        for name, weight in self.model.named_parameters():
            weight.detach().copy_(self._best[name])
        self.copies.refresh()
        summary: dict[str, Any] = {
            "labels": self.splits.labels,
            "examples": self.splits.counts(),
            "left_out": self.splits.left_out,
            "test_texts_in_train": self.splits.test_texts_in_train,
            "columns": self.splits.columns,
            "cut": self.cut,
            "best_epoch": self._best_so_far[1].item() / self.epoch,
            "test": None,
        }
        for split in ("valid", "test") if self.splits.test else ("valid",):
            result, scores = self._score(split)
            summary[split] = {name: result[name] for name in self.task.headline}
        summary["one_class"] = result["one_class"]
        return Outcome(summary, self._examples(split, scores) | {"scores": result, "split": split})

    def export(self, folder: Path) -> None:
        inputs = Inputs(
            self.settings.training.max_length, self.splits.has_aspects, self.splits.columns
        )
        export_classifier(folder / "model", self.source, self.model, self.task, inputs)
