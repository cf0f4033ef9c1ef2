"""How words were marked under the second rules, for the runs that began with them.

A tokenizer's own words and offsets were taken as they came. With SentencePiece, that joined
punctuation to the word before it.
"""

from __future__ import annotations

from typing import Any

from .corpus.codes import Codes
from .corpus.sentences import SentenceCoder


class TokenizersWords(Codes):
    def words(self, text: str, encoding: Any) -> tuple[list[tuple[int, int]], list[Any]]:
        return encoding.offsets, encoding.word_ids


class Coder(SentenceCoder):
    codes = TokenizersWords
