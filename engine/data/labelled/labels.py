"""What a label is: which cells mean none, which spellings are one class, and what is no class."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from ...errors import UserError
from ..files.cells import as_number, as_text, folded, is_missing

MAX_LABELS = 1000
_LONGEST_SCALE = 21  # Ratings from 0 to 10 in halves are classes. More numbers are measurements.
_OVERRIDE = "Pass --problem single-label if each value is a class of its own."


def same_label(label: str) -> str:
    """`Positive.` is `positive`, and `4,50` is `4.5`."""
    number = as_number(label)
    return folded(label).rstrip(".") or label if number is None else as_text(number)


def missing_labels(labels: Collection[str]) -> set[str]:
    """Which of a column's distinct values stand for no label."""
    missing = {label for label in labels if is_missing(label)}
    if "+" in labels:
        missing -= {"-", "--"}
    # "None" is a class beside "Mild" and "Severe". Beside numbers it is Python's missing value.
    nones = {label for label in labels if label.casefold() == "none"}
    rest = set(labels) - missing - nones
    return missing | nones if len(rest) > 1 and None not in map(as_number, rest) else missing


def unsupported(kind: str, cause: str, way_out: str = "") -> UserError:
    return UserError(f"{cause} That is {kind}, which is not supported yet. {way_out}".strip())


def _tagged(keys: Collection[str]) -> str | None:
    """A label that joins several tags, which is known by a tag that occurs elsewhere too."""
    tags = {key: {t.strip(" '\"[](){}") for t in re.split(r"[|,;]", key)} - {""} for key in keys}
    uses = Counter(tag for each in tags.values() for tag in each)
    for key, each in tags.items():
        joined = re.split(r"\s*[/+&]\s*|\s+", key)
        if as_number(key) is None and (
            (len(each) > 1 and any(uses[tag] > 1 for tag in each))
            or (len(set(joined)) > 1 and all(part in keys for part in joined))
        ):
            return key
    return None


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


def check_single_label(name: str, column: str, counts: Counter[str]) -> None:
    """Refuses values that a classifier would take for classes, though they are something else."""
    keys: Counter[str] = Counter()
    for label, count in counts.items():
        keys[same_label(label)] += count
    numbers = [number for key in keys if (number := as_number(key)) is not None]
    words = [key for key in keys if as_number(key) is None]
    where = f'Column "{column}" of {name}'
    if len(numbers) > len(words) and _are_measurements(numbers, counts.total(), column):
        cause = f"{where} has {len(numbers):,} distinct numbers, from {min(numbers):g} to {max(numbers):g}."
        raise unsupported("regression", cause, f"Round them to a few classes. {_OVERRIDE}")
    if len(numbers) > len(words) and (odd := [key for key in words if keys[key] == 1]):
        raise UserError(
            f"{where} holds numbers, but one row has {odd[0][:40]!r}. Correct or remove that row. "
            + _OVERRIDE
        )
    if tagged := _tagged(keys):
        cause = f"{where} has several labels in one cell, such as {tagged[:60]!r}."
        raise unsupported("multi-label classification", cause, _OVERRIDE)


def label_names(name: str, counts: Counter[str], order: Sequence[str] = ()) -> list[str]:
    """Each class under its commonest spelling: in the data set's own `order`, or else sorted."""
    spellings = {same_label(label): label for label in sorted(counts, key=lambda s: (counts[s], s))}
    if not 2 <= len(spellings) <= MAX_LABELS:
        raise UserError(
            f"{name} has {len(spellings):,} distinct labels, such as {next(iter(counts))[:40]!r}; a "
            f"classifier needs 2 to {MAX_LABELS:,}. Check the data and --label-column."
        )
    places = {same_label(label): place for place, label in enumerate(order)}

    def rank(key: str) -> tuple[int, float, str]:
        number = as_number(key)
        return places.get(key, len(places)), float("inf") if number is None else number, key

    return [
        spellings[key] if as_number(key) is None else key for key in sorted(spellings, key=rank)
    ]


def class_keys(labels: Iterable[str]) -> list[str]:
    """What a model's labels are matched by. `LABEL_1`, which is no name, matches the label 1."""
    return [same_label(re.sub(r"^LABEL_(?=\d+$)", "", label)) for label in labels]


def known_spellings(name: object, found: Iterable[str], labels: Sequence[str]) -> dict[str, str]:
    """For each label that was found, the model's name for it."""
    known = dict(zip(class_keys(labels), labels, strict=True))
    distinct = list(dict.fromkeys(found))
    spelled = dict(zip(distinct, (known.get(key, "") for key in class_keys(distinct)), strict=True))
    spelled |= {label: label for label in distinct if label in labels}
    if unknown := sorted(label for label, spelling in spelled.items() if not spelling):
        raise UserError(
            f"{name} has labels that training never saw: {', '.join(u[:40] for u in unknown[:10])}. "
            f"Training has: {', '.join(labels[:30])}. Relabel or remove those rows."
        )
    return spelled
