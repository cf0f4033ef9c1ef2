"""The one reader for every command: any supported file as named columns and a stream of rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

from ...errors import UserError
from .arrow import arrow_rows, class_names
from .cells import Profile, as_text
from .delimited import read_text
from .excel import read_excel
from .folders import is_saved_dataset
from .grid import Grid, Numbered
from .headers import plain
from .json_files import json_rows
from .opening import STDIN, Reading, suffix
from .semeval import semeval_rows

Row = dict[str, Any]
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 1000, 2**22
_UNREADABLE = {
    **dict.fromkeys(
        (".xls", ".ods", ".numbers"),
        "a kind of workbook that can't be read. Save it as .xlsx or CSV",
    ),
    **dict.fromkeys(
        (".tar", ".tgz", ".7z", ".rar", ".zst"), "an archive. Unpack it, and pass what it holds"
    ),
    **dict.fromkeys(
        (".pdf", ".doc", ".docx", ".rtf"), "a formatted document. Save it as plain text"
    ),
    **dict.fromkeys(
        (".pkl", ".pickle"), "a pickle, which could run code. Save it as Parquet or CSV"
    ),
}


@dataclass
class Table:
    name: str
    columns: list[str]
    rows: Iterator[Row]
    sample: list[Row] = field(default_factory=list)  # The first of `rows`, to choose columns by.
    plain: bool = False  # One text a line, blank lines included.
    has_header: bool = True  # Without one, columns are named by their numbers.
    classes: dict[str, list[str]] = field(default_factory=dict)  # A column's own order of labels.
    left_out: Counter[str] = field(default_factory=Counter)  # Rows so far, by the reason.

    @cached_property
    def profiles(self) -> dict[str, Profile]:
        return {name: Profile(row.get(name) for row in self.sample) for name in self.columns}

    def text(self, row: Row, column: str) -> str:
        value = row.get(column)
        if isinstance(value, list | dict | bytes):
            raise UserError(
                f'Column "{column}" of {self.name} holds {type(value).__name__} values, not text.'
            )
        text = as_text(value).strip()
        # JSON can spell half a surrogate pair, as in a tweet cut mid-emoji; tokenizers refuse one.
        return text if text.isascii() else text.encode(errors="replace").decode()


def _sampled[T](
    items: Iterable[T], cells_of: Callable[[T], Iterable[Any]]
) -> tuple[list[T], Iterator[T]]:
    """The first items, and the rest."""
    rest, sample, size = iter(items), [], 0
    for item in rest:
        sample.append(item)
        size += sum(len(cell) for cell in cells_of(item) if isinstance(cell, str))
        if len(sample) == _SAMPLE_ROWS or (size > _SAMPLE_CHARACTERS and len(sample) > 2):
            break
    return sample, rest


def _named(cell: Any, names: dict[int, str]) -> Any:
    return [names.get(number) for number in cell] if isinstance(cell, list) else names.get(cell)


def from_records(
    name: object, records: Iterable[Row], classes: dict[str, list[str]] | None = None
) -> Table:
    """A class number becomes its name in `classes`. `datasets` stores -1 where there is no label."""
    if classes:
        names = {column: dict(enumerate(each)) for column, each in classes.items()}
        records = (row | {c: _named(row.get(c), names[c]) for c in names} for row in records)
    sample, rest = _sampled(records, dict.values)
    columns = list(dict.fromkeys(chain(*sample)))
    return Table(str(name), columns, chain(sample, rest), sample, classes=classes or {})


def from_lines(name: object, texts: Iterable[str]) -> Table:
    table = from_records(name, ({"text": text} for text in texts))
    table.columns, table.plain = ["text"], True
    return table


def _from_cells(
    name: str, numbered: Iterable[Numbered], reading: Reading, separated: bool = False
) -> Table:
    first, rest = _sampled(numbered, itemgetter(1))
    # A spreadsheet may start with any number of blank rows.
    while first and not any(as_text(cell).strip() for _, cells in first for cell in cells):
        first, rest = _sampled(rest, itemgetter(1))
    if not first:
        return Table(name, [], iter(()))
    grid = Grid(name, first, reading, separated)
    table = from_records(name, grid.records(chain(first[grid.start :], rest)))
    return replace(table, columns=grid.columns, has_header=grid.has_header, left_out=grid.left_out)


def _from_json(name: str, items: Iterator[Any], reading: Reading) -> Table:
    first = next(items, None)
    items = chain([] if first is None else [first], items)

    def checked(kinds: Any) -> Iterator[tuple[int, Any]]:
        for number, item in enumerate(items, 1):
            if item is not None and not isinstance(item, kinds):
                raise UserError(f"Item {number} of {name} is not a JSON object or a text.")
            yield number, item

    if isinstance(first, list):
        return _from_cells(name, ((number, item or []) for number, item in checked(list)), reading)
    records = (
        {"text": item} if isinstance(item, str) else item or {} for _, item in checked(dict | str)
    )
    return from_records(name, records)


def _from_text(name: str, path: Path, reading: Reading) -> Table:
    numbered, is_plain = read_text(path, reading)
    if not is_plain:
        return _from_cells(name, numbered, reading, separated=True)
    texts = (cells[0] for _, cells in numbered)
    first = next(texts, None)
    # A first line is a header only if the user has named it as the column.
    named = first and not reading.no_header and plain(first) == plain(reading.text_column or "\0")
    return from_lines(name, texts if named or first is None else chain([first], texts))


def read_table(path: Path, reading: Reading) -> Table:
    """A file of no known kind is text: a table if its lines make one, or else one text a line."""
    name, kind = "standard input" if path == STDIN else str(path), suffix(path)
    if path.is_dir():
        if not is_saved_dataset(path):
            raise UserError(f"{path} is a folder. Name one file, or one split of a saved dataset.")
        shards = sorted(path.glob("data-*.arrow"))
        return from_records(
            name, chain.from_iterable(map(arrow_rows, shards)), class_names(shards[0])
        )
    if kind in _UNREADABLE:
        raise UserError(f"{path} is {_UNREADABLE[kind]}.")
    if kind in (".json", ".jsonl", ".ndjson"):
        return _from_json(name, json_rows(path, reading), reading)
    if kind in (".parquet", ".arrow"):
        return from_records(name, arrow_rows(path), class_names(path))
    if kind == ".xml":
        return from_records(name, semeval_rows(path))
    if kind in (".xlsx", ".xlsm"):
        return _from_cells(name, read_excel(path, reading), reading)
    return _from_text(name, path, reading)
