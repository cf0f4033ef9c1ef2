"""Documents to sentences to token codes. This is the work that preparation spreads over cores."""

from __future__ import annotations

import hashlib
import json
import re
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from .files import ASSETS
from .lexicon import fold
from .tokenizer import Tokenizer

# A code is a token's id, with these flags above it.
ID, IN_WORD, STARTS_WORD, SENTIMENT = 2**24 - 1, 2**24, 2**25, 2**26
SENTENCE = np.dtype(
    [("start", "<i8"), ("hash", "<u8"), ("length", "<u2"), ("words", "<u2"), ("sentiment", "<u2")]
)
PUNKT = ASSETS / "punkt.json"
_COMPOUND = re.compile(r"\w+(?:[-'’]\w+)*")
_LONGEST_RUN = 1000  # characters without a space; Punkt's time is quadratic in them
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{_LONGEST_RUN + 1},}}")


@dataclass(frozen=True)
class Recipe:
    tokenizer: Tokenizer
    lexicon: frozenset[str]
    max_length: int
    split: bool


def sentence_splitter() -> Callable[[str], list[str]]:
    from nltk.tokenize.punkt import PunktParameters, PunktSentenceTokenizer

    saved, parameters = json.loads(PUNKT.read_text(encoding="utf-8")), PunktParameters()
    parameters.abbrev_types = set(saved["abbreviations"])
    parameters.sent_starters = set(saved["sentence_starters"])
    for context, words in saved["case_contexts"].items():
        parameters.ortho_context.update(dict.fromkeys(words.split(), int(context)))
    return PunktSentenceTokenizer(parameters).tokenize


class _Codes(dict[str, bytes]):
    """The codes of each run of characters between spaces, worked out when it is first seen.

    No token spans a space, so a sentence is its runs' codes joined, and most runs are repeats.
    """

    def __init__(self, recipe: Recipe, prefix: str) -> None:
        self.tokenizer, self.lexicon, self.prefix = recipe.tokenizer.build(), recipe.lexicon, prefix
        self.tokenizer.encode_special_tokens = True  # "[MASK]" in a user's text is just text.
        self.unknown = recipe.tokenizer.special("unk")

    def __missing__(self, run: str) -> bytes:
        if len(self) > 1_000_000:
            self.clear()
        text = self.prefix + run
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        codes, offsets, owners = encoding.ids, encoding.offsets, encoding.word_ids
        # The tokenizer cuts "well-made" into three words; the lexicon may know it as one.
        for index, match in enumerate(_COMPOUND.finditer(text)):
            if fold(match[0]) in self.lexicon:
                inside = [match.start() <= a < match.end() for a, _ in offsets]
                owners = [-1 - index if i else o for i, o in zip(inside, owners, strict=True)]
        for _, group in groupby(range(len(codes)), owners.__getitem__):
            pieces = [i for i in group if codes[i] != self.unknown]
            word = text[offsets[pieces[0]][0] : offsets[pieces[-1]][1]].strip() if pieces else ""
            if any(map(str.isalnum, word)):
                for i in pieces:
                    codes[i] |= IN_WORD | SENTIMENT * (fold(word) in self.lexicon)
                codes[pieces[0]] |= STARTS_WORD
        self[run] = array("I", codes).tobytes()
        return self[run]


def _spaced(match: re.Match[str]) -> str:
    return " ".join(match[0][i : i + _LONGEST_RUN] for i in range(0, len(match[0]), _LONGEST_RUN))


class SentenceCoder:
    def __init__(self, recipe: Recipe) -> None:
        self._split = sentence_splitter() if recipe.split else lambda document: [document]
        self._first, self._later = _Codes(recipe, ""), _Codes(recipe, " ")
        self._room = recipe.max_length - 2
        self._cls, self._sep = (
            array("I", [recipe.tokenizer.special(n)]).tobytes() for n in ("cls", "sep")
        )

    def _within_length(self, sentence: bytes) -> Iterator[bytes]:
        """A sentence that is too long goes on in the next piece, cut between words if possible."""
        codes, start = memoryview(sentence).cast("I"), 0
        while len(codes) - start > self._room:
            ends = range(start + self._room, start, -1)
            end = next((e for e in ends if codes[e] & (IN_WORD | STARTS_WORD) != IN_WORD), ends[0])
            yield sentence[4 * start : 4 * end]
            start = end
        yield sentence[4 * start :]

    def __call__(self, documents: list[str]) -> tuple[np.ndarray, np.ndarray, int]:
        """The codes, a record for each sentence, and how many sentences held no word."""
        coded = []
        for document in documents:
            for sentence in self._split(_LONG_RUN.sub(_spaced, document)):
                if runs := sentence.split():
                    whole = self._first[runs[0]] + b"".join(map(self._later.__getitem__, runs[1:]))
                    coded += [self._cls + piece + self._sep for piece in self._within_length(whole)]
        codes = np.frombuffer(b"".join(coded), np.uint32)
        records = np.zeros(len(coded), SENTENCE)
        if not coded:
            return codes, records, 0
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
        return codes[np.repeat(worded, lengths)], records[worded], int((~worded).sum())
