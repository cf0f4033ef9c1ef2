"""The sentiment words: the bundled list, or the user's own."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import UserError
from .files import ASSETS, lines

BUNDLED = ASSETS / "sentiment-words.txt"
_HEADERS = {"word", "words", "term", "token", "lemma"}


def fold(word: str) -> str:
    return word.casefold().replace("’", "'")


def load_lexicon(
    paths: Sequence[str] | None, note: Callable[[str], None] = print
) -> frozenset[str]:
    """A line's first field is the word; a score may follow. `#` and `;` start a comment line."""
    words: set[str] = set()
    for path in map(Path, paths) if paths else [BUNDLED]:
        text = map(str.strip, lines(path, "utf-8", "Save the word list as UTF-8."))
        first_fields = (
            re.split(r"[\t,;]|\s+[-+]?[\d.]+$", line)[0] for line in text if line[:1] not in "#;"
        )
        entries = [entry for field in first_fields if (entry := fold(field.strip('" ')))]
        if entries and entries[0] in _HEADERS:
            del entries[0]
        single = [entry for entry in entries if len(entry.split()) == 1]
        if not single:
            raise UserError(f"{path} holds no words. A word list has one word a line.")
        if len(single) < len(entries):
            note(f"{path}: passed over {len(entries) - len(single):,} entries of several words")
        words.update(single)
    return frozenset(words)
