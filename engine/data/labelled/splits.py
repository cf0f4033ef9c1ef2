"""A run's labelled data, as training, validation and test examples that share no text."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np

from ...checksums import sha256_of
from ...config.topics import FEW_LABELS, LabelledData
from ...errors import UserError
from ..files import hub
from ..files.folders import HELD_OUT, OTHER, split_files
from ..files.opening import Reading
from ..files.tables import read_table
from ..tokenizer import Tokenizer
from .columns import MissingColumn, text_column
from .examples import (
    Example,
    Labelled,
    Tables,
    held_out_tables,
    labelled_tables,
    need_examples,
    read_examples,
)
from .held_out import HeldOut, bare, fold_numbers, validation_rows
from .paper_tasks import HUB_TASKS, hub_splits, task_files
from .problems import choose_problem, evident_problem, output_names, spelled_out

_SHORTEST_LIMIT, _LONGEST_LIMIT = 64, 2048  # tokens


@dataclass
class Splits:
    name: str
    labels: list[str]
    train: list[Example]
    valid: list[Example]
    test: list[Example]
    left_out: dict[str, int]
    columns: dict[str, str] = field(default_factory=dict)
    also_held: list[str] = field(default_factory=list)  # Held-out texts that are not scored.
    test_texts_in_train: int = 0  # As the files were given.
    folds: list[int] = field(default_factory=list)  # Each training row's, under cross-validation.
    problem: str = "single-label"

    @property
    def has_aspects(self) -> bool:
        return self.train[0].aspect is not None

    def held_out_texts(self) -> list[str]:
        return [example.text for example in self.valid + self.test] + self.also_held

    def counts(self) -> dict[str, int]:
        return {"train": len(self.train), "valid": len(self.valid), "test": len(self.test)}

    def scored(self) -> dict[str, list[Example]]:
        """The examples behind each split's score. Cross-validation scores the training rows."""
        splits = {"valid": self.train if self.folds else self.valid, "test": self.test}
        return {name: examples for name, examples in splits.items() if examples}

    def fold_rows(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each fold, the rows to train on and those to score."""
        folds = np.array(self.folds)
        return [(np.flatnonzero(folds != n), np.flatnonzero(folds == n)) for n in np.unique(folds)]

    def describe(self) -> str:
        counts = ", ".join(f"{count:,} {split}" for split, count in self.counts().items())
        if self.folds:
            counts = counts.replace(", 0 valid", f" (validated in {len(self.fold_rows())} folds)")
        aspects = "; with aspects" if self.has_aspects else ""
        kind = {"single-label": "labels", "multi-label": "any of the labels"}.get(self.problem)
        return (
            f"{self.name}, {counts}; {kind or 'a number'}: {', '.join(self.labels[:20])}{aspects}"
        )

    def usual_length(self, tokenizer: Tokenizer) -> int:
        """A limit in tokens that leaves 99 in 100 training texts whole."""
        sample = self.train[:: len(self.train) // 5000 + 1]
        texts = [f"{example.aspect or ''} {example.text}" for example in sample]
        lengths = tokenizer.encode(texts, None, _LONGEST_LIMIT).lengths
        needed = int(np.percentile(lengths, 99, method="higher")) + 1  # An aspect has a [SEP] too.
        return min(max(-(-needed // 16) * 16, _SHORTEST_LIMIT), _LONGEST_LIMIT)

    def _as_json(self) -> Iterator[str]:
        """The three lists as JSON, an example at a time to save memory."""
        for opening, examples in (("[[", self.train), ("], [", self.valid), ("], [", self.test)):
            yield opening
            for index, example in enumerate(examples):
                yield f"{', ' if index else ''}{json.dumps(example)}"
        yield "]]"

    def digest(self) -> str:
        kind = "" if self.problem == "single-label" else self.problem
        return sha256_of(piece.encode() for piece in chain([kind], self._as_json()))[:16]


def data_name(data: LabelledData) -> str:
    if data.task == "mr" or not (data.task or data.train):
        return "the bundled sample (MR)"
    return data.task or str(data.train)


def set_aside(
    name: str, examples: list[Example], same: Callable[[str], str] = bare, by_label: bool = True
) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and those to validate on."""
    strata = [e.label if by_label else "" for e in examples]
    held = validation_rows([e.text for e in examples], strata, same)
    if not any(held):
        raise UserError(f"{name} has too few texts to set some aside for validation. Pass --valid.")
    rows = list(zip(examples, held, strict=True))
    return [e for e, is_held in rows if not is_held], [e for e, is_held in rows if is_held]


def _read_task(task: str, folder: str | None, reading: Reading) -> dict[str, Labelled]:
    """A task's columns are known, so the user's flags for columns are left to `--data`."""
    if task in HUB_TASKS:
        known = Reading("text", "label", "none", note=reading.note)
        return {
            split: read_examples(
                task, [(hub.task_table(HUB_TASKS[task], name), known)], say_columns=False
            )
            for split, name in hub_splits(task).items()
        }
    known = Reading(remembered={"aspect": "term"} if task != "mr" else {}, note=reading.note)
    return {
        split: read_examples(path, [(read_table(path, known), known)], say_columns=False)
        for split, path in task_files(task, folder).items()
    }


def _texts(tables: Tables) -> Iterator[str]:
    for table, reading in tables:
        if table.sample:
            column = text_column(table, reading)
            yield from (table.text(row, column) for row in table.rows)


def _own_split(root: Path, files: list[Path], reading: Reading) -> Labelled | None:
    """A held-out split in the folder of `--train`. Contests often publish one without its labels."""
    reading = replace(reading, label_column=reading.label_column or reading.remembered["label"])
    try:
        found = read_examples(files[0], labelled_tables(root, files, reading))
    except MissingColumn:
        return None
    return found if found.examples else None


def _read_files(data: LabelledData, reading: Reading) -> tuple[dict[str, Labelled], list[str]]:
    """Each split's examples, and the texts of a folder's held-out splits that are not scored."""
    root = Path(str(data.train))
    files = split_files(root, reading.note)
    if "train" not in files:
        raise UserError(f"{root} has no training split. Name the file or folder to train on.")
    if others := files.get(OTHER):
        reading.note(
            f"{root}: passed over {len(others):,} files outside its labelled splits, such as "
            + others[0].name
        )
    train = need_examples(read_examples(root, labelled_tables(root, files["train"], reading)))
    parts, unscored = {"train": train}, list[str]()
    problem = evident_problem(train)[0] if data.problem == "auto" else data.problem
    reading = replace(reading, remembered=train.columns, problem=problem)
    for split in HELD_OUT:
        if named := getattr(data, split):
            parts[split] = read_examples(named, held_out_tables(Path(named), split, reading))
        if split not in files:
            continue
        if not named and (found := _own_split(root, files[split], reading)):
            parts[split] = found
            continue
        why = f"--{split} takes its place" if named else "it has no labels"
        reading.note(f"{root}: its {split} split is held out but not scored, since {why}")
        unscored += _texts(labelled_tables(root, files[split], reading))
    return parts, unscored


def _without(examples: list[Example], texts: Iterable[str]) -> list[Example]:
    held = HeldOut(texts)
    return [example for example in examples if example.text not in held]


def load_splits(data: LabelledData, reading: Reading, always_by_label: bool = False) -> Splits:
    name, unscored = data_name(data), list[str]()
    if data.train:
        parts, unscored = _read_files(data, replace(reading, problem=data.problem))
    else:
        parts = _read_task(data.task or "mr", data.task_folder, reading)
    first = parts["train"]
    if len({need_examples(part).examples[0].aspect is None for part in parts.values()}) > 1:
        raise UserError(f"Of {name} and its validation and test data, only some have aspects.")
    problem = choose_problem(first, data.problem, reading.note)
    labels = output_names(first, problem)
    given, valid, test = (
        spelled_out(parts.get(s, Labelled(s)), problem, labels) for s in ("train", *HELD_OUT)
    )
    left_out = sum((part.left_out for part in parts.values()), Counter[str]())
    unscored += [text for split in HELD_OUT if split in parts for text in parts[split].unlabelled]

    # The test data stays whole. Validation chooses the model, so it gives way to the test data.
    test_texts, given_valid = [example.text for example in test], len(valid)
    train = _without(given, [*test_texts, *(example.text for example in valid), *unscored])
    valid = _without(valid, test_texts)
    for split, count in (
        ("training", len(given) - len(train)),
        ("validation", given_valid - len(valid)),
    ):
        if count:
            where = "held-out" if split == "training" else "test"
            reading.note(
                f"{name}: left out {count:,} {split} rows whose text is also in the {where} data"
            )
            left_out[f"a {where} text"] = count
    if len({example.label for example in train}) < 2:
        raise UserError(
            f"Nothing is left to learn from {name} once the texts that are also in the validation "
            "or test data are taken out. Pass other texts as --valid and --test, or leave those out."
        )
    shared = (
        len(test) - len(_without(test, (e.text for e in given))) if len(train) < len(given) else 0
    )
    folds = []
    if not valid and (not data.folds or len(train) > FEW_LABELS):
        # This goes by the data and not by `--problem`, so that every phase holds out the same rows.
        by_label = always_by_label or evident_problem(first)[0] == "single-label"
        train, valid = set_aside(name, train, by_label=by_label)
    elif not valid and data.folds > 1:
        folds = fold_numbers([e.text for e in train], [e.label for e in train], data.folds)
        if not any(folds):
            raise UserError(f"{name} has too few texts to validate on. Pass --valid.")
    rest = dict(left_out), first.columns, unscored, shared, folds, problem
    return Splits(name, labels, train, valid, test, *rest)
