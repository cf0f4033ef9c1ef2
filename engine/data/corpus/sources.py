"""Where pre-training text comes from, as a stream of documents with a fingerprint."""

from __future__ import annotations

import heapq
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from ... import checksums
from ...config.topics import CorpusOptions, FileOptions, LabelledData
from ...errors import UserError
from ..files import hub
from ..files.folders import HELD_OUT, split_files
from ..files.opening import Reading, suffix
from ..files.tables import Table, read_table
from ..labelled.columns import described, named_column, text_column
from ..labelled.held_out import HeldOut
from ..labelled.problems import UnclearLabels
from ..labelled.splits import Splits
from ..rules import Rules

_SENTENCE = 250  # characters. Few texts have longer sentences on average.


@dataclass(frozen=True)
class CorpusRequest:
    """All that decides which sentences a corpus holds."""

    options: CorpusOptions
    labelled: LabelledData  # Without `options.data`, its training text is the corpus.
    files: FileOptions
    max_length: int
    seed: int
    rules: Rules
    tested_on: tuple[LabelledData, FileOptions] | None = None  # Other data to hold texts out for.
    sentences_wanted: int | None = None  # A Hub dataset is sampled down to about this many.
    rating_column: str | None = None  # With one, each document is `Rated`.
    learns_labels: bool = False  # Whether a text's target could give its label away.


class Rated(str):
    """A text with its cell in the column of ratings."""

    rating: str

    @classmethod
    def of(cls, text: str, rating: str) -> Rated:
        rated = cls(text)
        rated.rating = rating
        return rated


@dataclass
class Source:
    name: str
    fingerprint: object  # Changes whenever the documents would, except for the Hub's revision.
    documents: Callable[[], Iterator[str]]
    rows_are_sentences: bool
    stop_after: int | None = None  # Sentences; for a source whose documents come shuffled.
    on_hub: bool = False
    for_aspects: bool = False  # Whether the command's labelled data has aspects.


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


def fair_sample(texts: Iterable[str], request: CorpusRequest, sentences: int) -> list[str]:
    """Enough texts for that many sentences, in a random order. Each text has the same chance."""
    pack, no_split = request.options.pack, request.options.no_split
    size = 8 * request.max_length if pack or no_split else _SENTENCE
    least = 0 if pack and no_split else 1
    draws, total = random.Random(request.seed), 0.0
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

    def __init__(self, request: CorpusRequest, reading: Reading, held_out: HeldOut) -> None:
        self.request, self.reading, self.held_out = request, reading, held_out
        self._said: set[str] = set()
        self._removed = 0

    def texts(self, table: Table, rated: bool = True) -> Iterator[str]:
        if (earlier_rule := self.request.rules.texts) and not self.request.rating_column:
            yield from earlier_rule(table, self.reading)
        elif table.sample:
            name = self.request.rating_column
            rating = name and rated and named_column(table, "rating", name)
            column, empty = text_column(table, self.reading), 0
            if not table.plain and (choice := described(table, {"text": column})) not in self._said:
                self._said.add(choice)
                self.reading.note(f"{table.name}: {choice}")
            for row in table.rows:
                text = table.text(row, column)
                yield Rated.of(text, table.text(row, rating)) if rating else text
                empty += not text
            if empty and not table.plain:
                self.reading.note(f"{table.name}: left out {empty:,} rows with no text")

    def safe(self, texts: Iterable[str]) -> Iterator[str]:
        for text in texts:
            kept = self.held_out.removed_from(text)
            self._removed += kept != text
            if kept or not text:
                yield Rated.of(kept, text.rating) if isinstance(text, Rated) else kept

    def report(self) -> None:
        if self._removed:
            self.reading.note(
                f"held out: took validation or test text out of {self._removed:,} rows"
            )

    def of_tables(self, tables: Iterable[Table]) -> Iterator[str]:
        for table in tables:
            texts = self.safe(self.texts(table)) if self.held_out else self.texts(table)
            join = self.request.options.pack and (table.plain or self.request.options.no_split)
            yield from _joined(texts) if join else texts
        self.report()

    def of_files(self, files: dict[str, list[Path]]) -> Iterator[str]:
        for file in (file for split in HELD_OUT for file in files.get(split, ())):
            self.held_out.add(self.texts(read_table(file, self.reading), rated=False))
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
        request, options = self.request, self.request.options
        if sentences is None:
            yield from self.of_tables([hub.dataset_table(name, "train")])
        elif not request.rules.samples_fairly:
            table = hub.dataset_table(name, "train", arrange=lambda d: d.shuffle(seed=request.seed))
            yield from self.of_tables([table])
        else:
            texts = self.safe(self.texts(hub.spread_table(name, self.reading.note)))
            sample = fair_sample(texts, request, sentences)
            self.report()
            yield from _joined(sample) if options.pack and options.no_split else sample


