"""What pre-training is worth to a user who has many texts and few labels.

Each task is pre-trained on its own training text, without the labels. Each seed then draws another
sample of the labels to fine-tune on.
"""

from __future__ import annotations

import csv
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import engine
from engine.config.topics import FEW_LABELS
from engine.data.labelled.examples import Example
from engine.data.labelled.splits import Splits
from engine.runtime.tracking import say

from .runs import Runs, gains, name_for, shown
from .tasks import Tasks, splits_of, write_corpus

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
        path = self._runs.folder / f"rows-{name_for(examples)}.csv"
        columns = [0, 1, 2] if self._splits.has_aspects else [0, 2]
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(
                [row[n] for n in columns] for row in [Example._fields, *examples]
            )
        return path

    def _labelled(self, count: str, seed: int) -> list[str]:
        """The flags for a sample of the labels. Cross-validation would not change the model."""
        rows, test = self._splits.train, f"--test={self._file(self._scored)}"
        if count != "all":
            rows = [
                rows[n] for n in np.random.default_rng(seed).permutation(len(rows))[: int(count)]
            ]
        flags = [f"--train={self._file(rows)}", test, "--folds=1"]
        if len(rows) > FEW_LABELS and self._options.split == "test":
            flags.append(f"--valid={self._file(self._splits.valid)}")
        return flags

    def _pretrained(self, phases: list[str], *flags: str, shuffled: bool = False) -> list[str]:
        """The flag that names the model after these phases."""
        start = self._runs.start
        for phase in phases:
            given = [f"--phase={phase}", f"--data={self._corpus}", *self._flags, *flags]
            model, _ = self._runs.train(
                [*self._runs.preset, *start, *given], self._text, shuffled=shuffled
            )
            start = [f"--model={model}"]
        return start

    def _accuracy_of(self, model: str) -> float:
        predictions = engine.load(model, device=self._options.device).predict(
            e.text for e in self._scored
        )
        return float(
            np.mean([p["label"] == e.label for p, e in zip(predictions, self._scored, strict=True)])
        )

    def accuracies(self, count: str, seed: int) -> Iterator[tuple[str, float]]:
        options, labelled = self._options, self._labelled(count, seed)

        def tuned(start: list[str]) -> float:
            return float(self._runs.finetune(start, labelled, seed)["test"]["accuracy"])

        summary = self._runs.finetune(self._runs.start, labelled, seed)
        yield TFIDF, summary["baselines"]["tfidf"]["test"]["accuracy"]
        yield BASELINE, summary["test"]["accuracy"]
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
    """Accuracies by the number of labels, the variant and the task."""
    runs, result = Runs(options), dict[str, Any]()
    for name, flags in tasks.items():
        task = _Task(name, flags, options, runs)
        for count in options.labels or ("200", "1000", "all"):
            found = defaultdict(list)
            for seed in range(options.seeds):
                for variant, accuracy in task.accuracies(count, seed):
                    found[variant].append(round(100 * accuracy, 3))
            for variant, scores in found.items():
                result.setdefault(count, {}).setdefault(variant, {})[name] = scores
                say(f"{name}, {count} labels, {variant}: {' '.join(f'{s:.1f}' for s in scores)}")
    return {
        "model": options.model or options.preset or "tiny",
        "split": options.split,
        "accuracy": result,
    }


def rows(result: dict[str, Any]) -> list[list[str]]:
    tasks = list(next(iter(result["accuracy"].values()))[BASELINE])
    table = [["labels", f"{result['split']} accuracy, {result['model']}", *tasks, "gain"]]
    for count, variants in result["accuracy"].items():
        for place, (variant, by_task) in enumerate(variants.items()):
            cells = (shown(by_task[task]) if task in by_task else "" for task in tasks)
            gain = "" if variant == BASELINE else shown(gains(by_task, variants[BASELINE]), "+")
            table.append(["" if place else count, variant, *cells, gain])
    return table
