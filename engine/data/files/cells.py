"""What a cell holds, and what a sample of a column's cells says about the column."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
_WORD = re.compile(rf"[{UNSPACED}]{{1,2}}|[^\W\d_][^\s{UNSPACED}]*")
_NUMBER = re.compile(r"[-+]?(\d{1,15}([.,]\d*)?|[.,]\d+)(e[-+]?\d\d?)?")
_MISSING = re.compile(r"|n[/.]?a\.?|nan|nat|null|<na>|\(null\)|\\n|[-–—?.]+|#n/a|#[a-z/0]+[!?]")
_FIGURE = re.compile(r"[\W_]*\d[\d\W_]*(e[-+]?\d+)?", re.IGNORECASE)
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_DATE = re.compile(
    rf"(\w{{3}},? )?({_MONTH}\.? \d\d?,? \d\d|\d\d?[ -]{_MONTH},?[ -]\d\d|\d{{1,4}}[-/.]\d\d?[-/.]\d).{{0,22}}",
    re.IGNORECASE,
)
_VERDICT = re.compile(
    r"((very|extremely|somewhat|strongly|not)[ _-])?"
    r"(pos|neg|neu|(posit|negat)i[vf]\w?|neutra?[lo]|mixed|good|bad|yes|no|true|false|happy|sad"
    r"|like|dislike|fresh|rotten|(dis|un)?satisfied)|[1-5] stars?"
)


def as_text(value: Any) -> str:
    """A cell as text. A whole number reads the same however a spreadsheet stored it."""
    if isinstance(value, str):
        return value
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def folded(text: str) -> str:
    """The text with no differences of letter case, character width or spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def as_number(text: str) -> float | None:
    """`4,5`, `4.50` and `4.5e0` are one number."""
    text = folded(text).replace("\u2212", "-") if len(text) < 40 else ""
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def is_figure(text: str) -> bool:
    """Whether a cell is a number in any dress, such as `(1)`, `$4` or `4/5`."""
    return len(text) < 40 and _FIGURE.fullmatch(text) is not None


def is_missing(text: str) -> bool:
    """Whether a cell is empty, or holds what programs and people write for "no value"."""
    return _MISSING.fullmatch(text.strip().casefold()) is not None


def is_verdict(text: str) -> bool:
    return _VERDICT.fullmatch(folded(text)) is not None


def count_words(text: str) -> int:
    return 0 if _DATE.fullmatch(text) else len(_WORD.findall(text))


class Profile:
    """The kind of values in a column. Missing cells say nothing about it."""

    def __init__(self, cells: Iterable[Any]) -> None:
        texts = (
            as_text(cell)[:200].strip() for cell in cells if not isinstance(cell, dict | bytes)
        )
        self.counts = Counter(text.casefold() for text in texts if not is_missing(text))
        self.size = self.counts.total()

    def _mean(self, measure: Callable[[str], int]) -> float:
        total = sum(measure(text) * count for text, count in self.counts.items())
        return total / max(self.size, 1)

    @cached_property
    def words(self) -> float:
        """Words in the average cell."""
        return self._mean(count_words)

    @cached_property
    def is_numeric(self) -> bool:
        return self._mean(is_figure) > 0.6

    @cached_property
    def is_verdicts(self) -> bool:
        """Whether it holds words such as "positive" or "yes"."""
        return self._mean(is_verdict) > 0.6

    @cached_property
    def is_dates(self) -> bool:
        return self._mean(lambda text: _DATE.fullmatch(text) is not None) > 0.6

    @property
    def is_categories(self) -> bool:
        """Whether a few short values repeat."""
        return self.is_verdicts or (0 < 2 * len(self.counts) <= self.size and self.words <= 3)

    @property
    def is_codes(self) -> bool:
        return self.is_numeric or self.is_categories

    @property
    def is_prose(self) -> bool:
        return self.words >= 1.5 and not self.is_codes
