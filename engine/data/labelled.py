"""Labelled examples from a file, a folder per class, or one of the paper's tasks."""

from __future__ import annotations

import hashlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError
from ..settings import Settings
from . import hub
from .columns import as_text, find_column, need_column
from .draws import Purpose, generator
from .files import ASSETS, Reading, data_files, is_hidden, lines, suffix
from .tables import Row, Table, from_records, read_table

MAX_LABELS = 1000
_NO_LABEL = re.compile(r"|NaN|nan|#N/A|#[A-Z/0]+[!?]")  # Empty, or a spreadsheet's error.
HUB_TASKS = {
    "sst5": "SetFit/sst5",
    "imdb": "stanfordnlp/imdb",
    "yelp2": "fancyzhx/yelp_polarity",
    "yelp5": "Yelp/yelp_review_full",
}


class Example(NamedTuple):
    text: str
    aspect: str | None
    label: str


@dataclass
class Splits:
    name: str
    labels: list[str]
    train: list[Example]
    valid: list[Example]
    test: list[Example]
    left_out: dict[str, int]

    @property
    def has_aspects(self) -> bool:
        return self.train[0].aspect is not None

    def shared_with_test(self) -> int:
        """Test examples whose text is also in the training data."""
        seen = {_same_text(example) for example in self.train}
        return sum(_same_text(example) in seen for example in self.test)

    def digest(self) -> str:
        content = json.dumps([self.train, self.valid, self.test])
        return hashlib.sha256(content.encode()).hexdigest()[:16]


def _same_text(example: Example) -> str:
    return " ".join(example.text.casefold().split())


def _same_label(label: str) -> str:
    """`Positive` is `positive`, and `1.0` and `1e+00` are `1`."""
    label = " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".") or label
    if re.fullmatch(r"[-+]?\d{1,15}([.,]0+)?|[-+]?\d(\.\d+)?e[-+]\d\d", label):
        return as_text(float(label.replace(",", ".")))
    return label


def _reason_to_drop(text: str, aspect: str | None, label: str) -> str | None:
    if not text or aspect == "":
        return "no aspect" if text else "no text"
    if _NO_LABEL.fullmatch(label):
        return "no label"
    if label[0].isdigit() and text.casefold() in ("total", "grand total"):
        return "a spreadsheet's total"
    return "the label conflict" if aspect and label.casefold() == "conflict" else None


def _class_folders(folders: list[Path], reading: Reading) -> Iterator[Row]:
    for folder in folders:
        if folder.name == "unsup":
            reading.note(f"{folder}: passed over, since IMDB keeps unlabelled reviews there")
            continue
        for file in data_files(folder, reading.note):
            if file.parent != folder or suffix(file) not in (".txt", ".text"):
                raise UserError(
                    f"{folder.parent} must hold one folder a class, with one .txt file an "
                    f"example, but has {file}. Name the folder of one split, or one file."
                )
            yield {"text": "".join(lines(file, reading.encoding)), "label": folder.name}


def labelled_tables(path: Path, reading: Reading) -> Iterator[tuple[Table, Reading]]:
    folders = sorted(p for p in path.glob("*") if p.is_dir() and not is_hidden(p.name))
    if folders:
        yield from_records(path, _class_folders(folders, reading)), Reading(note=reading.note)
        return
    for file in data_files(path, reading.note):
        yield read_table(file, reading, labelled=True), reading


def read_examples(
    name: object, tables: Iterable[tuple[Table, Reading]], left_out: Counter[str]
) -> list[Example]:
    examples = []
    for table, reading in tables:
        if not table.columns:
            continue
        text_column = table.text_column(reading)
        label_column = need_column(table.name, table.columns, "label", reading)
        aspect_column = find_column(table.name, table.columns, "aspect", reading)
        if text_column == label_column:
            raise UserError(f'{table.name}: "{text_column}" can\'t be both the text and the label.')
        dropped: Counter[str] = Counter()
        for row in table.rows:
            text, label = table.text(row, text_column), table.text(row, label_column)
            aspect = None if aspect_column is None else table.text(row, aspect_column)
            if reason := _reason_to_drop(text, aspect, label):
                dropped[reason] += 1
            else:
                examples.append(Example(text, aspect, label))
        for reason, count in dropped.items():
            reading.note(f"{table.name}: left out {count:,} rows with {reason}")
        left_out.update(dropped)
    if not examples:
        raise UserError(f"{name} has no row with both a text and a label.")
    return examples


