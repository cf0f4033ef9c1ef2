"""Writes rows as JSON Lines or CSV. A file appears only when it is whole."""

from __future__ import annotations

import csv
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...atomic import replacing
from ...errors import UserError
from .opening import STDIN
from .tables import Row

_FORMULA = re.compile(r"\s*[=@]|\s*[-+](?![\d.,eE+-]*$)|[\t\r]")


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, so that gets a leading quote."""
    if isinstance(value, dict | list):
        return _json(value)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else _finite(value)


def _line(row: Row) -> str:
    return _json({name: _finite(value) for name, value in row.items()}) + "\n"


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
    if path.suffix.lower() not in (".jsonl", ".csv"):
        raise UserError(f"--output {path} must end in .jsonl or .csv.")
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
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        if path.suffix.lower() == ".jsonl":
            yield lambda row: file.write(_line(row))
            return
        writer, known = csv.writer(file), set(columns)
        writer.writerow(map(_cell, columns))

        def write(row: Row) -> None:
            if late := row.keys() - known:
                raise UserError(
                    f'The column "{min(late)}" is not in the first rows, so the CSV header lacks it. Write .jsonl.'
                )
            writer.writerow([_cell(row.get(name)) for name in columns])

        yield write
