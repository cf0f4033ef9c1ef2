"""Stars or thumbs, on any scale, as polarities."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from ...errors import UserError
from ..corpus.sources import Rated
from ..files.cells import as_number, folded, is_missing
from .scale import class_shares, signed_number

_VERDICTS = {
    1.0: "positive, pos, up, thumbs up, thumb up, upvote, yes, y, true, good, like, liked, "
    "recommended, fresh, happy, satisfied, 👍",
    0.0: "neutral, neu, mixed, ok, okay, average",
    -1.0: "negative, neg, down, thumbs down, thumb down, downvote, no, n, false, bad, dislike, "
    "disliked, not recommended, rotten, unhappy, sad, dissatisfied, unsatisfied, 👎",
}
_WORDS = {word: value for value, words in _VERDICTS.items() for word in words.split(", ")}
_DEGREE = re.compile(r"(?:very|extremely|strongly) (.+)")
_NUMBER = r"[-+−]?\d+(?:[.,]\d+)?"
_RATING = re.compile(rf"\D*?({_NUMBER})(?:\s*(?:/|out of|of)\s*({_NUMBER}))?\D*")
_MOST_UNREADABLE = 0.05  # Of the rows. With more, it is probably the wrong column.


def _verdict(cell: str) -> float | None:
    if stars := len(re.findall("[★⭐]", cell)):
        return stars
    word = re.sub("[\ufe0f\U0001f3fb-\U0001f3ff.!]", "", folded(re.sub("[_-]", " ", cell)))
    if (stronger := _DEGREE.fullmatch(word)) and stronger[1] in _WORDS:
        return 2 * _WORDS[stronger[1]]
    return _WORDS.get(word)


def _numbers(cells: Collection[str]) -> dict[str, float]:
    """`4`, `4 stars` and `4/5` are one rating. Beside `8/10`, ratings are shares of their best."""
    found = {c: m for c in cells if len(c) < 40 and (m := _RATING.fullmatch(folded(c)))}
    values = {cell: as_number(match[1]) or 0.0 for cell, match in found.items()}
    bests = {cell: best for cell, match in found.items() if (best := as_number(match[2] or ""))}
    if len(set(bests.values())) > 1:
        return {cell: values[cell] / best for cell, best in bests.items()}
    return values | {cell: n for cell in cells if (n := signed_number(cell)) is not None}


def _scale(values: Collection[float]) -> tuple[float, float]:
    """The lowest and highest rating. A code for "no answer", such as 99, lies far outside them."""
    levels = sorted(set(values))
    while len(levels) > 3:
        if levels[-1] - levels[-2] > 2 * (levels[-2] - levels[0]):
            levels.pop()
        elif levels[1] - levels[0] > 2 * (levels[-1] - levels[1]) or levels[:3] == [-1, 1, 2]:
            levels.pop(0)
        else:
            break
    return levels[0], levels[-1]


def polarities_of(
    counts: Counter[str], where: str, note: Callable[[str], None]
) -> dict[str, float]:
    """The polarity of each distinct cell that holds a rating. `counts` has the rows of each."""
    cells = [cell for cell in counts if not is_missing(cell)]
    verdicts = {cell: value for cell in cells if (value := _verdict(cell)) is not None}
    values = max(_numbers(cells), verdicts, key=lambda read: sum(map(counts.__getitem__, read)))
    unreadable = Counter({cell: counts[cell] for cell in cells if cell not in values})
    if unreadable.total() > _MOST_UNREADABLE * counts.total():
        raise UserError(
            f"{where} holds {unreadable.most_common(1)[0][0][:40]!r}, which is no rating. Ratings are "
            "numbers, or words such as up and down. Check --rating-column."
        )
    if len(set(values.values())) < 2:
        raise UserError(f"{where} needs both high and low ratings. Check --rating-column.")
    low, high = _scale(values.values())
    kept = {c: 2 * (v - low) / (high - low) - 1 for c, v in values.items() if low <= v <= high}
    worst, best = min(kept, key=kept.__getitem__), max(kept, key=kept.__getitem__)
    note(f"{where}: ratings from {worst} (negative) to {best} (positive)")
    if left_out := Counter({cell: count for cell, count in counts.items() if cell not in kept}):
        note(
            f"{where}: left out {left_out.total():,} rows with no rating on that scale, such as "
            f"{left_out.most_common(1)[0][0][:40]!r}"
        )
    return kept


@dataclass(frozen=True)
class Ratings:
    """Gives each row the target of its rating."""

    name: str

    @property
    def key(self) -> str:
        return f"ratings in {self.name}"

    def __call__(
        self, texts: list[str], source: str, note: Callable[[str], None]
    ) -> tuple[list[str], np.ndarray]:
        rated = [text for text in texts if isinstance(text, Rated)]
        where = f'Column "{self.name}" of {source}'
        known = polarities_of(Counter(text.rating for text in rated), where, note)
        kept = [text for text in rated if text.rating in known]
        return list(map(str, kept)), class_shares(np.array([known[text.rating] for text in kept]))
