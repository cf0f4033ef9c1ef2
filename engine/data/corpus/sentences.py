"""Documents to sentences to token codes. This is the work that preparation spreads over cores."""

from __future__ import annotations

import hashlib
import json
import re
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..files.opening import ASSETS
from ..tokenizer import LONE_SPACE, Tokenizer
from .codes import ID, IN_WORD, SENTIMENT, STARTS_WORD, Codes

SENTENCE = np.dtype(
    [("start", "<i8"), ("hash", "<u8"), ("length", "<u2"), ("words", "<u2"), ("sentiment", "<u2")]
)
PUNKT = ASSETS / "punkt.json"
LONGEST_RUN = 1000  # characters without a space; Punkt's time is quadratic in them
LONG_RUN = re.compile(rf"(?<!\S)\S{{{LONGEST_RUN + 1},}}")
_FULL_STOP = re.compile(r"(?<=[。！？])(?![。！？”’」』）])")  # Punkt knows none of these.
_PASSAGE = re.compile(r"\S.{0,50000}\S*", re.DOTALL)  # The most that is tokenised in one call.


@dataclass(frozen=True)
class Recipe:
    tokenizer: Tokenizer
    lexicon: Collection[str]
    max_length: int
    split: bool


class Coded(NamedTuple):
    codes: np.ndarray
    records: np.ndarray  # of SENTENCE
    wordless: int  # Sentences that were left out, since they hold no word.
    unknown: int  # Tokens outside the vocabulary, in those sentences too.
    seen: int  # All tokens of the text.
    per_document: np.ndarray  # How many of the records each document gave.


def sentence_splitter() -> Callable[[str], list[str]]:
    import nltk
    from nltk.tokenize.punkt import PunktParameters, PunktSentenceTokenizer

    saved, parameters = json.loads(PUNKT.read_text(encoding="utf-8")), PunktParameters()
    parameters.abbrev_types = set(saved["abbreviations"])
    parameters.sent_starters = set(saved["sentence_starters"])
    for context, words in saved["case_contexts"].items():
        parameters.ortho_context.update(dict.fromkeys(words.split(), int(context)))
    punkt, guard = PunktSentenceTokenizer(parameters), getattr(nltk, "redos", None)

    def split(document: str) -> list[str]:
        # NLTK 3.10 gives a pattern five seconds by the clock, which a suspended run or a busy
        # machine exceeds. LONGEST_RUN is what bounds the time here.
        assert guard is not None
        limit, guard.DEFAULT_TIMEOUT = guard.DEFAULT_TIMEOUT, None
        try:
            return list(punkt.tokenize(document))
        finally:
            guard.DEFAULT_TIMEOUT = limit

    return punkt.tokenize if guard is None else split


def _passages(document: str) -> Iterator[str]:
    """The document, cut inside each run of characters that is too long."""
    start = 0
    for run in LONG_RUN.finditer(document):
        cut = run.start()
        while cut + LONGEST_RUN < run.end():
            stop = max(document.rfind(mark, cut, cut + LONGEST_RUN) for mark in "。！？")
            cut = stop + 1 if stop >= 0 else cut + LONGEST_RUN
            yield document[start:cut]
            start = cut
    yield document[start:]


class SentenceCoder:
    codes: type[Codes] = Codes

    def __init__(self, recipe: Recipe) -> None:
        tokenizer = recipe.tokenizer
        self._splits = recipe.split
        self.split = sentence_splitter() if recipe.split else lambda document: [document]
        self._unknown = tokenizer.special("unk")
        self.first, self.later = (self.codes(tokenizer, recipe.lexicon, p) for p in ("", " "))
        self._by_word = tokenizer.splits_at_spaces
        self._room = recipe.max_length - 2
        self._opening, self._closing = (array("I", ids).tobytes() for ids in tokenizer.framing)

    def sentences(self, document: str) -> Iterable[str]:
        passages = _passages(document) if len(document) > LONGEST_RUN else [document]
        if not self._splits:
            return map(str.strip, passages)
        sentences = [sentence for passage in passages for sentence in self.split(passage)]
        if not document.isascii():
            sentences = [part for sentence in sentences for part in _FULL_STOP.split(sentence)]
        return map(str.strip, sentences)

    def pieces(self, sentence: str) -> list[str]:
        """Parts whose codes, with a space between them, add up to those of the sentence.

        Where the tokenizer allows it these are words, since most words are repeats. Other white
        space than a single space stays inside a piece, as it may have tokens of its own.
        """
        if not self._by_word or not sentence:
            return _PASSAGE.findall(sentence)
        if "  " in sentence or not sentence.isprintable():
            return LONE_SPACE.split(sentence)
        return sentence.split(" ")

    def _within_length(self, sentence: bytes) -> Iterator[bytes]:
        """A sentence that is too long goes on in the next piece, cut between words if possible."""
        codes, start = memoryview(sentence).cast("I"), 0
        while len(codes) - start > self._room:
            ends = range(start + self._room, start, -1)
            end = next((e for e in ends if codes[e] & (IN_WORD | STARTS_WORD) != IN_WORD), ends[0])
            yield sentence[4 * start : 4 * end]
            start = end
        yield sentence[4 * start :]

    def __call__(self, documents: list[str]) -> Coded:
        coded: list[bytes] = []
        firsts = []  # Each document's first sequence.
        for document in documents:
            firsts.append(len(coded))
            for sentence in self.sentences(document):
                if pieces := self.pieces(sentence):
                    whole = self.first[pieces[0]] + b"".join(
                        map(self.later.__getitem__, pieces[1:])
                    )
                    coded += [
                        self._opening + part + self._closing for part in self._within_length(whole)
                    ]
        codes = np.frombuffer(b"".join(coded), np.uint32)
        records = np.zeros(len(coded), SENTENCE)
        if not coded:
            return Coded(codes, records, 0, 0, 0, np.zeros(len(documents), np.int64))
        lengths = np.array([len(each) // 4 for each in coded])
        records["length"], starts = lengths, lengths.cumsum() - lengths
        for name, flags in (("words", STARTS_WORD), ("sentiment", STARTS_WORD | SENTIMENT)):
            records[name] = np.add.reduceat(codes & flags == flags, starts)
        ids = (codes & ID).data
        hashes = (
            hashlib.blake2b(ids[a : a + n], digest_size=8).digest()
            for a, n in zip(starts.tolist(), lengths.tolist(), strict=True)
        )
        records["hash"] = np.frombuffer(b"".join(hashes), np.uint64)
        worded = records["words"] > 0
        counts = (
            int((~worded).sum()),
            int((codes == self._unknown).sum()),
            len(codes) - 2 * len(coded),
        )
        per_document = np.diff(np.append(0, worded.cumsum())[[*firsts, len(coded)]])
        return Coded(codes[np.repeat(worded, lengths)], records[worded], *counts, per_document)
