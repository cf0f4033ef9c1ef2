"""Text files as people save them: with any usual separator or none, and quotes that may be strays."""

from __future__ import annotations

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

from ...errors import UserError
from .cells import Profile, count_words, is_figure, is_missing, is_verdict
from .headers import filled, find_header, named_header, profiles, roles_named
from .opening import MAX_ROW, Reading, lines, suffix

ONE_COLUMN = "\0"  # As a separator it splits nothing, since `lines` lets no NUL through.
SAMPLE_ROWS, SAMPLE_CHARACTERS = 200, 2**22
_MOST_COLUMNS = 2000  # Of a table that must be told from prose.
_NAMED_SEPARATORS = {"tab": "\t", "\\t": "\t", "none": ONE_COLUMN}
_SCRAP = re.compile(r"(000|\d{3}\D+|.*[.!?\"])\s*")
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


def _belongs(cell: str, column: Profile) -> bool:
    """Whether a cell is like the others in a column of numbers or classes."""
    if cell.casefold().strip() in column.counts or is_missing(cell):
        return not cell.startswith(" ") or cell.strip() == ""
    if column.is_numeric and not column.is_categories:
        return is_figure(cell) and not cell.startswith((" ", "00"))
    return column.is_verdicts and is_verdict(cell) and not cell.startswith(" ")


def _stray_finder(sample: list[str], separator: str) -> Strays:
    """Lines are rows if each has the table's width, with labels or ids where the table has them."""
    rows = [cells for _, cells in records(sample, separator, lambda _: False) if len(cells) > 1]
    if not rows:
        return lambda _: False
    width = Counter(map(len, rows)).most_common(1)[0][0]
    columns = profiles([row for row in rows if len(row) == width][1:], width)
    widest = max(range(width), key=lambda index: columns[index].words)
    # A separator too many is in the text, so the columns after that are counted from the end.
    coded = {
        index if index < widest else index - width: column
        for index, column in enumerate(columns)
        if index != widest
        and column.size
        and column.words <= 2
        and (column.is_codes or column.size < 10)
    }
    # A program that quotes one field properly would have doubled a stray quote.
    mark = re.escape(separator)
    proper = re.compile(rf'(^|{mark})"[^"]*"({mark}|\s*$)')
    needed = 3 if any(map(proper.search, sample)) else 2

    def is_row(cells: list[str]) -> bool:
        found = [_belongs(cells[index], column) for index, column in coded.items()]
        return all(found) and any(cells[index].strip() for index in coded)

    def are_rows(taken: list[str]) -> bool:
        split = [line.rstrip("\r\n").split(separator) for line in taken if line.strip()]
        if separator == "\t":  # Text seldom holds a tab, so the width is evidence enough.
            return all(len(cells) == width for cells in split)
        if any(len(cells) < width for cells in split):
            return False
        return sum(map(is_row, split)) >= max(needed, len(split) / 2)

    return are_rows


def _has_codes(body: list[list[str]], width: int) -> bool:
    """Whether some cell of nearly every row is a number or a class, and not a scrap of prose."""
    varied = 2 * len({tuple(row) for row in body}) > len(body)
    for index in (0, -1, *range(1, width - 1)):
        cells = [row[index] for row in body if len(row) > max(index, 1)]
        column = Profile(cells)
        # Prose that is cut at the comma of "1,000" or at the end of a line leaves such cells too.
        scraps = sum(bool(_SCRAP.fullmatch(cell)) for cell in cells)
        if column.size < len(body) / 2 or scraps > len(cells) / 4:
            continue
        coded = sum(n for text, n in column.counts.items() if is_figure(text) or is_verdict(text))
        if coded > 0.75 * column.size or (column.is_categories and varied and column.size >= 4):
            return True
    return False


