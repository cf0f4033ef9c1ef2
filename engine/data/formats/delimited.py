"""Text files as people save them: with any usual separator or none, and quotes that may be strays."""

from __future__ import annotations

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

from ...errors import UserError
from ..cells import Profile, as_number, is_verdict
from ..files import MAX_ROW, Reading, lines, suffix
from ..headers import filled, find_header, named_header, profiles, roles_named

ONE_COLUMN = "\0"  # As a separator it splits nothing, since `lines` lets no NUL through.
SAMPLE_ROWS, SAMPLE_CHARACTERS = 200, 2**22
_NAMED_SEPARATORS = {"tab": "\t", "\\t": "\t", "none": ONE_COLUMN}
Records = Iterator[tuple[int, list[str]]]  # The cells of each record, with its line number.
Strays = Callable[[list[str]], bool]


def records(text: Iterable[str], separator: str, are_rows: Strays) -> Records:
    """A quote that closes no field is an ordinary character.

    Two stray quotes can look like one field of several lines. `are_rows` is given those lines, and
    says whether each of them is a row of its own.
    """
    csv.field_size_limit(MAX_ROW)
    source, number = iter(text), 1
    again: deque[str] = deque()
    taken: list[str] = []

    def take() -> str | None:
        line = again.popleft() if again else next(source, None)
        if line is not None:
            taken.append(line)
        return line

    while (line := take()) is not None:
        cells = line.rstrip("\r\n").split(separator) if line.strip("\r\n") else []
        if '"' in line:
            try:
                reader = csv.reader(
                    chain([line], iter(take, None)),
                    delimiter=separator,
                    strict=True,
                    skipinitialspace=separator != " ",
                )
                quoted: list[str] | None = next(reader)
            except csv.Error:
                quoted = None
            if quoted is None or (len(taken) > 1 and are_rows(taken)):
                again.extendleft(reversed(taken[1:]))
                del taken[1:]
            else:
                cells = quoted
        yield number, cells
        number += len(taken)
        taken.clear()


def evenly_tabbed(taken: list[str]) -> bool:
    """Text seldom holds a tab, so lines with the same number of them are rows."""
    tabs = {line.count("\t") for line in taken if line.strip()}
    return len(tabs) == 1 and 0 not in tabs


def _stray_finder(sample: list[str], separator: str) -> Strays:
    """Lines are rows if each has the table's width, with labels or ids where the table has them."""
    if separator == "\t":
        return evenly_tabbed
    rows = [cells for _, cells in records(sample, separator, lambda _: False) if len(cells) > 1]
    if not rows:
        return lambda _: False
    width = Counter(map(len, rows)).most_common(1)[0][0]
    columns = profiles([row for row in rows if len(row) == width][1:], width)
    # A program that quotes one field properly would have doubled a stray quote.
    mark = re.escape(separator)
    proper = re.compile(rf'(^|{mark})"[^"]*"({mark}|\s*$)')
    needed = 3 if any(map(proper.search, sample)) else 2

    def belongs(cell: str, column: Profile) -> bool:
        if column.is_prose:
            return False
        if column.is_numeric and not column.is_categories:
            return as_number(cell) is not None and not cell.startswith((" ", "00"))
        return cell.casefold() in column.counts or (
            column.is_verdicts and cell[:1] != " " and is_verdict(cell)
        )

    def are_rows(taken: list[str]) -> bool:
        split = [line.rstrip("\r\n").split(separator) for line in taken if line.strip()]
        if any(len(cells) < width for cells in split):
            return False
        # A line with a separator too many is a row as well, and the table reader will report it.
        found = sum(
            any(map(belongs, cells, columns)) or belongs(cells[-1], columns[-1]) for cells in split
        )
        return found >= needed and 2 * found > len(split)

    return are_rows


