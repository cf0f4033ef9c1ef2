"""Writes Parquet and Excel files. Their cells have types, so text stays text with nothing added."""

from __future__ import annotations

import json
import math
import pickle
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date, datetime
from itertools import count
from pathlib import Path
from typing import Any

from ...errors import UserError

WriteCells = Callable[[list[Any]], object]  # It takes one row, with a cell for each column.
_ROWS_A_GROUP = 8192
_EXCEL_ROWS, _EXCEL_COLUMNS, _EXCEL_CHARACTERS, _EXCEL_DIGITS = 2**20, 2**14, 2**15 - 1, 15
# XML can't hold these characters, or would change them. Excel spells each as _xHHHH_, and so it
# must spell the underscore of a text that looks like that already.
_EXCEL_ESCAPES = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


def finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _as_text(value: Any) -> str:
    text = as_json(value) if isinstance(value, dict | list | bool) else str(value)
    return text.encode(errors="backslashreplace").decode()  # JSON can spell half a surrogate pair.


def _parquet_kinds(value: Any) -> set[str]:
    """The types of column that could hold this value exactly, other than text."""
    if type(value) is int:
        return {kind for kind, bits in (("int64", 63), ("double", 53)) if abs(value) < 2**bits}
    if isinstance(value, list):
        return {"list"} if all(isinstance(item, str) for item in value) else set()
    if isinstance(value, datetime):
        return set() if value.tzinfo else {"timestamp[us]"}
    kinds = {bool: "bool", float: "double", bytes: "binary", date: "date32"}
    return {kinds[type(value)]} if type(value) in kinds else set()


@contextmanager
def parquet_writer(path: Path, columns: list[str]) -> Iterator[WriteCells]:
    """A column's type is known only after its last row, so the rows wait in a private file."""
    import pyarrow
    import pyarrow.parquet

    possible: dict[int, set[str]] = {}
    rows = count()

    def array(column: int, cells: tuple[Any, ...]) -> Any:
        kind = max(possible.get(column, ()), default="string")  # Of the two, that is int64.
        if kind == "list":
            lists = [cell and list(map(_as_text, cell)) for cell in cells]
            return pyarrow.array(lists, pyarrow.list_(pyarrow.string()))
        if kind == "string":
            cells = tuple(None if cell is None else _as_text(cell) for cell in cells)
        return pyarrow.array(cells, pyarrow.type_for_alias(kind))

    def table(group: list[list[Any]]) -> Any:
        by_column = zip(*group, strict=True) if group else [()] * len(columns)
        return pyarrow.table(
            [array(*each) for each in enumerate(by_column)], list(map(_as_text, columns))
        )

    with tempfile.TemporaryFile(dir=path.parent) as waiting:

        def write(cells: list[Any]) -> None:
            for column, cell in enumerate(cells):
                if cell is not None:
                    kinds = _parquet_kinds(cell)
                    possible[column] = possible.get(column, kinds) & kinds
            pickle.dump(cells, waiting)
            next(rows)

        yield write
        waiting.seek(0)
        with pyarrow.parquet.ParquetWriter(path, table([]).schema) as writer:
            for left in range(next(rows), 0, -_ROWS_A_GROUP):
                writer.write_table(
                    table([pickle.load(waiting) for _ in range(min(left, _ROWS_A_GROUP))])
                )


def _excel_keeps(value: Any) -> bool:
    if type(value) is int:
        return len(str(abs(value))) <= _EXCEL_DIGITS
    if isinstance(value, date):
        return value.year >= 1900 and not getattr(value, "tzinfo", None)
    return value is None or isinstance(value, bool | float)


@contextmanager
def excel_writer(path: Path, columns: list[str]) -> Iterator[WriteCells]:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    def too_large(what: str) -> UserError:
        return UserError(f"Excel can't hold {what}. Write .parquet, .csv or .jsonl.")

    if len(columns) > _EXCEL_COLUMNS:
        raise too_large(f"more than {_EXCEL_COLUMNS:,} columns")
    book, numbers = openpyxl.Workbook(write_only=True), count(1)
    sheet = book.create_sheet("predictions")

    def cell_of(value: Any, row: int, column: str) -> Any:
        if _excel_keeps(value):
            return finite(value)
        text = _EXCEL_ESCAPES.sub(lambda found: f"_x{ord(found[0]):04X}_", _as_text(value))
        if len(text) > _EXCEL_CHARACTERS:  # openpyxl would cut it without a word.
            raise too_large(f'the {len(text):,} characters of "{column}" in row {row:,}')
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "s"  # Otherwise "=1+1" would be a formula, and "#N/A" an error.
        return cell

    def write(cells: list[Any]) -> None:
        if (row := next(numbers)) > _EXCEL_ROWS:
            raise too_large(f"more than {_EXCEL_ROWS:,} rows")
        sheet.append([cell_of(cell, row, name) for cell, name in zip(cells, columns, strict=True)])

    try:
        write(columns)
        yield write
    finally:
        book.save(path)  # After a failure, this is what removes openpyxl's own temporary file.