def _splits(rules: Rules, labelled: LabelledData, reading: Reading) -> Splits:
    try:
        return rules.load_splits(labelled, reading)
    except UnclearLabels:  # Pre-training needs the line between the splits, and not their meaning.
        return rules.load_splits(replace(labelled, problem="single-label"), reading)


def _tested_on(request: CorpusRequest) -> Splits | None:
    """The labelled data whose held-out texts the corpus must not have, beside its own."""
    tested_on, labelled = request.tested_on, request.labelled
    if not tested_on and request.options.data and (labelled.train or labelled.task):
        tested_on = labelled, request.files
    if not tested_on or not request.rules.holds_out:
        return None
    labelled, files = tested_on
    return _splits(request.rules, labelled, Reading.of(files, lambda _: None))


def _training_text(documents: _Documents) -> Source:
    request = documents.request
    options, labelled = request.options, request.labelled
    splits = _splits(request.rules, labelled, documents.reading)
    if request.rules.holds_out:
        documents.held_out.add(splits.held_out_texts())
    texts = list(documents.safe(dict.fromkeys(example.text for example in splits.train)))
    documents.report()
    fingerprint = checksums.sha256_of(f"{text}\0".encode() for text in texts)
    task = labelled.task or (None if labelled.train else "mr")
    sentences = options.no_split or task in ("mr", "sst5")
    arranged = _joined if options.pack and sentences else iter
    name = f"the training text of {splits.name}"
    return Source(
        name, fingerprint, lambda: arranged(texts), sentences, for_aspects=splits.has_aspects
    )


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


def find_source(request: CorpusRequest, note: Callable[[str], None]) -> Source:
    """The text of `--data`, or else of the training split, without any held-out text."""
    splits, reading = _tested_on(request), Reading.of(request.files, note)
    held_out = HeldOut(splits.held_out_texts() if splits else ())
    if (
        splits and splits.folds and request.learns_labels
    ):  # Each of these rows is scored in its fold.
        held_out.add(example.text for example in splits.train)
        note("the cross-validated rows are kept out of --data; --folds 0 keeps out only a tenth")
    if request.rating_column:  # Its name then marks the header, and it is not taken for the text.
        reading = replace(reading, label_column=request.rating_column)
    documents = _Documents(request, reading, held_out)
    if request.options.data is None:
        return _training_text(documents)
    source = _named_data(request.options.data, documents)
    return replace(source, for_aspects=bool(splits and splits.has_aspects))


def _named_data(name: str, documents: _Documents) -> Source:
    request, reading, held_out = documents.request, documents.reading, documents.held_out
    no_split, rules = request.options.no_split, request.rules
    how = [astuple(request.files), held_out.digest()]
    if hub.is_hub_id(name):
        # Tokenising all of Wikipedia to sample from it would take hours, so rows are sampled first.
        wanted = request.sentences_wanted
        content = [name, wanted and request.seed, wanted]
        return Source(
            name, [content, how], lambda: documents.of_hub(name, wanted), no_split, wanted, True
        )
    if rules.corpus_files and rules.read_table:
        files = {"train": rules.corpus_files(Path(name))}
        tables = (rules.read_table(file, reading) for file in files["train"])
        return Source(
            name, [_fingerprint(files), how], lambda: documents.of_tables(tables), no_split
        )
    files = split_files(Path(name), reading.note)
    if held := [file for split in HELD_OUT for file in files.get(split, ())]:
        reading.note(
            f"{name}: held out its validation and test data, {len(held):,} files such as {held[0].name}"
        )
    return Source(name, [_fingerprint(files), how], lambda: documents.of_files(files), no_split)
