"""What a label is: which cells mean none, and which spellings are one class."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from ...errors import UserError
from ..files.cells import as_number, as_text, folded, is_missing

MAX_LABELS = 1000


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


def label_names(name: str, counts: Counter[str], order: Sequence[str] = ()) -> list[str]:
    """Each class under its commonest spelling: in the data set's own `order`, or else sorted."""
    spellings = {same_label(label): label for label in sorted(counts, key=lambda s: (counts[s], s))}
    if not 2 <= len(spellings) <= MAX_LABELS:
        raise UserError(
            f"{name} has {len(spellings):,} distinct labels, such as {next(iter(counts), '')[:40]!r}; a "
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
