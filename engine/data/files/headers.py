"""Which row of a table names its columns, and the names that columns usually have."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from .cells import Profile, count_words, folded, is_figure, is_missing, is_verdict
from .opening import Reading

USUAL = {
    "text": (
        "text",
        "sentence",
        "review",
        "reviewtext",
        "content",
        "comment",
        "tweet",
        "document",
        "phrase",
    ),
    "label": ("label", "labels", "sentiment", "polarity", "rating", "stars", "class", "target"),
    "aspect": ("aspect", "aspectterm", "term"),
}
WORD_NAMES = ("word", "words", "term", "terms", "token", "lemma")
# These mark a header too, but are too vague to choose a column by.
_OTHER_NAMES = (
    "texts",
    "sentences",
    "reviews",
    "comments",
    "tweets",
    "body",
    "feedback",
    "message",
    "post",
    "response",
    "answer",
    "description",
    "headline",
    "reviewbody",
    "texto",
    "texte",
    "remark",
    "remarks",
    "opinion",
    "opinions",
)
_TITLE_ROWS = 30  # The most rows that may stand above a header.
Cells = Sequence[str]


def plain(name: str) -> str:
    return re.sub(r"[\s_\ufeff-]", "", folded(name[:200]))


def roles_named(cells: Iterable[str], reading: Reading) -> int:
    """How many of text, label and aspect a row names, which is the surest sign of a header."""
    names = {plain(cell) for cell in cells if not cell.strip().isdecimal()}
    if reading.word_list:
        return int(not names.isdisjoint(WORD_NAMES))
    found = 0
    for role, usual in USUAL.items():
        given = getattr(reading, f"{role}_column"), reading.remembered.get(role)
        known = {*usual, *(plain(name) for name in given if name and name != "none")}
        found += not names.isdisjoint(known.union(_OTHER_NAMES) if role == "text" else known)
    return found


def filled(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def profiles(rows: Sequence[Cells], width: int) -> list[Profile]:
    return [Profile(row[index] for row in rows if len(row) > index) for index in range(width)]


def named_header(rows: Sequence[Cells], reading: Reading) -> int | None:
    """The index of the row with usual names in it. Titles and blank rows may be above it."""
    counts = [filled(row) for row in rows]
    named = [roles_named(row, reading) for row in rows[:_TITLE_ROWS]]
    for index, count in enumerate(named):
        if count >= 2:
            return index
        if not count or max(named) >= 2:
            continue
        # One usual name may be a word of a title or of the data, so the rows above must agree.
        above = max(counts[:index], default=0)
        after_title = index > 0 and counts[index - 1] == 0 and sum(map(bool, counts[:index])) <= 3
        if max(counts) == 1:
            if not above or after_title or "".join(rows[index - 1]).startswith("#"):
                return index
        elif counts[index] > 1 or len(rows[index]) > 1:
            below = [row for row in rows[index + 1 :] if filled(row)]
            if above < counts[index] or _stands_out(rows[index], below):
                return index
    return None


def _stands_out(row: Cells, below: Sequence[Cells]) -> bool | None:
    """Whether a row is unlike the numbers and classes below it. None if that can't be told."""
    verdict = None
    for cell, column in zip(row, profiles(below, len(row)), strict=True):
        if is_missing(cell) or cell.strip().casefold() == "none":
            continue
        if column.is_numeric and not cell.strip()[-1].isdigit() and not is_figure(cell):
            return True
        if (
            column.is_codes and (is_figure(cell) or is_verdict(cell))
        ) or cell.strip().casefold() in column.counts:
            verdict = False
    return verdict


def _reads_as_names(row: Cells) -> bool:
    return all(
        not is_figure(cell)
        and not is_verdict(cell)
        and (count_words(cell) <= 3 or cell.strip().endswith("?"))
        and not cell.strip().endswith((".", "!"))
        for cell in row
    )


def find_header(rows: Sequence[Cells], reading: Reading) -> int | None:
    """The index of the header among a table's first rows, or None if all of them are data."""
    if reading.no_header:
        return None
    if (top := named_header(rows, reading)) is not None:
        return top
    wide = [index for index, row in enumerate(rows) if filled(row) > 1]
    if not wide:
        # pandas names a column without a name "0".
        return 0 if [cell.strip() for cell in rows[0]] in (["0"], ["", "0"]) else None
    top = wide[0]
    for index in wide[1:6]:
        # Above the header may be details of the export and a blank row, or a row of group names.
        grouped = index == top + 1 and _reads_as_names(rows[top]) and _reads_as_names(rows[index])
        if (grouped or not filled(rows[index - 1])) and _stands_out(rows[index], rows[index + 1 :]):
            top = index
    row, below = rows[top], [row for row in rows[top + 1 :] if filled(row)]
    names = [cell.strip() for cell in row if cell.strip()]
    if names == [str(number) for number in range(len(names))]:
        return top
    if (verdict := _stands_out(row, below)) is None:
        verdict = bool(below) and not reading.word_list and _reads_as_names(row)
    return top if verdict else None


def unique_names(cells: Cells) -> list[str]:
    names: dict[str, None] = {}
    for index, cell in enumerate(cells):
        name = cell.strip() or str(index)
        while name in names:
            name += " "  # It is still the same name when columns are chosen, so both are reported.
        names[name] = None
    return list(names)
