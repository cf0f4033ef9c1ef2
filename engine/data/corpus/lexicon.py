"""The sentiment words: the bundled list, or the user's own."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ...errors import UserError
from ..files.cells import Profile, as_text, is_figure
from ..files.headers import WORD_NAMES, plain
from ..files.opening import ASSETS, Reading
from ..files.tables import Table, read_table

BUNDLED = ASSETS / "sentiment-words.txt"
_SEPARATORS = re.compile(r"\t|(?<=\w)\s*[,;|，、；]\s*|\s+(?=[-+]?[\d.,]+$)")
_POLES = {"positive", "negative", "neutral", "pos", "neg"}


def fold(word: str) -> str:
    word = word.casefold()
    return word if word.isascii() else unicodedata.normalize("NFC", word).replace("’", "'")


def words_of_line(line: str) -> list[str]:
    """A line holds several words, or one word and then its scores or its polarity."""
    first, *rest = (field.strip('" ') for field in _SEPARATORS.split(line.strip()))
    if is_figure(first):
        return rest[:1]
    tagged = any(map(is_figure, rest)) or (len(rest) == 1 and fold(rest[0]) in _POLES)
    return [first] if tagged else [first, *rest]


def word_columns(table: Table) -> list[str]:
    named = [name for name in table.columns if plain(name) in WORD_NAMES]
    wordy = {name: p for name, p in table.profiles.items() if p.size and not p.is_numeric}
    if named := [name for name in named if name in wordy]:
        return named[:1]
    if wordy and len(wordy) == len(table.columns) and not any(map(_is_tags, wordy.values())):
        return list(wordy)  # Such as a column of positive words beside one of negative words.
    # Beside the words stand their scores and classes, which repeat more.
    ranked = sorted(wordy, key=lambda name: (_is_tags(wordy[name]), -len(wordy[name].counts)))
    return ranked[:1]


def _is_tags(profile: Profile) -> bool:
    return set(profile.counts) <= _POLES or 2 * len(profile.counts) <= profile.size


def _entries(table: Table) -> Iterator[str]:
    if len(table.columns) == 1 and not (
        table.profiles[table.columns[0]].is_numeric and len(table.sample) > 1
    ):
        lines = (as_text(row.get(table.columns[0])) for row in table.rows)
        entries = (word for line in lines for word in words_of_line(line) if word)
        if (first := next(entries, None)) and plain(first) not in WORD_NAMES:
            yield first
        yield from entries
    else:
        columns = word_columns(table)
        cells = (table.text(row, column) for row in table.rows for column in columns)
        yield from (word for cell in cells for word in words_of_line(cell))


def load_lexicon(
    paths: Sequence[str] | None, note: Callable[[str], None] = print
) -> frozenset[str]:
    """The words of each list or table. Their scores are not used."""
    if not paths:
        return frozenset(
            BUNDLED.read_text("utf-8").splitlines()[1:]
        )  # Its first line is the credit.
    words: set[str] = set()
    for path in map(Path, paths):
        table = read_table(path, Reading(word_list=True, note=note))
        entries = [fold(entry) for entry in _entries(table) if entry and not is_figure(entry)]
        single = [entry for entry in entries if len(entry.split()) == 1]
        if not single:
            raise UserError(
                f"{path} holds no words. A word list has one word a line, or a column of them."
            )
        if len(single) < len(entries):
            note(f"{path}: passed over {len(entries) - len(single):,} entries of several words")
        note(f"lexicon: {path}, {len(set(single)):,} words, such as {', '.join(single[:3])}")
        words.update(single)
    return frozenset(words)
