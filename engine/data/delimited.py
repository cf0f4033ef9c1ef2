"""CSV and TSV as people save them: any usual separator, and quotes that may be strays."""

from __future__ import annotations

import csv
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from ..errors import UserError
from .columns import header_row, roles_named
from .files import MAX_ROW, Reading, lines, suffix

_NONE = "\0"  # The separator of a file with one column; `lines` lets no NUL through.


def _records(text: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each record with its line number. A quote that closes no field is an ordinary character."""
    source, number = iter(text), 1
    again: deque[str] = deque()
    taken: list[str] = []

    def take() -> str | None:
        line = again.popleft() if again else next(source, None)
        if line is not None:
            taken.append(line)
        return line

    while (line := take()) is not None:
        cells = line.rstrip("\r\n").split(separator)
        if '"' in line:
            try:
                reader = csv.reader(
                    chain([line], iter(take, None)),
                    delimiter=separator,
                    strict=True,
                    skipinitialspace=True,
                )
                quoted: list[str] | None = next(reader)
            except csv.Error:
                quoted = None
            # Two strays in a TSV file can look like one long field, but its lines are whole rows.
            tabs = {each.count("\t") for each in taken if each.strip()}
            whole_rows = separator == "\t" and len(taken) > 1 and len(tabs) == 1 and 0 not in tabs
            if quoted is None or whole_rows:
                again.extendleft(reversed(taken[1:]))
                del taken[1:]
            else:
                cells = quoted
        yield number, cells
        number += len(taken)
        taken.clear()


def _fit(sample: list[str], separator: str, reading: Reading) -> tuple[int, float]:
    """How well a separator fits: the columns it finds by name, then the share of even rows."""
    rows = [cells for _, cells in _records(sample, separator) if any(map(str.strip, cells))]
    if not rows:
        return 0, 0
    top = 0 if reading.no_header else header_row(rows, reading)
    named = 0 if reading.no_header else roles_named(rows[top], reading)
    if separator == _NONE:
        return min(named, 1), 0.75
    width = len(rows[top]) if named else Counter(map(len, rows)).most_common(1)[0][0]
    even = sum(len(row) == width for row in rows[top:]) / len(rows[top:])
    return (named, even + named) if width > 1 else (0, 0)


def delimited_rows(path: Path, reading: Reading) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(MAX_ROW)
    text = lines(path, reading.encoding)
    sample = list(islice(text, 200))
    order = ",;\t|" if suffix(path) == ".csv" else "\t,;|"
    separator = max(order + _NONE, key=lambda each: _fit(sample, each, reading))
    if (
        sample
        and sample[0].strip().lower().startswith("sep=")
        and len(sample[0].rstrip("\r\n")) == 5
    ):
        separator, sample[0] = sample[0][4], "\n"  # Excel's own hint.
    if separator == '"':
        raise UserError(f"{path} names a quote as its separator.")
    return _records(chain(sample, text), separator)
