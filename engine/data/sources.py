"""Where pre-training text comes from, as a stream of documents with a fingerprint."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from ..settings import Settings
from . import hub
from .files import Reading, data_files
from .labelled import load_splits
from .tables import Table, read_table


@dataclass
class Source:
    name: str
    fingerprint: object  # Changes whenever the documents would.
    documents: Callable[[], Iterator[str]]
    rows_are_sentences: bool
    stop_after: int | None = None  # Sentences; for a stream too large to read to its end.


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


def _documents(tables: Iterable[Table], settings: Settings, reading: Reading) -> Iterator[str]:
    def texts(table: Table) -> Iterator[str]:
        column, empty = table.text_column(reading), 0
        for row in table.rows:
            yield (text := table.text(row, column))
            empty += not text
        if empty and not table.plain:
            reading.note(f"{table.name}: left out {empty:,} rows with no text")

    for table in tables:
        if table.columns:
            join = settings.pack and (table.plain or settings.no_split)
            yield from _joined(texts(table)) if join else texts(table)


def _file_digest(path: Path) -> str:
    if not path.is_file():
        raise UserError(
            f"{path} is not a regular file." if path.exists() else f"{path} does not exist."
        )
    with path.open("rb") as file:
        return "".join(path.suffixes).lower() + hashlib.file_digest(file, "sha256").hexdigest()


def _training_text(settings: Settings, reading: Reading) -> Source:
    splits = load_splits(settings, reading)
    texts = list(dict.fromkeys(example.text for example in splits.train))
    digest = hashlib.sha256("\0".join(texts).encode()).hexdigest()
    sentences = (
        settings.no_split
        or settings.task in ("mr", "sst5")
        or not (settings.task or settings.train)
    )
    documents = _joined if settings.pack and sentences else iter
    return Source(
        f"the training text of {splits.name}", digest, lambda: documents(texts), sentences
    )


def find_source(settings: Settings, reading: Reading) -> Source:
    name, stop_after = settings.data, None
    if name is None:
        return _training_text(settings, reading)
    seed, files = None, None
    if hub.is_hub_id(name):
        # Preparing all of Wikipedia to sample from it would take hours: shuffle it and stop early.
        # The sentence phase needs more, since it keeps only some of what it reads.
        if settings.max_sentences:
            seed, stop_after = (
                settings.seed,
                settings.max_sentences * (8 if settings.phase == "sentence" else 1),
            )
        content: object = [name, hub.revision(name), seed, stop_after]
    elif hub.is_saved_dataset(Path(name)):
        content = [_file_digest(file) for file in sorted(Path(name).rglob("data-*.arrow"))]
    else:
        files = data_files(Path(name), reading.note)
        content = [_file_digest(file) for file in files]

    def documents() -> Iterator[str]:
        if files is None:
            return _documents([hub.dataset_table(name, "train", seed)], settings, reading)
        return _documents((read_table(file, reading) for file in files), settings, reading)

    how = [reading.text_column, reading.no_header, reading.encoding]
    return Source(name, [content, how], documents, settings.no_split, stop_after)
