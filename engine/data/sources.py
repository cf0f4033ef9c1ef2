"""Where pre-training text comes from, as a stream of documents with a fingerprint."""

from __future__ import annotations

import hashlib
import heapq
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from .. import checksums
from ..errors import UserError
from ..settings import READING, Settings
from . import hub, version1
from .columns import described, text_column
from .files import Reading, suffix
from .folders import HELD_OUT, split_files
from .held_out import HeldOut
from .splits import Splits, load_splits
from .tables import Table, read_table

_SENTENCE = 250  # characters. Few texts have longer sentences on average.


@dataclass
class Source:
    name: str
    fingerprint: object  # Changes whenever the documents would, except for the Hub's revision.
    documents: Callable[[], Iterator[str]]
    rows_are_sentences: bool
    stop_after: int | None = None  # Sentences; for a source whose documents come shuffled.
    on_hub: bool = False


def splits_of(settings: Settings, reading: Reading) -> Splits:
    """A run's labelled data, read by the rules that the run began with."""
    return (version1.load_splits if settings.data_rules == 1 else load_splits)(settings, reading)


def _joined(lines: Iterable[str]) -> Iterator[str]:
    """Neighbouring lines as documents. A blank line ends one, and so does a quarter megabyte."""
    document: list[str] = []
    size = 0
    for line in lines:
        document.append(line)
        size += len(line)
        if not line or size > 2**18:
            yield " ".join(document)
            document, size = [], 0
    yield " ".join(document)


def _fair_sample(texts: Iterable[str], settings: Settings, sentences: int) -> list[str]:
    """Enough texts for that many sentences, in a random order. Each text has the same chance."""
    size = 8 * settings.max_length if settings.pack or settings.no_split else _SENTENCE
    least = 0 if settings.pack and settings.no_split else 1
    draws, total = random.Random(settings.seed), 0.0
    kept: list[tuple[float, str]] = []  # The texts with the highest draws so far.
    for text in filter(None, texts):
        heapq.heappush(kept, (draws.random(), text))
        total += max(len(text) / size, least)
        while total - (lowest := max(len(kept[0][1]) / size, least)) >= sentences:
            heapq.heappop(kept)
            total -= lowest
    return [text for _, text in sorted(kept)]


def _is_codes(table: Table) -> bool:
    """Whether a file holds a label, a number or an address on each line, and no text."""
    cells = [str(cell).strip() for row in table.sample for cell in row.values() if cell]
    return (
        len(table.sample) > 1 and bool(cells) and all(c.isascii() and " " not in c for c in cells)
    )


class _Documents:
    """Reads tables for pre-training, and keeps the held-out texts out."""

    def __init__(self, settings: Settings, reading: Reading, held_out: HeldOut) -> None:
        self.settings, self.reading, self.held_out = settings, reading, held_out
        self._said: set[str] = set()
        self._removed = 0

    def texts(self, table: Table) -> Iterator[str]:
        if self.settings.data_rules == 1:
            yield from version1.texts(table, self.reading)
        elif table.sample:
            column, empty = text_column(table, self.reading), 0
            if not table.plain and (choice := described(table, {"text": column})) not in self._said:
                self._said.add(choice)
                self.reading.note(f"{table.name}: {choice}")
            for row in table.rows:
                yield (text := table.text(row, column))
                empty += not text
            if empty and not table.plain:
                self.reading.note(f"{table.name}: left out {empty:,} rows with no text")

    def safe(self, texts: Iterable[str]) -> Iterator[str]:
        for text in texts:
            kept = self.held_out.removed_from(text)
            self._removed += kept != text
            if kept or not text:
                yield kept

    def report(self) -> None:
        if self._removed:
            self.reading.note(
                f"held out: took validation or test text out of {self._removed:,} rows"
            )

    def of_tables(self, tables: Iterable[Table]) -> Iterator[str]:
        for table in tables:
            texts = self.safe(self.texts(table)) if self.held_out else self.texts(table)
            join = self.settings.pack and (table.plain or self.settings.no_split)
            yield from _joined(texts) if join else texts
        self.report()

    def of_files(self, files: dict[str, list[Path]]) -> Iterator[str]:
        for file in (file for split in HELD_OUT for file in files.get(split, ())):
            self.held_out.add(self.texts(read_table(file, self.reading)))
        training = sorted(f for split, each in files.items() if split not in HELD_OUT for f in each)

        def tables() -> Iterator[Table]:
            skipped = []
            for file in training:
                table = read_table(file, self.reading)
                if len(training) > 1 and _is_codes(table):
                    skipped.append(file.name)
                else:
                    yield table
            if skipped:
                self.reading.note(
                    f"passed over {len(skipped):,} files with no prose, such as {skipped[0]}"
                )

        yield from self.of_tables(tables())

    def of_hub(self, name: str, sentences: int | None) -> Iterator[str]:
        settings = self.settings
        if sentences is None:
            yield from self.of_tables([hub.dataset_table(name, "train")])
        elif settings.data_rules == 1:
            table = hub.dataset_table(
                name, "train", arrange=lambda d: d.shuffle(seed=settings.seed)
            )
            yield from self.of_tables([table])
        else:
            texts = self.safe(self.texts(hub.spread_table(name, self.reading.note)))
            sample = _fair_sample(texts, settings, sentences)
            self.report()
            yield from _joined(sample) if settings.pack and settings.no_split else sample


