"""Fine-tuning. Validation picks the epoch, or else cross-validation scores a model of all the rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..config.settings import Say
from ..data.draws import Order
from ..data.fit import vocabulary_misfit
from ..data.labelled.examples import Example
from ..data.labelled.splits import Splits
from ..data.ragged import Ragged
from ..data.rules import RULES
from ..data.tokenizer import Encoded
from ..inference.explaining import Words, explain, first_words
from ..inference.scoring import scores_of, word_weights
from ..models.classifiers import export_classifier, load_classifier, new_classifier, rescale_logits
from ..models.groups import Group, parameter_groups
from ..models.heads import Classifier
from ..models.inputs import Inputs
from ..models.layers import Batch
from ..models.pretrained import Pretrained
from ..runtime.backend import Backend
from ..runtime.nvtx import nvtx_range
from ..runtime.phase import Outcome, Phase, Step
from ..runtime.tracking import Metrics
from ..tasks import TASKS, Task
from ..tasks.calibration import reliability
from .best_epoch import BestEpoch, Weights, chance_margin, set_weights, weights_of
from .comparison import Comparison, Predictions
from .finetune_settings import FinetuneSettings
from .readout import Readout

_SHORT_EPOCH, _VALIDATIONS = 25, 10  # Epochs of fewer steps are validated this often in all.
_EXPLAINED, _EXPLAINED_WORDS = 6, 40  # Texts in the report, and the words that it shows of each.
Scores = dict[str, np.ndarray]  # For "valid" and "test", [examples, outputs].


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
        training, start = settings.training, settings.start
        self.splits, self.inputs = splits, {"data": (splits.name, splits.digest())} | self.inputs
        labels = [example.label for example in splits.train]
        self.task: Task = TASKS[splits.problem].for_training(splits.labels, labels)
        targets = self.task.targets(labels)
        weights = self.task.class_weights(targets, settings.class_weights)
        bias = self.task.first_bias(targets, weights)
        model, head = new_classifier(source, self.task, settings.run.seed, bias)
        self.adopt(model)

        self.encoded = {name: self._encode(getattr(splits, name)) for name in splits.counts()}
        self.cut = {name: texts.cut for name, (texts, _) in self.encoded.items()}
        self._readout = None
        if source.facts().knows_polarity:
            self._readout = Readout(start.model, start.revision, self.encoded["train"][0], backend)
            head = "the polarity phase's, fitted to the labels"
        say(f"classifier head: {head}")
        if (weights != 1).any():
            say(f"class weights: from {weights.min():.2g} to {weights.max():.2g} (--class-weights)")
        counts = ", ".join(f"{count:,} {name}" for name, count in self.cut.items())
        say(f"max length: {training.max_length:,} tokens; texts cut to it: {counts}")
        if misfit := vocabulary_misfit(*source.tokenizer.count_unknown(self.encoded["train"][0])):
            self.misfits.append(misfit)

        self._untrained = weights_of(model) if splits.folds else {}
        self._scores: Scores = {}
        self._train_on(np.arange(len(splits.train)))
        guarded = RULES[settings.data_rules].guards_few_labels
        margin = chance_margin(len(splits.valid)) if guarded and splits.valid else 0
        self._best = BestEpoch(model, margin) if splits.valid else None
        self._validate_every = self.epoch
        if guarded and self.epoch < _SHORT_EPOCH:
            self._validate_every *= math.ceil(self.steps / self.epoch / _VALIDATIONS)

    def _train_on(self, rows: np.ndarray) -> None:
        """Prepares to train on these rows of the training data, for the run's number of epochs."""
        settings, steps = self.settings, self.settings.training.steps
        self._rows, self.order = rows, Order(len(rows), settings.run.seed)
        self.epoch = math.ceil(len(rows) / settings.training.batch_size)  # In steps.
        share = len(rows) / len(self.splits.train)
        self.steps = math.ceil(steps * share) if steps else settings.epochs * self.epoch
        targets = self.encoded["train"][1][rows]
        self._weights = self.task.class_weights(targets, settings.class_weights)
        if self._readout:
            self._readout.start(self.model, self.task, rows, targets, self._weights)

    def groups(self) -> dict[str, Group]:
        settings = self.settings
        return parameter_groups(self.model, settings.training.weight_decay, settings.layer_decay)

    def _encode(self, examples: list[Example]) -> tuple[Encoded, np.ndarray]:
        aspects = [e.aspect or "" for e in examples] if self.splits.has_aspects else None
        texts = self.source.tokenizer.encode(
            [e.text for e in examples], aspects, self.settings.training.max_length
        )
        return texts, self.task.targets([e.label for e in examples])

    def _places(self, step: int) -> np.ndarray:
        """The step's examples, as places in `_rows`."""
        size, total = self.settings.training.batch_size, len(self._rows)
        epoch, place = divmod(step, self.epoch)
        return self.order.take(epoch * total + place * size, min(size, total - place * size))

    def rows(self, step: int) -> np.ndarray:
        return self._rows[self._places(step)]

    def batch(self, step: int) -> Step:
        places, (texts, targets) = self._places(step), self.encoded["train"]
        rows = self._rows[places]
        each = {"labels": targets[rows], "weights": self._weights[places]}
        return self.labelled_step(step, texts.take(rows), self.model.encoder, **each)

    def loss(self, batch: Batch) -> Tensor:
        losses = self.task.losses(self.model(batch, self.backend.dtype), batch["labels"])
        return (losses * batch["weights"]).sum() / batch["count"]

    def train(self, step: Step) -> Tensor:
        return self.accumulate(self.loss, step)

    def _score(self, texts: Ragged) -> np.ndarray:
        with nvtx_range("evaluation"):
            return scores_of(self.model, self.task, texts, self.backend)

    def _use(self, weights: Weights) -> None:
        set_weights(self.model, weights)
        self.copies.refresh()

    def after(self, step: int) -> Metrics:
        done = step + 1
        if not self._best or (done % self._validate_every and done != self.steps):
            return {}
        (texts, targets), headline = self.encoded["valid"], self.task.headline
        scores, metric = self._score(texts), self.settings.select_by
        result = self.task.tuned(targets, scores).metrics(targets, scores)
        self._best.offer(self.task.merit(metric, result[metric]), done)
        return {"epoch": done / self.epoch} | {f"valid_{name}": result[name] for name in headline}

    def state(self) -> dict[str, Tensor]:
        return self._best.state() if self._best else {}

    def trials(self) -> Iterator[str]:
        """Cross-validation: each fold is scored by a model that trains on the other folds."""
        if not (folds := self.splits.fold_rows()):
            return
        texts, trained = self.encoded["train"][0], weights_of(self.model)
        scores = self._scores["valid"] = np.zeros((len(texts), self.task.outputs), np.float32)
        for number, (training, scored) in enumerate(folds, 1):
            set_weights(self.model, self._untrained)
            self._train_on(training)
            self.copies.refresh()
            yield f"cross-validation: fold {number} of {len(folds)}"
            scores[scored] = self._score(texts.take(scored))
        self._train_on(np.arange(len(texts)))
        self._use(trained)

    def _score_held_out(self) -> None:
        """Validation comes first, since its scores set the thresholds for the test data."""
        if self.splits.valid:
            self._scores["valid"] = self._score(self.encoded["valid"][0])
        if "valid" in self._scores:
            self.task = self.task.tuned(self._scored("valid")[1], self._scores["valid"])
        if self.splits.test:
            self._scores["test"] = self._score(self.encoded["test"][0])

    def _scored(self, split: str) -> tuple[Encoded, np.ndarray]:
        return self.encoded["train" if split == "valid" and self.splits.folds else split]

    def _predictions(self) -> Predictions:
        return {split: self.task.decide(each) for split, each in self._scores.items()}

    def _explained(self, examples: list[Example]) -> list[tuple[Example, str, Words]]:
        """The starts of a few examples, each with its prediction and its words' parts in that."""
        rows = np.unique(np.linspace(0, len(examples) - 1, _EXPLAINED).astype(int))
        some, length = [examples[n] for n in rows], self.settings.training.max_length
        texts = [first_words(example.text, _EXPLAINED_WORDS) for example in some]
        aspects = [example.aspect or "" for example in some] if self.splits.has_aspects else None

        def scores(texts: list[str], aspects: list[str] | None) -> np.ndarray:
            return self._score(self.source.tokenizer.encode(texts, aspects, length))

        labels = map(self.task.shown, self.task.decide(scores(texts, aspects)))
        return list(
            zip(some, labels, explain(scores, self.task, texts, aspects, length), strict=True)
        )

    def _calibrate(self, split: str) -> dict[str, Any] | None:
        """Fits the output layer to the validation scores, and says what that does to `split`'s."""
        task, scores = self.task, self._scores
        if self.settings.no_calibration or "valid" not in scores:
            return None
        if (line := task.calibration(self._scored("valid")[1], scores["valid"])) is None:
            return None
        scale, shifts = line
        rescale_logits(self.model, scale, shifts)
        self.copies.refresh()
        self._scores = {n: task.scores(task.logits(s) * scale + shifts) for n, s in scores.items()}
        self.task, truth = task.after_calibration(line), self._scored(split)[1]
        before, after = (reliability(*task.claims(truth, s[split])) for s in (scores, self._scores))
        return {"temperature": 1 / scale, "split": split, "before": before, "after": after}

    def _examples(self, split: str, scores: np.ndarray) -> dict[str, Any]:
        examples, (texts, truth), task = self.splits.scored()[split], self._scored(split), self.task
        errors, decided = task.errors(truth, scores), task.decide(scores)
        worst = (n for n in np.argsort(-errors)[:10] if errors[n])
        shown: dict[str, Any] = {
            "split": split,
            "scores": task.measure(truth, decided),
            "mistakes": [
                (examples[n], task.shown(truth[n]), task.shown(decided[n]), errors[n])
                for n in worst
            ],
        }
        if not self.settings.is_control:
            shown["explanations"] = self._explained(examples)
        if self.model.encoder.weighs_tokens:
            rows = np.linspace(0, len(texts) - 1, min(len(texts), 8)).astype(int)
            pieces = self.source.tokenizer.pieces
            weights = word_weights(self.model.encoder, texts.take(rows), pieces, self.backend)
            shown["attention"] = [
                (task.shown(decided[n]), words) for n, words in zip(rows, weights, strict=True)
            ]
        return shown

    def _against_control(self, comparison: Comparison, summary: dict[str, Any]) -> None:
        """Adds the control to `summary`. If validation shows it clearly ahead, it is the result."""
        assert self.control is not None
        folder, control = self.control
        ours = self._predictions()
        theirs = {split: np.array(each) for split, each in control["predictions"].items()}
        gains = comparison.gains(ours, theirs)
        hurt = "valid" in gains and gains["valid"]["interval"][1] < 0
        summary["pretraining"] = gains | {"metric": self.settings.select_by, "delivered": not hurt}
        if hurt:
            self._use(
                weights_of(load_classifier(Pretrained.open(str(folder / "model")), self.task))
            )
            self._scores = {"valid": np.array(control["fold_scores"])}
            self._score_held_out()
            summary["best_epoch"] = control["best_epoch"]
        name, other = ("with_pretraining", ours) if hurt else ("without_pretraining", theirs)
        summary["baselines"] = {name: comparison.scores(other)} | summary["baselines"]

    def finish(self) -> Outcome:
        if self._best:
            self._use(self._best.weights)
        self._score_held_out()
        splits, settings = self.splits, self.settings
        comparison = Comparison(splits, self.task, settings.select_by, settings.class_weights)
        summary: dict[str, Any] = {
            "problem": splits.problem,
            "labels": splits.labels,
            "examples": splits.counts(),
            "folds": len(splits.fold_rows()),
            "left_out": splits.left_out,
            "test_texts_in_train": splits.test_texts_in_train,
            "columns": splits.columns,
            "cut": self.cut,
            "best_epoch": (self._best.step if self._best else self.steps) / self.epoch,
            "valid": None,
            "test": None,
        }
        if self.settings.is_control:
            summary["predictions"] = {s: each.tolist() for s, each in self._predictions().items()}
            summary["fold_scores"] = self._scores["valid"].tolist() if splits.folds else []
        else:
            summary["baselines"] = self.backend.ranks.on_writer(comparison.baselines)
        if self.control:
            self._against_control(comparison, summary)
        split = "test" if splits.test else "valid"
        summary["calibration"] = self._calibrate(split)
        summary |= comparison.scores(self._predictions()) | self.task.facts()
        examples = self._examples(split, self._scores[split])
        return Outcome(summary | {"one_class": examples["scores"]["one_class"]}, examples)

    def export(self, folder: Path) -> None:
        inputs = Inputs(
            self.settings.training.max_length, self.splits.has_aspects, self.splits.columns
        )
        export_classifier(folder / "model", self.source, self.model, self.task, inputs)