def _label_names(name: str, examples: Sequence[Example]) -> list[str]:
    """Each label under its commonest spelling; numbers in their order, words in the alphabet's."""
    counts = Counter(example.label for example in examples)
    spellings = {
        _same_label(label): label for label in sorted(counts, key=lambda s: (counts[s], s))
    }
    if not 2 <= len(spellings) <= MAX_LABELS:
        raise UserError(
            f"{name} has {len(spellings):,} distinct labels, such as {examples[0].label[:40]!r}; a "
            f"classifier needs 2 to {MAX_LABELS:,}. Check the data and --label-column."
        )
    if all(re.fullmatch(r"-?\d+", key) for key in spellings):
        return sorted(spellings, key=int)
    return [spellings[key] for key in sorted(spellings)]


def with_known_labels(
    name: object, examples: Sequence[Example], labels: list[str]
) -> list[Example]:
    known = {_same_label(label): label for label in labels}
    spelled = {label: known.get(_same_label(label), "") for label in {e.label for e in examples}}
    if unknown := sorted(label for label, name in spelled.items() if not name):
        raise UserError(
            f"{name} has labels that training never saw: {', '.join(unknown[:10])}. "
            f"Training has: {', '.join(labels[:30])}. Relabel or remove those rows."
        )
    return [example._replace(label=spelled[example.label]) for example in examples]


def _hold_out(name: str, examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """A tenth of each label's texts. Rows with one text stay together, and every label trains.

    The split ignores `--seed`, so that runs with different seeds are compared on the same rows.
    """
    texts = [_same_text(example) for example in examples]
    by_label: dict[str, dict[str, None]] = {}
    for text, example in zip(texts, examples, strict=True):
        by_label.setdefault(example.label, {})[text] = None
    placed = {next(iter(group)) for group in by_label.values()}  # These stay in training.
    held: set[str] = set()
    draws = generator(0, 0, Purpose.SPLIT)
    for group in by_label.values():
        free = [text for text in group if text not in placed]
        held.update(free[i] for i in draws.permutation(len(free))[: max(round(len(free) / 10), 1)])
        placed.update(free)
    if not held:
        raise UserError(f"{name} has too few texts to set some aside for validation. Pass --valid.")
    pairs = list(zip(texts, examples, strict=True))
    return [e for t, e in pairs if t not in held], [e for t, e in pairs if t in held]


def semeval_files(task: str, folder: str | None) -> dict[str, Path]:
    if folder is None:
        raise UserError(
            f"--task {task} needs your copy of SemEval-2014 Task 4. Pass --task-folder."
        )
    root, domain = Path(folder), "lap" if task == "lap14" else "rest"
    files = sorted(f for f in root.rglob("*") if f.suffix.lower() in (".xml", ".json"))
    files = [f for f in files if domain in f"{f.parent.name}/{f.name}".lower()]
    for parent in sorted({f.parent for f in files}, key=lambda p: (len(p.parts), p)):
        found = {
            split: [f for f in files if f.parent == parent and word in f.name.lower()]
            for split, word in (("train", "train"), ("valid", "dev"), ("test", "test"))
        }
        if len(found["train"]) == len(found["test"]) == 1:
            return {split: paths[0] for split, paths in found.items() if paths}
    raise UserError(
        f'{folder} does not hold one train and one test file with "{domain}" in their names or '
        "their folder's. Name the files with --train and --test."
    )


def load_splits(settings: Settings, reading: Reading) -> Splits:
    task = settings.task or (None if settings.train else "mr")
    named = {"train": settings.train, "valid": settings.valid, "test": settings.test}
    paths = {split: Path(path) for split, path in named.items() if path}
    if task:
        reading = Reading(note=reading.note)
    if task == "mr":
        paths = {split: ASSETS / "mr" / f"{split}.tsv" for split in named}
    elif task in ("lap14", "res14"):
        paths = semeval_files(task, settings.task_folder)
    sources: dict[str, tuple[object, Iterable[tuple[Table, Reading]]]]
    sources = {split: (path, labelled_tables(path, reading)) for split, path in paths.items()}
    if task in HUB_TASKS:
        splits = {"train": "train", "test": "test"} | (
            {"valid": "validation"} if task == "sst5" else {}
        )
        reading = replace(reading, text_column="text", label_column="label")
        sources = {
            s: (task, [(hub.dataset_table(HUB_TASKS[task], n), reading)]) for s, n in splits.items()
        }

    name = "the bundled sample (MR)" if task == "mr" else task or str(settings.train)
    left_out: Counter[str] = Counter()
    parts = {split: read_examples(*source, left_out) for split, source in sources.items()}
    if len({e.aspect is None for part in parts.values() for e in part}) > 1:
        raise UserError(f"Of {name} and its validation and test data, only some have aspects.")
    labels = _label_names(name, parts["train"])
    parts = {
        split: with_known_labels(sources[split][0], part, labels) for split, part in parts.items()
    }
    if "valid" not in parts:
        parts["train"], parts["valid"] = _hold_out(name, parts["train"])
    return Splits(
        name, labels, parts["train"], parts["valid"], parts.get("test", []), dict(left_out)
    )