def _evidence(sample: list[str], separator: str, reading: Reading, columns_expected: bool) -> float:
    """How well a separator fits the first lines. It is 0 if they are no table with it."""
    are_rows = _stray_finder(sample, separator)
    rows = [cells for _, cells in records(sample, separator, are_rows)]
    if not any(len(row) > 1 for row in rows):
        return 0
    top = find_header(rows, reading)
    table = [row for row in rows[top or 0 :] if filled(row)]
    body = table if top is None else table[1:]
    if not table or (top is not None and len(table[0]) == 1):
        return 0
    width = Counter(map(len, table)).most_common(1)[0][0] if top is None else len(table[0])
    even = sum(len(row) == width for row in table) / len(table)
    named = 0 if top is None else roles_named(table[0], reading)
    # In prose, a space follows a comma or a semicolon.
    gaps = [cell.startswith(" ") for row in table for cell in row[1:] if cell.strip()]
    like_prose = separator != "\t" and 2 * sum(gaps) > len(gaps)
    first_or_last = Profile(row[0] for row in body), Profile(row[-1] for row in body)
    has_codes = any(column.is_codes for column in (*first_or_last, *profiles(body, width)))
    split = sum(len(row) > 1 for row in table) / len(table)
    if named >= 2 or (named and columns_expected):
        fits = True
    elif named:
        fits = bool(body) and split > 0.9 and (has_codes or not like_prose)
    elif columns_expected:
        numbered = (reading.label_column or "").isdecimal()
        fits = split > 0.75 and (has_codes or (even > 0.75 and (numbered or not like_prose)))
    else:
        fits = len(body) > 1 and split > 0.9 and has_codes and not like_prose
    return (2 * named + 1 + even - like_prose / 2) * fits


def _given_separator(name: str) -> str:
    separator = _NAMED_SEPARATORS.get(name.lower(), name)
    if len(separator) != 1 or separator in '"\r\n':
        raise UserError(
            f"The delimiter is {name!r}. Give one character other than a quote, or tab, or none."
        )
    return separator


def _meant_lines(path: Path, reading: Reading) -> Iterator[str]:
    """Comments and a Markdown code fence become blank lines, so that line numbers stay right."""
    fenced = False
    for index, line in enumerate(lines(path, reading)):
        fenced = fenced or (index == 0 and re.fullmatch(r"```\w*\s*", line) is not None)
        skipped = (fenced and line.startswith("```")) or (
            reading.word_list and line.lstrip().startswith(("#", ";")) and not _unnamed_first(line)
        )
        yield "\n" if skipped else line


def _unnamed_first(line: str) -> bool:
    """`;word;score` is a header whose first column has no name, and not a comment."""
    return re.match(r";\w+(;|\s*$)", line) is not None


def read_text(path: Path, reading: Reading) -> tuple[Records, bool]:
    """The file's records, and whether it is plain text, whose lines are taken as they are."""
    text, sample, size = _meant_lines(path, reading), [], 0
    for line in text:
        sample.append(line)
        if len(sample) == SAMPLE_ROWS or (size := size + len(line)) > SAMPLE_CHARACTERS:
            break
    kind = suffix(path)
    numbered = any((c or "").isdecimal() for c in (reading.text_column, reading.label_column))
    expected, given = kind in (".csv", ".tsv"), reading.delimiter
    if sample and re.fullmatch(r"sep=.", sample[0].rstrip("\r\n"), re.IGNORECASE):  # Excel's hint
        given, sample[0] = given or sample[0][4], "\n"
    if given:
        separator = _given_separator(given)
        # The flag may be meant for another file of the command.
        if not expected and not any(separator in line for line in sample):
            separator = ONE_COLUMN
    else:
        order = ",;\t|" if kind == ".csv" else "\t,;|"
        scores = {
            each: _evidence(sample, each, reading, expected or numbered)
            for each in order
            if any(each in line for line in sample)
        }
        best = max(scores, key=scores.__getitem__, default=ONE_COLUMN)
        separator = (
            best
            if scores.get(best) and not _heads_one_column(sample, best, reading, expected)
            else ONE_COLUMN
        )
    everything = chain(sample, text)
    if separator == ONE_COLUMN and not expected:
        return enumerate(([line.rstrip("\r\n")] for line in everything), 1), True
    return records(everything, separator, _stray_finder(sample, separator)), False


def _heads_one_column(sample: list[str], separator: str, reading: Reading, expected: bool) -> bool:
    """Under the lone name `text`, every separator is part of the text."""
    if not expected or reading.no_header:
        return False
    split = [cells for _, cells in records(sample, separator, lambda _: False)]
    whole = [cells for _, cells in records(sample, ONE_COLUMN, lambda _: False)]
    return named_header(whole, reading) is not None and named_header(split, reading) is None
