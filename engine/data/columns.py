"""Which column holds the text, the label and the aspect, and which row names them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ..errors import UserError
from .files import Reading

USUAL = {
    "text": ("text", "sentence", "review", "reviewtext", "content", "comment", "tweet", "document", "phrase"),
    "label": ("label", "labels", "sentiment", "polarity", "class", "target", "rating", "stars"),
    "aspect": ("aspect", "term", "aspectterm"),
}  # fmt: skip


def as_text(value: Any) -> str:
    """A cell as text. A whole number reads the same however a spreadsheet stored it."""
    if isinstance(value, str):
        return value
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _names(role: str, reading: Reading) -> Sequence[str]:
    asked = getattr(reading, f"{role}_column")
    return USUAL[role] if asked is None else [_plain(asked)]


def roles_named(cells: Sequence[str], reading: Reading) -> int:
    """How many of text, label and aspect a row names: the sign of a header."""
    plain = {_plain(cell) for cell in cells if len(cell) < 200 and not cell.strip().isdecimal()}
    return sum(not plain.isdisjoint(_names(role, reading)) for role in USUAL)


def header_row(rows: Sequence[Sequence[str]], reading: Reading) -> int:
    """The index of the header among a table's first rows. Titles and blank rows may be above it."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    first_wide = next((i for i, n in enumerate(filled) if n >= min(max(filled), 2)), 0)
    named = [roles_named(row, reading) for row in rows[:30]]
    for index, count in enumerate(named):
        # One usual name may be a word in a data row, unless only narrower rows come before it.
        narrower_above = max(filled[:index], default=0) < filled[index] or max(filled) == 1
        if count >= 2 or (count and index >= first_wide and narrower_above and max(named) < 2):
            return index
    return first_wide


def unique_names(cells: Sequence[str]) -> list[str]:
    names: dict[str, None] = {}
    for index, cell in enumerate(cells):
        name = cell.strip() or str(index)
        while name in names:
            name += " "  # Still the same name to `find_column`, which then reports both.
        names[name] = None
    return list(names)


def find_column(source: object, columns: Sequence[str], role: str, reading: Reading) -> str | None:
    """The column for a role, or None if the user named none and none has a usual name."""
    asked = getattr(reading, f"{role}_column")
    matches = [c for c in columns if _plain(c) in _names(role, reading)]
    if asked is not None and asked.isdecimal() and not matches and int(asked) < len(columns):
        return columns[int(asked)]
    if len(matches) > 1 and sum(c.strip() == asked for c in matches) == 1:
        return next(c for c in matches if c.strip() == asked)
    if len(matches) > 1:
        raise UserError(
            f"{source} has more than one column that could be the {role}: {_listed(matches)}. "
            f"It has: {_listed(columns)}. Pass --{role}-column with a name or a number from 0."
        )
    if not matches and asked is not None:
        raise _missing(source, columns, role, asked)
    return matches[0] if matches else None


def need_column(source: object, columns: Sequence[str], role: str, reading: Reading) -> str:
    column = find_column(source, columns, role, reading)
    if column is None and role == "text" and reading.no_header and len(columns) == 1:
        return columns[0]
    if column is None:
        raise _missing(source, columns, role, role)
    return column


def _listed(columns: Sequence[str]) -> str:
    return ", ".join(c.strip()[:40] for c in columns[:30])


def _missing(source: object, columns: Sequence[str], role: str, name: str) -> UserError:
    return UserError(
        f'{source} has no column "{name}". It has: {_listed(columns)}. Pass --{role}-column with '
        "one of these or its number from 0, and --no-header if the first row is data."
    )
