"""Whether labels are classes, sets of labels or numbers, and how each kind is spelled out."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from ...errors import UserError
from ..files.cells import as_number, as_text
from ..polarity.scale import signed_number
from .examples import Example, Labelled
from .labels import known_spellings, label_names, same_label
from .tags import are_lists, as_cell, loosely_joined, several_in, tags_in

_LONGEST_SCALE = 21  # Ratings from 0 to 10 in halves are classes. More numbers are measurements.
_AFTER_A_RATING = re.compile(r"(?<=\d)(?: ?(?:/|out of) ?(\d+))?(?: stars?)?$", re.IGNORECASE)
_OVERRIDE = "Pass --problem single-label if each value is a class of its own."


class UnclearLabels(UserError):
    """`--problem` settles it."""


def _are_measurements(numbers: Sequence[float], rows: int, column: str) -> bool:
    if all(number.is_integer() for number in numbers):
        # Many classes are numbered from 0 or 1 without gaps, and each has several rows.
        numbered = min(numbers) in (0, 1) and max(numbers) <= 1.1 * len(numbers)
        is_score = re.search("score|rating|star|price|amount", column.casefold())
        return len(numbers) > _LONGEST_SCALE and (
            not numbered or rows < 3 * len(numbers) or bool(is_score)
        )
    fine = any(not (2 * number).is_integer() for number in numbers)
    return len(numbers) > _LONGEST_SCALE or (fine and len(numbers) > max(5, rows / 3))


def _keys(data: Labelled) -> Counter[str]:
    keys: Counter[str] = Counter()
    for label, count in data.counts().items():
        keys[same_label(label)] += count
    return keys


def evident_problem(data: Labelled) -> tuple[str, str]:
    """The problem that the labels look like, and why."""
    if cell := several_in(data.counts()):
        return "multi-label", f"a text has the labels {cell[:60]}"
    keys = _keys(data)
    numbers = [number for key in keys if (number := as_number(key)) is not None]
    mostly = 2 * len(numbers) > len(keys) and not data.order
    if mostly and _are_measurements(numbers, keys.total(), data.columns["label"]):
        span = f"from {min(numbers):g} to {max(numbers):g}"
        return "regression", f"the labels are {len(numbers):,} distinct numbers, {span}"
    return "single-label", ""


def _check_classes(data: Labelled) -> None:
    keys, where = _keys(data), f'Column "{data.columns["label"]}" of {data.name}'
    words = [key for key in keys if as_number(key) is None]
    if 2 * len(words) < len(keys) and (odd := [key for key in words if keys[key] == 1]):
        raise UnclearLabels(
            f"{where} holds numbers, but one row has {odd[0][:40]!r}. Correct or remove that row. "
            + _OVERRIDE
        )
    if joined := loosely_joined(keys):
        raise UnclearLabels(
            f"{where} has {joined[:60]!r}, which could be several labels. Pass --problem multi-label "
            f"if it is. {_OVERRIDE}"
        )


def _check_several(data: Labelled) -> None:
    """A few cells such as "good, bad" among classes are more likely slips than another problem."""
    cells = data.counts()
    joined = [cell for cell, tags in tags_in(cells).items() if len(tags) > 1]
    rows = sum(cells[cell] for cell in joined)
    if not are_lists(cells) and rows < max(2, cells.total() / 100):
        raise UnclearLabels(
            f"{data.name} has several labels in only {rows:,} of {cells.total():,} rows, such as "
            f"{joined[0][:60]!r}. Correct those, or pass --problem multi-label. {_OVERRIDE}"
        )


def choose_problem(data: Labelled, asked: str, note: Callable[[str], None]) -> str:
    if asked != "auto":
        return asked
    problem, why = evident_problem(data)
    if problem == "multi-label":
        _check_several(data)
    if why:
        note(f"{data.name}: the problem is {problem}, since {why}. {_OVERRIDE}")
    elif not data.order:
        _check_classes(data)
    return problem


def _numbers(data: Labelled) -> dict[str, str]:
    cells = data.counts()
    where = f'Column "{data.columns["label"]}" of {data.name}'
    # "4 stars" and "4/5" are the number 4, as long as no other rating is out of 10.
    bests = {found[1] for cell in cells if (found := _AFTER_A_RATING.search(cell))} - {None}
    numbers = {c: signed_number(c if len(bests) > 1 else _AFTER_A_RATING.sub("", c)) for c in cells}
    if odd := [cell for cell, number in numbers.items() if number is None or abs(number) > 1e30]:
        raise UnclearLabels(
            f"{where} has {odd[0][:40]!r}, and regression needs plain numbers. Correct or remove "
            f"that row. {_OVERRIDE}"
        )
    commas = [cell for cell in cells if "," in cell]
    if commas and all(re.search(r"(?<!\d)[1-9]\d{0,2},\d{3}(?!\d)", cell) for cell in commas):
        raise UnclearLabels(
            f"{where} has {commas[0]!r}, whose comma could mark thousands or decimals. Save the "
            "numbers without it."
        )
    return {cell: as_text(number) for cell, number in numbers.items()}


def _classes(data: Labelled, known: Sequence[str] = ()) -> dict[str, str]:
    """A list of one label, or a one-hot row, is that label."""
    cells = data.counts()
    if not are_lists(cells) or set(cells) <= set(known):
        return {cell: cell for cell in cells}
    found = tags_in(cells, known)
    return {c: found[c][0] if all(len(t) == 1 for t in found.values()) else c for c in cells}


def _check_blanks(data: Labelled, cells: Collection[str]) -> None:
    blank = data.counts()[""]
    if 2 * blank > len(data.examples) and not are_lists(cells):
        raise UserError(
            f"{data.name} has {blank:,} rows with an empty cell of labels, which could mean that none "
            "applies or that they are not labelled yet. Remove those that are not, or write every "
            'cell as a list, such as ["a", "b"], with [] for none.'
        )


def output_names(data: Labelled, problem: str) -> list[str]:
    """The name of each of the model's outputs, from the training data."""
    cells, counts = data.counts(), Counter[str]()
    if problem == "regression":
        if len(set(_numbers(data).values())) < 2:
            raise UserError(
                f"{data.name} has the same number for every text. Check --label-column."
            )
        column = data.columns["label"].strip()
        return [column if column and not column.isdecimal() else "value"]
    if problem == "single-label":
        for cell, label in _classes(data).items():
            counts[label] += cells[cell]
        return label_names(data.name, counts, data.order)
    _check_blanks(data, cells)
    counts.update(dict.fromkeys(data.order, 0))
    for cell, tags in tags_in(cells, data.order).items():
        counts.update(dict.fromkeys(tags, cells[cell]))
    return label_names(data.name, counts, data.order)


def spelled_out(data: Labelled, problem: str, labels: Sequence[str]) -> list[Example]:
    """The examples, with their labels in the one form that the problem's `Task` takes."""
    if not data.examples:
        return []
    if problem == "regression":
        forms = _numbers(data)
    elif problem == "single-label":
        classes = _classes(data, labels)
        spelled = known_spellings(data.name, classes.values(), labels)
        forms = {cell: spelled[label] for cell, label in classes.items()}
    else:
        found = tags_in(data.counts(), labels)
        spelled = known_spellings(data.name, (t for tags in found.values() for t in tags), labels)
        forms = {cell: as_cell(sorted({spelled[t] for t in tags})) for cell, tags in found.items()}
    return [example._replace(label=forms[example.label]) for example in data.examples]
