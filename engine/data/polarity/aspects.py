"""Unlabelled text names no aspects. To pre-train for them, a word of each text stands in for one."""

from __future__ import annotations

import numpy as np

from ..corpus.codes import ID, IN_WORD, SENTIMENT, STARTS_WORD
from ..ragged import Ragged
from ..tokenizer import Tokenizer
from .marks import CONTRAST, SHIFT

_COUNTED = 2**20  # Tokens of the corpus.
_COMMON = 2e-3  # Words with a larger share of the tokens, such as "the", are chosen less often.


class StandInAspects:
    def __init__(self, tokenizer: Tokenizer, codes: np.ndarray, max_length: int) -> None:
        """`codes` are those of the whole corpus."""
        counts = np.bincount(codes[:_COUNTED] & ID, minlength=tokenizer.size)
        self._chances = _COMMON / np.maximum(counts / counts.sum(), _COMMON)
        self._tokenizer, self._max_length = tokenizer, max_length

    def choose(self, texts: Ragged, draws: np.random.Generator) -> np.ndarray:
        """The first token of one word of each text. That is no sentiment word, if it can be helped."""
        codes = texts.columns["codes"]
        plain = (codes & SENTIMENT == 0) & (codes >> SHIFT < CONTRAST)
        # Of exponential draws, each is the least in proportion to its rate.
        waits = draws.exponential(1 / self._chances[codes & ID])
        text = np.repeat(np.arange(len(texts)), texts.lengths)
        return np.lexsort((waits, ~plain, codes & STARTS_WORD == 0, text))[texts.starts]

    def paired(self, texts: Ragged, shown: np.ndarray, aspects: np.ndarray) -> Ragged:
        """Each text's ids in `shown`, after the word that starts at its token in `aspects`."""
        codes, tokenizer = texts.columns["codes"], self._tokenizer
        word_ends = np.flatnonzero(codes & (IN_WORD | STARTS_WORD) != IN_WORD)
        ends = word_ends[word_ends.searchsorted(aspects, "right")]
        pairs = [
            tokenizer.framed_pair(
                (codes[start:end] & ID).tolist(), tokenizer.unframed(ids.tolist()), self._max_length
            )
            for start, end, ids in zip(
                aspects, ends, np.split(shown, texts.starts[1:]), strict=True
            )
        ]
        return Ragged.of(ids=[ids for ids, _ in pairs], types=[types for _, types in pairs])