def _quietly(settings: Settings) -> Splits:
    # Pre-training needs the line between the splits, and not the meaning of the labels.
    return splits_of(
        replace(settings, problem="single-label"), Reading.of(settings, lambda _: None)
    )


def _training_text(documents: _Documents) -> Source:
    settings = documents.settings
    splits = splits_of(replace(settings, problem="single-label"), documents.reading)
    if settings.data_rules > 1:
        documents.held_out.add(splits.held_out_texts())
    texts = list(documents.safe(dict.fromkeys(example.text for example in splits.train)))
    documents.report()
    digest = hashlib.sha256()
    for text in texts:
        digest.update(f"{text}\0".encode())
    sentences = (
        settings.no_split
        or settings.task in ("mr", "sst5")
        or not (settings.task or settings.train)
    )
    arranged = _joined if settings.pack and sentences else iter
    name = f"the training text of {splits.name}"
    return Source(name, digest.hexdigest(), lambda: arranged(texts), sentences)


def _fingerprint(files: dict[str, list[Path]]) -> object:
    everything = [file for each in files.values() for file in each]
    for file in everything:
        if not file.is_file():
            raise UserError(
                f"{file} is not a regular file." if file.exists() else f"{file} does not exist."
            )
    return [
        {split: list(map(suffix, each)) for split, each in files.items()},
        checksums.of_files(everything),
    ]


def find_source(settings: Settings, reading: Reading) -> Source:
    """The text of `--data`, or else of the training split, without any held-out text."""
    name, held_out = settings.data, HeldOut()
    if settings.data_rules > 1:
        if settings.finetuning:
            held_out.add(_quietly(settings.finetuning).held_out_texts())
        elif name and (settings.train or settings.task):
            held_out.add(_quietly(settings).held_out_texts())
    documents = _Documents(settings, reading, held_out)
    if name is None:
        return _training_text(documents)
    how = [[getattr(settings, option) for option in READING], held_out.digest()]
    if hub.is_hub_id(name):
        # Tokenising all of Wikipedia to sample from it would take hours, so rows are sampled first.
        # The sentence phase needs more, since it keeps only some of what it reads.
        wanted = settings.max_sentences and settings.max_sentences * (
            8 if settings.phase == "sentence" else 1
        )
        content = [name, wanted and settings.seed, wanted]
        return Source(
            name,
            [content, how],
            lambda: documents.of_hub(name, wanted),
            settings.no_split,
            wanted,
            True,
        )
    if settings.data_rules == 1:
        files = {"train": version1.data_files(Path(name))}
        tables = (version1.read_table(file, reading) for file in files["train"])
        return Source(
            name, [_fingerprint(files), how], lambda: documents.of_tables(tables), settings.no_split
        )
    files = split_files(Path(name), reading.note)
    if held := [file for split in HELD_OUT for file in files.get(split, ())]:
        reading.note(
            f"{name}: held out its validation and test data, {len(held):,} files such as {held[0].name}"
        )
    return Source(
        name, [_fingerprint(files), how], lambda: documents.of_files(files), settings.no_split
    )
