"""Chooses whole words to mask, for a whole batch at once."""

from __future__ import annotations

import numpy as np

from ..ragged import Ragged
from .codes import ID, IN_WORD, SENTIMENT, STARTS_WORD

MASKED_SHARE = 0.85  # Of the chosen words; the rest stay as they are.


def token_ids(sentences: Ragged) -> np.ndarray:
    return (sentences.columns["codes"] & ID).astype(np.int32)


class _Words:
    def __init__(self, sentences: Ragged, draws: np.random.Generator) -> None:
        codes, self._draws, self._sentences = sentences.columns["codes"], draws, len(sentences)
        starts, self._in_word = codes & STARTS_WORD != 0, codes & IN_WORD != 0
        # A sequence may begin inside a word that was cut: after its [CLS], if that comes first.
        first = sentences.starts + ~self._in_word[sentences.starts]
        starts[first] |= self._in_word[first]
        self._word = starts.cumsum() - 1  # [tokens]
        self.sentence = np.repeat(np.arange(len(sentences)), sentences.lengths)[starts]  # [words]
        self.sentiment = codes[starts] & SENTIMENT != 0

    def count(self, words: np.ndarray) -> np.ndarray:
        return np.bincount(self.sentence[words], minlength=self._sentences)

    def share(self, words: np.ndarray, share: float) -> np.ndarray:
        """That share of each sentence's `words`, rounded at random so it holds on average."""
        return np.floor(self.count(words) * share + self._draws.random(self._sentences))

    def choose(self, among: np.ndarray, counts: np.ndarray) -> np.ndarray:
        candidates, sizes = np.flatnonzero(among), self.count(among)
        sentence = self.sentence[candidates]
        shuffled = candidates[
            np.argsort(sentence << 32 | self._draws.integers(2**32, size=len(sentence)))
        ]
        place = np.arange(len(sentence)) - (sizes.cumsum() - sizes)[sentence]
        chosen = np.zeros_like(among)
        chosen[shuffled[place < counts[sentence]]] = True
        return chosen

    def tokens(self, words: np.ndarray) -> np.ndarray:
        return words[self._word] & self._in_word


def choose_words(
    sentences: Ragged, share: float, p_w: float, draws: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that the generator predicts, and those of them that become [MASK].

    Sentiment words are drawn at their topped-up share at once. Adding to a first draw could only
    round upwards, and would choose 57% of them in sentences that have one.
    """
    words = _Words(sentences, draws)
    chosen = words.choose(~words.sentiment, words.share(~words.sentiment, share))
    chosen |= words.choose(words.sentiment, words.share(words.sentiment, max(p_w, share)))
    return words.tokens(chosen), words.tokens(chosen & (draws.random(len(chosen)) < MASKED_SHARE))


def choose_query(sentences: Ragged, p_s: float, draws: np.random.Generator) -> np.ndarray:
    """The tokens that a query masks: `p_s` of the sentiment words, and at least one."""
    words = _Words(sentences, draws)
    return words.tokens(
        words.choose(words.sentiment, np.maximum(words.share(words.sentiment, p_s), 1))
    )
