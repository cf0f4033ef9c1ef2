"""What pre-training is worth to a user who has many texts and few labels.

Each task is pre-trained on its own training text, without the labels. Each seed then draws another
sample of the labels to fine-tune on.
"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import engine
from engine.config.presets import PRESETS
from engine.config.topics import FEW_LABELS
from engine.data.labelled.examples import Example
from engine.data.labelled.splits import Splits
from engine.runtime.backend import Backend
from engine.runtime.tracking import say

from . import setfit_peer
from .runs import Runs, gains, name_for, shown
from .tasks import Tasks, sample, splits_of, write_corpus, write_examples

BASELINE, TFIDF = "no pre-training", "TF-IDF and logistic regression"
# For each name of `--only`: its row, and its phases.
RECIPES = {
    "polarity": ("polarity, from the lexicon", ["polarity"]),
    "shuffled": ("control: shuffled polarity", ["polarity"]),
    "both": ("word and sentence", ["word", "sentence"]),
    "all": ("word, sentence and polarity", ["word", "sentence", "polarity"]),
}


class _Task:
    def __init__(self, name: str, flags: list[str], options: Namespace, runs: Runs) -> None:
        self._options, self._runs = options, runs
        self._splits: Splits = splits_of(flags)
        self._scored = getattr(self._splits, options.split)
        self._corpus = runs.folder / f"corpus-{name_for(name, flags, str(options.data))}.txt"
        write_corpus(self._corpus, {name: flags}, options.data, whole_texts=True)
        self._text = name_for(self._corpus.read_text("utf-8"))
        # Given the task, pre-training knows whether it has aspects, and what to keep out of the ratings.
        self._flags = [*flags, "--folds=1"]

    def _file(self, examples: Sequence[Example]) -> Path:
        return write_examples(self._runs.folder / f"rows-{name_for(examples)}.csv", examples)

    def _labelled(self, rows: list[Example]) -> list[str]:
        """The flags to fine-tune on these rows. Cross-validation would not change the model."""
        flags = [f"--train={self._file(rows)}", f"--test={self._file(self._scored)}", "--folds=1"]
        if len(rows) > FEW_LABELS and self._options.split == "test":
            flags.append(f"--valid={self._file(self._splits.valid)}")
        return flags

    def _pretrained(self, phases: list[str], *flags: str, shuffled: bool = False) -> list[str]:
        given = [f"--data={self._corpus}", *self._flags, *flags]
        return self._runs.pretrain(dict.fromkeys(phases, given), self._text, shuffled=shuffled)

    def _setfit(self, rows: list[Example], seed: int, accelerated: bool) -> float:
        options = self._options
        model = options.model or PRESETS[options.preset or "tiny"].discriminator
        given = model, rows, self._scored, seed, accelerated

        def work() -> dict[str, Any]:
            return {"accuracy": setfit_peer.accuracy(*given, Backend.choose(options.device))}

        return float(self._runs.once(f"setfit-{name_for(*given)}", work)["accuracy"])

    def _accuracy_of(self, model: str) -> float:
        predictions = engine.load(model, device=self._options.device).predict(
            e.text for e in self._scored
        )
        return float(
            np.mean([p["label"] == e.label for p, e in zip(predictions, self._scored, strict=True)])
        )

    def accuracies(self, count: str, seed: int) -> Iterator[tuple[str, float]]:
        options, rows = self._options, self._splits.train
        rows = rows if count == "all" else sample(rows, int(count), seed)
        labelled = self._labelled(rows)

        def tuned(start: list[str]) -> float:
            return float(self._runs.finetune(start, labelled, seed)["test"]["accuracy"])

        summary = self._runs.finetune(self._runs.start, labelled, seed)
        yield BASELINE, summary["test"]["accuracy"]
        yield TFIDF, summary["baselines"]["tfidf"]["test"]["accuracy"]
        if "setfit" in (options.only or ()):
            yield "SetFit", self._setfit(rows, seed, accelerated=False)
        if "fast-setfit" in (options.only or ()):
            yield "SetFit, with `engine.accelerate`", self._setfit(rows, seed, accelerated=True)
        for name, (row, phases) in RECIPES.items():
            if name in (options.only or RECIPES):
                yield row, tuned(self._pretrained(phases, shuffled=name == "shuffled"))
        if options.ratings:
            path, column = options.ratings
            flags = f"--data={path}", f"--rating-column={column}"
            yield "polarity, from ratings", tuned(self._pretrained(["polarity"], *flags))
        if options.teacher and not self._splits.has_aspects:
            teacher, summary = self._runs.train(
                ["--phase=finetune", f"--model={options.teacher}", *labelled, f"--seed={seed}"]
            )
            yield "the teacher, fine-tuned on those labels", summary["test"]["accuracy"]
            (student,) = self._pretrained(["polarity"], f"--teacher={teacher}")
            yield "its student, as it is", self._accuracy_of(student.removeprefix("--model="))


def run(options: Namespace, tasks: Tasks) -> dict[str, Any]:
    """Accuracies and times by the number of labels, the variant, the task and the seed."""
    runs = Runs(options)
    result: dict[str, Any] = {
        "model": options.model or options.preset or "tiny",
        "split": options.split,
    }
    for name, flags in tasks.items():
        task = _Task(name, flags, options, runs)
        for count, seed in product(options.labels or ("200", "1000", "all"), range(options.seeds)):
            for variant, accuracy in task.accuracies(count, seed):
                say(f"{name}, {count} labels, seed {seed}, {variant}: {100 * accuracy:.1f}")
                for figure, value in {"accuracy": 100 * accuracy, "seconds": runs.seconds}.items():
                    by_variant = result.setdefault(figure, {}).setdefault(count, {})
                    by_variant.setdefault(variant, {}).setdefault(name, []).append(round(value, 3))
                runs.seconds = 0
    return result


def rows(result: dict[str, Any]) -> list[list[str]]:
    tasks = list(next(iter(result["accuracy"].values()))[BASELINE])
    table = [["labels", f"{result['split']} accuracy, {result['model']}", *tasks, "gain"]]
    for count, variants in result["accuracy"].items():
        for place, (variant, by_task) in enumerate(variants.items()):
            cells = (shown(by_task[task]) if task in by_task else "" for task in tasks)
            gain = "" if variant == BASELINE else shown(gains(by_task, variants[BASELINE]), "+")
            table.append(["" if place else count, variant, *cells, gain])
    return table


def time_rows(result: dict[str, Any]) -> list[list[str]]:
    """A variant's time covers all of its phases, from reading the data to scoring the test set."""
    tasks = list(next(iter(result["seconds"].values()))[BASELINE])
    table = [["labels", f"seconds, {result['model']}", *tasks]]
    for count, variants in result["seconds"].items():
        for variant, by_task in variants.items():
            if variant != TFIDF:  # It is part of every fine-tune.
                cells = (f"{np.mean(by_task[t]):,.0f}" if t in by_task else "" for t in tasks)
                table.append([count, variant, *cells])
    return table
