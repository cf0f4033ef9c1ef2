"""Works out the polarity of a whole batch of texts from their words' marks."""

from __future__ import annotations

import numpy as np

from ..corpus.codes import IN_WORD, STARTS_WORD
from ..ragged import Ragged
from .marks import CONTRAST, MARKS_A_POINT, NEGATOR, NEUTRAL, SHIFT

_NEGATED_WORDS = 3  # After a negator, unless a punctuation mark or a "but" comes first.
_NEGATED = -0.5  # "Not bad" is less good than "bad" is bad.
_NEGATOR_SCORE = -0.5  # "It does not start" is a complaint with no sentiment word in it.
_SHORT_TEXT = 20  # words. A longer text's sum is divided by the root of its length in such texts.
_GAIN = 1.5
# A word's say about an aspect falls by a factor of e over this many words.
_ASPECT_REACH, _ASPECT_GAIN = 12, 1.5
_PUNCTUATION_DISTANCE, _CONTRAST_DISTANCE = 4, 10  # In words.


def polarity_of(sums: np.ndarray) -> np.ndarray:
    return np.asarray(np.tanh(_GAIN * sums))


def word_scores(texts: Ragged) -> np.ndarray:
    """[tokens]. Each word's score, after negation, is at its first token."""
    codes = texts.columns["codes"]
    starts, marks = codes & STARTS_WORD != 0, (codes >> SHIFT).astype(np.int64)
    scores = np.where(
        starts & (marks > 0) & (marks < CONTRAST), (marks - NEUTRAL) / MARKS_A_POINT, 0
    )
    # Special tokens are in no word, so a negation also ends with its text.
    negators, ends = starts & (marks == NEGATOR), (codes & IN_WORD == 0) | (marks == CONTRAST)
    places, word = np.arange(len(codes)), starts.cumsum()
    negator, end = (np.maximum.accumulate(np.where(each, places, -1)) for each in (negators, ends))
    negated = (negator > end) & (word - word[negator] <= _NEGATED_WORDS)
    return np.where(negators, _NEGATOR_SCORE, np.where(negated, _NEGATED * scores, scores))


def text_polarities(texts: Ragged) -> np.ndarray:
    words = np.add.reduceat(texts.columns["codes"] & STARTS_WORD != 0, texts.starts)
    sums = np.add.reduceat(word_scores(texts), texts.starts)
    return polarity_of(sums / np.sqrt(np.maximum(words / _SHORT_TEXT, 1)))


def aspect_polarities(texts: Ragged, aspects: np.ndarray) -> np.ndarray:
    """The polarity of the words around the token `aspects[n]` of each text."""
    codes = texts.columns["codes"]
    steps = np.where(codes >> SHIFT == CONTRAST, _CONTRAST_DISTANCE, 1) * (codes & STARTS_WORD != 0)
    places = np.where(codes & IN_WORD == 0, _PUNCTUATION_DISTANCE, steps).cumsum()
    distances = np.abs(places - np.repeat(places[aspects], texts.lengths))
    weighted = word_scores(texts) * np.exp(-distances / _ASPECT_REACH)
    return polarity_of(_ASPECT_GAIN * np.add.reduceat(weighted, texts.starts))
