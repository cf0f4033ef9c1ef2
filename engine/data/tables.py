"""The one reader for every command: any supported file as named columns and a stream of rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from ..errors import UserError
from .cells import Profile, as_text, is_figure
from .files import STDIN, Reading, suffix
from .folders import is_saved_dataset
from .formats.arrow import arrow_rows, class_names
from .formats.delimited import read_text
from .formats.excel import read_excel
from .formats.json_files import json_rows
from .formats.semeval import semeval_rows
from .headers import filled, find_header, plain, unique_names

Row = dict[str, Any]
Numbered = Iterable[tuple[int, Sequence[Any]]]  # The cells of each row, with its line number.
T = TypeVar("T")
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 1000, 2**22
_TOTALS = {"Total", "TOTAL", "Totals", "Grand Total", "Grand total", "GRAND TOTAL"}
_UNREADABLE = {
    **dict.fromkeys((".xls", ".ods", ".numbers"), "a kind of workbook that can't be read. Save it as .xlsx or CSV"),
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar", ".zst"), "an archive. Unpack it, and pass what it holds"),
    **dict.fromkeys((".pdf", ".doc", ".docx", ".rtf"), "a formatted document. Save it as plain text"),
    **dict.fromkeys((".pkl", ".pickle"), "a pickle, which could run code. Save it as Parquet or CSV"),
}  # fmt: skip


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


def _sampled(items: Iterable[T], cells_of: Any) -> tuple[list[T], Iterator[T]]:
    """The first items, and the rest."""
    rest, sample, size = iter(items), [], 0
    for item in rest:
        sample.append(item)
        size += sum(len(cell) for cell in cells_of(item) if isinstance(cell, str))
        if len(sample) == _SAMPLE_ROWS or (size > _SAMPLE_CHARACTERS and len(sample) > 2):
            break
    return sample, rest


def from_records(
    name: object, records: Iterable[Row], classes: dict[str, list[str]] | None = None
) -> Table:
    """A class number becomes its name in `classes`. `datasets` stores -1 where there is no label."""
    if classes:
        names = {column: dict(enumerate(each)) for column, each in classes.items()}
        records = (row | {c: names[c].get(row.get(c, -1)) for c in names} for row in records)
    sample, rest = _sampled(records, dict.values)
    columns = list(dict.fromkeys(chain(*sample)))
    return Table(str(name), columns, chain(sample, rest), sample, classes=classes or {})


def from_lines(name: object, texts: Iterable[str]) -> Table:
    table = from_records(name, ({"text": text} for text in texts))
    table.columns, table.plain = ["text"], True
    return table


def _widest_allowed(header: Sequence[str], body: Sequence[Sequence[str]]) -> int | None:
    """How many cells a row may have, empty ones included. None allows any number of empty ones.

    A separator too many in a text moves the later cells along. Where the last column may be empty,
    the only sign of that is an empty cell too many.
    """
    width = max(len(header), min(map(len, body), default=0))
    last = max((index for index, name in enumerate(header) if name.strip()), default=0)
    regular = [row for row in body if len(row) <= width]
    return width if any(not filled(row[last : last + 1]) for row in regular) else None


def _from_cells(name: str, numbered: Numbered, reading: Reading, separated: bool = False) -> Table:
    rest, texts = iter(numbered), list[list[str]]()
    while not any(map(filled, texts)):  # A spreadsheet may start with any number of blank rows.
        first, rest = _sampled(rest, lambda item: item[1])
        if not first:
            return Table(name, [], iter(()))
        texts = [[as_text(cell) for cell in cells] for _, cells in first]
    top = find_header(texts, reading)
    start = 0 if top is None else top + 1
    body = [row for row in texts[start:] if filled(row)]
    if top is None:
        # With a separator too many in some rows, the commonest width is the table's.
        widths = sorted(map(len, body))
        header = [""] * (widths[(len(widths) - 1) // 2] if separated else widths[-1])
    else:
        header = texts[top] + [""] * (0 if separated else max(map(len, texts)) - len(texts[top]))
        if any(map(filled, texts[:top])):
            reading.note(
                f"{name}: the header is on line {first[top][0]}; passed over the rows above"
            )
    # Spreadsheets pad a table with empty columns.
    columns = {
        index: column
        for index, column in enumerate(unique_names(header))
        if header[index].strip() or any(filled(row[index : index + 1]) for row in body)
    }
    unused = [index for index in range(len(header)) if index not in columns]
    widest = _widest_allowed(header, body) if separated and len(columns) > 1 else None
    repeat = [plain(header[index]) for index in columns] if top is not None else None

    left_out: Counter[str] = Counter()
    # Most rows of a text file are plainly data, which one look at the first cell can show.
    names, ordinary = list(columns.values()), separated and len(columns) > 1 and not unused
    special = {"", header[0].strip().casefold()}

    def rows() -> Iterator[Row]:
        # A row with no text is written as bare separators, or in one column as a blank line. It
        # counts only if a text follows, since spreadsheets pad a table with such rows.
        blanks = 0
        for number, cells in chain(first[start:], rest):
            if (
                ordinary
                and not blanks
                and len(cells) == len(header)
                and _is_ordinary(cells, special)
            ):
                yield dict(zip(names, cells, strict=True))
                continue
            if not any(as_text(cell).strip() for cell in cells):
                blanks += len(columns) == 1 or (separated and len(cells) > 1)
                if len(columns) == 1 and separated and cells == [""]:  # It was written as "".
                    yield from (dict.fromkeys(columns.values(), "") for _ in range(blanks))
                    blanks = 0
                continue
            beyond = [*cells[len(header) :], *(cells[i] for i in unused if separated and cells[i:])]
            if len(cells) > (widest or len(cells)) or any(as_text(c).strip() for c in beyond):
                raise UserError(
                    f"Line {number} of {name} has {len(cells)} cells where the table has "
                    f"{len(columns)}. Put quotes round text that holds the separator, or pass "
                    "--delimiter (none for one column)."
                )
            row = {column: cells[index] for index, column in columns.items() if index < len(cells)}
            if len(row) > 1 and _is_header_again(row.values(), repeat):
                continue
            if len(row) > 1 and _is_total(cells):
                reading.note(f"{name}: left out line {number}, which is a spreadsheet's total")
                left_out["a spreadsheet's total"] += 1
                continue
            yield from (dict.fromkeys(columns.values(), "") for _ in range(blanks))
            blanks = 0
            yield row

    table = from_records(name, rows())
    table.columns, table.has_header = list(columns.values()), top is not None
    table.left_out = left_out
    return table


def _is_ordinary(cells: Sequence[str], special: set[str]) -> bool:
    start = cells[0][:100].strip("\ufeff \t\xa0").casefold()
    return start not in special and _TOTALS.isdisjoint(cells)


def _is_header_again(cells: Iterable[Any], header: list[str] | None) -> bool:
    """Files that were joined end to end keep each one's header."""
    return header is not None and all(
        len(text := as_text(cell)) < 2 * len(name) + 9 and plain(text) == name
        for cell, name in zip(cells, header, strict=False)
    )


def _is_total(cells: Sequence[Any]) -> bool:
    texts = [text for cell in cells if (text := as_text(cell).strip())]
    figures = [text for text in texts if text not in _TOTALS]
    return 0 < len(figures) < len(texts) and all(map(is_figure, figures))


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
