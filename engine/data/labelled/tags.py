"""Several labels for one text: in a list, in a cell with separators, or in a column for each label.

However a file gives them, an `Example` holds them as one JSON list.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..files.cells import Profile, as_number, as_text, folded, is_missing

_SEPARATORS = "|;,"  # The first one that a column has is its separator.
_LOOSE_SEPARATOR = re.compile(r"\s*[/+&]\s*|\s+")  # These also occur in the names of classes.
_BRACKETED = re.compile(r"\[.*\]|\(.*\)|\{.*\}|set\(\)", re.DOTALL)
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_FLAGS = dict.fromkeys(("1", "true", "yes", "y", "x", "✓"), True) | dict.fromkeys(
    ("0", "false", "no", "n"), False
)


def as_cell(tags: Iterable[Any]) -> str:
    return json.dumps([as_text(tag).strip() for tag in tags], ensure_ascii=False)


def _flag(cell: Any) -> bool | None:
    text = folded(as_text(cell))
    return _FLAGS.get(text if (number := as_number(text)) is None else as_text(number))


def holds_flags(profile: Profile) -> bool:
    """Jigsaw's files, and others after them, mark a row that was not labelled with -1."""
    values = profile.counts.keys() - {"-1"}
    return bool(values) and all(_flag(value) is not None for value in values)


def from_flags(columns: Mapping[str, Sequence[Any]]) -> list[str]:
    """Each row's labels. A row with a cell that says neither yes nor no has none, not even []."""
    # Where nothing is ever marked "no", a blank cell is how the table says it.
    marks_only = all(_flag(cell) is not False for cells in columns.values() for cell in cells)
    cells = []
    for row in zip(*columns.values(), strict=True):
        flags = [False if marks_only and not as_text(c).strip() else _flag(c) for c in row]
        named = (name for name, flag in zip(columns, flags, strict=True) if flag)
        cells.append("" if None in flags else as_cell(named))
    return cells


def _items(cell: str) -> list[str]:
    """Of a list as JSON, Python or NumPy prints it."""
    with suppress(ValueError, RecursionError):
        if isinstance(items := json.loads(cell), list):
            return [as_text(item).strip() for item in items]
    inside = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", "" if cell == "set()" else cell[1:-1])
    if quoted := _QUOTED.findall(inside):
        return [(single or double).strip() for single, double in quoted]
    return [item.strip() for item in inside.split("," if "," in inside else None)]


def are_lists(cells: Collection[str]) -> bool:
    present = [cell for cell in cells if not is_missing(cell)]
    return bool(present) and all(map(_BRACKETED.fullmatch, present))


def _are_flag_vectors(lists: Collection[list[str]]) -> bool:
    """[0, 1, 0] has a place for each label, whereas [0, 2] names two of them."""
    return len({len(items) for items in lists}) == 1 and all(
        len(items) > 1 and None not in map(_flag, items) for items in lists
    )


def tags_in(cells: Collection[str], known: Sequence[str] = ()) -> dict[str, list[str]]:
    """The labels in each of a column's distinct cells. `known` are those that a model has."""
    present = [cell for cell in cells if cell]
    if are_lists(present):
        found = {cell: _items(cell) for cell in present}
        if _are_flag_vectors(found.values()):
            for cell, items in found.items():
                names = known if len(known) == len(items) else list(map(str, range(len(items))))
                found[cell] = [n for n, item in zip(names, items, strict=True) if _flag(item)]
    else:
        whole = set(map(folded, known))
        joined = [cell for cell in present if folded(cell) not in whole]
        separator = next((s for s in _SEPARATORS if any(s in cell for cell in joined)), None)
        found = {cell: [cell] for cell in present}
        if separator:
            found |= {cell: cell.split(separator) for cell in joined}
        elif loosely_joined({*map(folded, present), *whole}):
            found |= {cell: _LOOSE_SEPARATOR.split(cell) for cell in joined}
    return {cell: [t.strip() for t in found.get(cell, ()) if t.strip()] for cell in cells}


def loosely_joined(keys: Collection[str]) -> str | None:
    """A label such as "joy/anger", whose parts are all labels too."""
    for key in keys:
        parts = _LOOSE_SEPARATOR.split(key)
        if as_number(key) is None and len(set(parts)) > 1 and all(p in keys for p in parts):
            return key
    return None


def several_in(cells: Collection[str]) -> str | None:
    """A cell that shows the column to be multi-label. One of its labels occurs elsewhere too."""
    present = [cell for cell in cells if not is_missing(cell)]
    if are_lists(present):
        return next((cell for cell, tags in tags_in(present).items() if len(tags) != 1), None)
    if not any(separator in cell for cell in present for separator in _SEPARATORS):
        return None
    found = tags_in(dict.fromkeys(map(folded, present)))
    uses = Counter(tag for tags in found.values() for tag in set(tags))
    for cell, tags in found.items():
        if as_number(cell) is None and len(set(tags)) > 1 and any(uses[t] > 1 for t in tags):
            return cell
    return None