def _evidence(sample: list[str], separator: str, reading: Reading, columns_expected: bool) -> float:
    """How well a separator fits the first lines. It is 0 if they are no table with it.

    A file that may be plain text needs more evidence than one whose suffix promises columns.
    """
    rows = [cells for _, cells in records(sample, separator, _stray_finder(sample, separator))]
    if not any(len(row) > 1 for row in rows):
        return 0
    top = find_header(rows, reading)
    table = [row for row in rows[top or 0 :] if filled(row)]
    body = table if top is None else table[1:]
    if not table or (top is not None and len(table[0]) == 1):
        return 0
    width = Counter(map(len, table)).most_common(1)[0][0] if top is None else len(table[0])
    even = sum(len(row) == width for row in table) / len(table)
    split = sum(len(row) > 1 for row in table) / len(table)
    named = 0 if top is None else roles_named(table[0], reading)
    # In prose, a space follows a comma or a semicolon.
    gaps = [cell.startswith(" ") for row in table for cell in row[1:] if cell.strip()]
    like_prose = separator != "\t" and 2 * sum(gaps) > len(gaps)
    if columns_expected:
        numbered = (reading.label_column or "").isdecimal()
        unspaced = separator == "\t" or (not like_prose if top is not None else not any(gaps))
        regular = even > 0.75 and (numbered or unspaced)
        headed = named >= 2 or (named and not any(cell.startswith(" ") for cell in table[0][1:]))
        fits = bool(headed) or (split > 0.75 and (regular or _has_codes(body, width)))
    elif named and all(count_words(cell) <= 4 or not like_prose for cell in table[0]):
        sure = named >= 2 and not table[0][-1].strip().endswith((".", "!", "?"))
        regular = bool(body) and split > 0.9 and (even > 0.6 or separator == "\t")
        fits = (sure and split > 0.75) or (regular and (not like_prose or _has_codes(body, width)))
    else:
        regular = split > 0.9 and (even > 0.9 or separator == "\t") and not like_prose
        words = [column.words for column in profiles(body, width)]
        tagged = separator == "\t" and any(0 < count <= 1 for count in words)
        # A few lines of prose can line up by chance, but then leave prose on both sides.
        regular = regular and (len(body) >= 10 or sum(count > 2 for count in words) <= 1)
        fits = len(body) > 1 and regular and (tagged or _has_codes(body, width))
    return 2 * named + 1 + even - like_prose / 2 if fits else 0


def _may_be_table(sample: list[str], separator: str, columns_expected: bool) -> bool:
    """A quick look, which spares most files of prose the closer one."""
    holding = [line for line in sample if separator in line]
    if columns_expected or not holding:
        return bool(holding)
    if holding[0].count(separator) > _MOST_COLUMNS:
        return False
    if separator == "\t":
        return True
    tight = any(line.count(separator) > line.count(f"{separator} ") for line in holding)
    return tight or any(len(line) < 200 for line in holding[:30])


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


def _first_lines(text: Iterator[str]) -> list[str]:
    """Enough lines to judge a file by. They do not end inside a quoted field, if it closes soon."""
    sample, size, quotes = [], 0, 0
    for line in text:
        sample.append(line)
        size, quotes = size + len(line), quotes + line.count('"')
        if len(sample) >= SAMPLE_ROWS * (1 + quotes % 2) or size > SAMPLE_CHARACTERS:
            break
    return sample


def read_text(path: Path, reading: Reading) -> tuple[Records, bool]:
    """The file's records, and whether it is plain text, whose lines are taken as they are."""
    text = _meant_lines(path, reading)
    sample = _first_lines(text)
    kind = suffix(path)
    numbered = any((c or "").isdecimal() for c in (reading.text_column, reading.label_column))
    expected, given = kind in (".csv", ".tsv"), reading.delimiter
    if sample and re.fullmatch(r"sep=.", sample[0].rstrip("\r\n"), re.IGNORECASE):  # Excel's hint
        given, sample[0] = given or sample[0][4], "\n"
    if given:
        separator = _given_separator(given)
        # The flag may be meant for another file of the command.
        holding = [separator in line for line in sample if line.strip()]
        if not expected and sum(holding) <= len(holding) / 2:
            separator = ONE_COLUMN
    else:
        order = ",;\t|" if kind == ".csv" else "\t,;|"
        scores = {
            each: _evidence(sample, each, reading, expected or numbered)
            for each in order
            if _may_be_table(sample, each, expected or numbered)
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
