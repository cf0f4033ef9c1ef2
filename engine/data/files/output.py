"""Writes rows as JSON Lines, CSV, Parquet or Excel. A file appears only when it is whole."""

from __future__ import annotations

import csv
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ...atomic import replacing
from ...errors import UserError
from .opening import STDIN
from .tables import Row
from .typed_output import WriteCells, as_json, excel_writer, finite, parquet_writer

_FORMULA = re.compile(r"\s*[=@]|\s*[-+](?![\d.,eE+-]*$)|[\t\r]")


def _csv_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, so that gets a leading quote."""
    if isinstance(value, dict | list):
        return as_json(value)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else finite(value)


def _line(row: Row) -> str:
    return as_json({name: finite(value) for name, value in row.items()}) + "\n"


def _text_file(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")


@contextmanager
def _csv_writer(path: Path, columns: list[str]) -> Iterator[WriteCells]:
    with _text_file(path) as file:
        writer = csv.writer(file)
        writer.writerow(map(_csv_cell, columns))
        yield lambda cells: writer.writerow(map(_csv_cell, cells))


_TABULAR = {".csv": _csv_writer, ".parquet": parquet_writer, ".xlsx": excel_writer}


def is_tabular(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in _TABULAR


def _is_file_behind(stream: Any, path: Path) -> bool:
    """Whether the shell has redirected a standard stream from or to `path`."""
    try:
        return path.is_file() and os.path.samestat(os.fstat(stream.fileno()), path.stat())
    except (OSError, ValueError):  # The stream is closed, or is no file of the system's.
        return False


def check_output(path: Path | None, source: Path | None) -> None:
    """`source` is STDIN for standard input, and None for texts on the command line."""
    if path is None:
        if source and _is_file_behind(sys.stdout, source):
            raise UserError(
                f"The output is redirected to {source}, which is the input. Choose another file."
            )
        return
    if path.suffix.lower() not in (".jsonl", *_TABULAR):
        raise UserError(f"--output {path} must end in .jsonl, .csv, .parquet or .xlsx.")
    if source == STDIN:
        same = _is_file_behind(sys.stdin, path)
    else:
        same = bool(source and path.exists() and source.exists() and path.samefile(source))
    if same:
        raise UserError(f"--output {path} is the input. Choose another file.")


@contextmanager
def row_writer(path: Path | None, columns: list[str]) -> Iterator[Callable[[Row], object]]:
    if path is None:
        yield lambda row: sys.stdout.write(_line(row))
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if not is_tabular(path):
        with replacing(path) as partial, _text_file(partial) as file:
            yield lambda row: file.write(_line(row))
        return
    known = set(columns)
    with replacing(path) as partial, _TABULAR[path.suffix.lower()](partial, columns) as write_cells:

        def write(row: Row) -> None:
            if late := row.keys() - known:
                raise UserError(
                    f'The column "{min(late)}" is not in the first rows, so the header lacks it. Write .jsonl.'
                )
            write_cells([row.get(name) for name in columns])

        yield write
