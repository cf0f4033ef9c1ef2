"""Text to token codes: the tokenizer's own ids, with flags that mark words and sentiment words."""

from __future__ import annotations

import re
import unicodedata
from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import groupby
from typing import Any

from ..files.cells import UNSPACED
from ..tokenizer import Tokenizer
from .lexicon import fold

# A code is a token's id, with these flags above it.
ID, IN_WORD, STARTS_WORD, SENTIMENT = 2**24 - 1, 2**24, 2**25, 2**26
_UNSPACED = re.compile(f"[{UNSPACED}]")
_LONGEST_CACHED = 100  # characters


class Codes(dict[str, bytes]):
    """The codes of `prefix` and a piece of text, worked out when that piece is first seen."""

    compound = re.compile(r"\w+(?:[-'’]\w+)*")

    def __init__(self, tokenizer: Tokenizer, lexicon: Collection[str], prefix: str) -> None:
        self.tokenizer, self.unknown = tokenizer.for_corpus, tokenizer.special("unk")
        self.lexicon, self.prefix, self._finds_words = lexicon, prefix, tokenizer.finds_words

    def is_sentiment(self, word: str) -> bool:
        return (word.lower() if word.isascii() else fold(word)) in self.lexicon

    def flags(self, word: str) -> int:
        """What each of the word's tokens has above its id."""
        return IN_WORD | SENTIMENT if self.is_sentiment(word) else IN_WORD

    def is_word(self, text: str) -> bool:
        return any(map(str.isalnum, text)) or self.is_sentiment(
            text
        )  # An emoji may be in a lexicon.

    @cached_property
    def _unspaced_sizes(self) -> dict[str, list[int]]:
        """For each character, the lengths of the lexicon's unspaced words that start with it."""
        sizes: dict[str, set[int]] = {}
        for word in filter(_UNSPACED.match, self.lexicon):
            sizes.setdefault(word[0], set()).add(len(word))
        return {first: sorted(each, reverse=True) for first, each in sizes.items()}

    def unspaced_words(self, text: str) -> Iterator[tuple[int, int]]:
        """In Chinese and the like, a word is the lexicon's longest match, or else one character."""
        end = 0
        while match := _UNSPACED.search(text, end):
            start = match.start()
            sizes = self._unspaced_sizes.get(match[0], ())
            end = start + next((n for n in sizes if self.is_sentiment(text[start : start + n])), 1)
            yield start, end

    def words(self, text: str, encoding: Any) -> tuple[list[tuple[int, int]], list[Any]]:
        """For each token, its place in the text, and something that all tokens of its word share."""
        # Some tokenizers count the space before a word as part of its first token.
        offsets = [
            (end - len(text[start:end].lstrip()), end)
            if text[start : start + 1].isspace()
            else (start, end)
            for start, end in encoding.offsets
        ]
        if self._finds_words:
            return offsets, encoding.word_ids
        # A word starts after a space, and a mark or a symbol stands apart from its neighbours.
        owners: list[int] = []
        for start, _ in offsets:
            apart = any(
                unicodedata.category(c)[0] in "PSZ" or c.isspace()
                for c in text[max(start - 1, 0) : start + 1]
            )
            owners.append(start if apart or not owners else owners[-1])
        return offsets, owners

    def encode(self, text: str) -> bytes:
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        codes, (offsets, owners) = encoding.ids, self.words(text, encoding)
        # The tokenizer cuts "well-made" into three words; the lexicon may know it as one.
        spans = [m.span() for m in self.compound.finditer(text) if self.is_sentiment(m[0])]
        if not text.isascii():
            spans = [*self.unspaced_words(text), *spans]
        starts = [start for start, _ in offsets] if spans else []
        for start, end in spans:
            first, last = bisect_left(starts, start), bisect_left(starts, end)
            owners[first:last] = [(start, end)] * (last - first)
        for _, group in groupby(range(len(codes)), owners.__getitem__):
            pieces = [i for i in group if codes[i] != self.unknown]
            word = text[offsets[pieces[0]][0] : offsets[pieces[-1]][1]].strip() if pieces else ""
            if word.isalnum() or (word and self.is_word(word)):
                flags = self.flags(word)
                for i in pieces:
                    codes[i] |= flags
                codes[pieces[0]] |= STARTS_WORD
        return array("I", codes).tobytes()

    def __missing__(self, piece: str) -> bytes:
        codes = self.encode(self.prefix + piece)
        if len(self) > 1_000_000:
            self.clear()
        if len(piece) <= _LONGEST_CACHED:
            self[piece] = codes
        return codes
