"""Puts a signed lexicon into the token codes. Each word gets a mark in the five highest bits.

A mark of 0 is a word that the lexicon lacks. Marks 1 to 29 are scores from -2 to 2 in sevenths.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from ..corpus.codes import IN_WORD, SENTIMENT, Codes
from ..corpus.lexicon import fold
from ..corpus.sentences import SentenceCoder

SHIFT = 27
NEUTRAL, MARKS_A_POINT, CONTRAST, NEGATOR = 15, 7, 30, 31
_SENTIMENT_FROM = 3  # Marks away from neutral. A weaker word counts, but is masked like any other.

_AUXILIARIES = "ai are ca could did do does had has have is should was were wo would"
_ENGLISH = {
    NEGATOR: "not no never nothing neither nor without hardly barely cannot none nobody rarely n't "
    + " ".join(f"{verb}n't {verb}nt" for verb in _AUXILIARIES.split()),
    CONTRAST: "but however although though except",
}
# For a user's lexicon. Its own entry wins, since one language's negator is another's noun.
_OTHER_LANGUAGES = {
    NEGATOR: "nicht kein keine keinen nie ohne nunca ni sin jamás pas jamais sans non mai senza "
    "não sem niet geen ikke inte не нет 不 没 没有",
    CONTRAST: "aber pero mais porém maar но 但 但是",
}


def _by_word(lists: Mapping[int, str]) -> dict[str, int]:
    return {word: mark for mark, words in lists.items() for word in words.split()}


def marks_of(scores: Mapping[str, float], english: bool) -> dict[str, int]:
    steps = {word: round(min(max(s, -2), 2) * MARKS_A_POINT) for word, s in scores.items()}
    marks = {word: NEUTRAL + step for word, step in steps.items() if step}
    return ({} if english else _by_word(_OTHER_LANGUAGES)) | marks | _by_word(_ENGLISH)


def _key(word: str) -> str:
    return fold(word).replace("`", "'")


class MarkedCodes(Codes):
    lexicon: Mapping[str, int]
    # An emoticon is a word too, and some people type a grave accent for an apostrophe.
    compound = re.compile(r"[:;=][-']?[()dpDP/|]+(?![\w/])|<3|\w+(?:[-'’`]\w+)*")

    def is_sentiment(self, word: str) -> bool:
        return _key(word) in self.lexicon

    def flags(self, word: str) -> int:
        mark = self.lexicon.get(_key(word), 0)
        strong = 0 < mark < CONTRAST and abs(mark - NEUTRAL) >= _SENTIMENT_FROM
        return mark << SHIFT | IN_WORD | (SENTIMENT if strong else 0)


class MarkedCoder(SentenceCoder):
    codes = MarkedCodes
