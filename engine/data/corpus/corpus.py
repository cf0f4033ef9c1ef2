"""A run's pre-training sentences, memory-mapped from the token store that their inputs lead to."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from ...checksums import digest, of_files
from ...errors import UserError
from ..draws import Purpose, permuted, random_stream
from ..files import hub
from ..fit import lexicon_misfit, vocabulary_misfit
from ..ragged import Ragged, spans
from ..tokenizer import Tokenizer
from . import store
from .prepare import write_store
from .sentences import PUNKT, SENTENCE, Recipe, SentenceCoder
from .sources import CorpusRequest, Source, fair_sample, find_source

STORE_VERSION = 2  # Part of a store's key: raise it when the same input would be coded differently.


class Labeller(Protocol):
    """Gives whole rows their targets, which the store keeps beside their tokens."""

    @property
    def name(self) -> str: ...

    @property
    def key(self) -> str:
        """It changes whenever the targets of the same rows would."""

    def __call__(
        self, texts: list[str], source: str, note: Callable[[str], None]
    ) -> tuple[list[str], np.ndarray]:
        """The texts that have a target, and those targets [texts, labels]."""


class Marks(NamedTuple):
    """A lexicon that says more of a word than that it is in it, and the coder that reads it."""

    words: Mapping[str, int]
    coder: type[SentenceCoder]


@dataclass(frozen=True)
class Corpus:
    codes: np.ndarray
    records: np.ndarray  # of SENTENCE
    name: str
    digest: str
    lexicon_digest: str
    misfits: list[str]  # Why the vocabulary or the lexicon does not suit the text.
    for_aspects: bool = False  # Whether the command's labelled data has aspects.
    targets: np.ndarray | None = None  # [sentences, labels], from a labeller.
    labeller: tuple[str, str] | None = None  # Its name and its digest.

    def __len__(self) -> int:
        return len(self.records)

    def inputs(self) -> dict[str, tuple[str, str]]:
        """What a resumed run must find unchanged."""
        inputs = {"corpus": (self.name, self.digest), "lexicon": ("--lexicon", self.lexicon_digest)}
        return inputs | ({"signal": self.labeller} if self.labeller else {})

    def take(self, rows: np.ndarray) -> Ragged:
        records = self.records[rows]
        lengths = records["length"].astype(np.int64)
        return Ragged(lengths, {"codes": self.codes[spans(records["start"], lengths)]})

    def _shuffled(self, start: int, count: int, seed: int) -> np.ndarray:
        places = np.arange(start, min(start + count, len(self)))
        return permuted(places, len(self), random_stream(seed, 0, Purpose.SAMPLE))

    def sample(self, count: int | None, seed: int) -> Corpus:
        if count is None or count >= len(self):
            return self
        return replace(self, records=self.records[np.sort(self._shuffled(0, count, seed))])

    def opinionated(self, share: Sequence[float], count: int, seed: int) -> Corpus:
        """Up to `count` distinct sentences whose share of sentiment words is within `share`."""
        kept = self.records[:0]
        for start in range(0, len(self), 2**20):
            records = self.records[self._shuffled(start, 2**20, seed)]
            shares = records["sentiment"] / records["words"]
            kept = np.concatenate(
                [kept, records[(shares > 0) & (shares >= share[0]) & (shares <= share[1])]]
            )
            kept = kept[np.sort(np.unique(kept["hash"], return_index=True)[1])[:count]]
            if len(kept) == count:
                break
        return replace(self, records=kept[np.argsort(kept["start"])])


def _revision(name: str, key: str, note: Callable[[str], None]) -> str:
    """A cluster's nodes often have no internet, but share a cache with a machine that has."""
    try:
        return hub.revision(name)
    except UserError:
        if (built := store.newest_revision(key)) is None:
            raise
    note(f"{name}: the Hub can't be reached, so the store of its revision {built[:12]} is used")
    return built


def _labelled(
    source: Source, request: CorpusRequest, labeller: Labeller, note: Callable[[str], None]
) -> tuple[Source, np.ndarray | None]:
    """Labelling is slow, so the rows are sampled before it."""
    texts = fair_sample(source.documents(), request, request.sentences_wanted or sys.maxsize)
    texts, targets = labeller(texts, source.name, note) if texts else (texts, None)
    return replace(source, documents=lambda: iter(texts), stop_after=None), targets


def open_corpus(
    request: CorpusRequest,
    tokenizer: Tokenizer,
    note: Callable[[str], None],
    labeller: Labeller | None = None,
    marks: Marks | None = None,
) -> Corpus:
    """With a `labeller` no lexicon is used, and `marks` take the place of the request's."""
    options, rules = request.options, request.rules
    remarks: list[str] = []  # Those made while reading are stored, to be repeated on reuse.
    source = find_source(request, remarks.append)
    for remark in remarks:
        note(remark)
    remarks.clear()
    lexicon: Collection[str] = marks.words if marks else frozenset()
    if not (marks or labeller):
        lexicon = rules.load_lexicon(options.lexicon, note)
    split = not (source.rows_are_sentences or options.pack)
    recipe = Recipe(tokenizer, lexicon, request.max_length, split)

    def write(folder: Path) -> store.Facts:
        if not tokenizer.splits_at_spaces:
            note(
                "the tokenizer has tokens that span a space, so whole sentences are tokenised, which is slower"
            )
        rows, targets = source, None
        if labeller:
            rows, targets = _labelled(source, request, labeller, remarks.append)
        facts = write_store(rows, recipe, folder, marks.coder if marks else rules.coder, targets)
        if not facts["sentences"]:
            causes = [*remarks, vocabulary_misfit(facts["unknown"], facts["seen"])]
            empty = f"{source.name} is empty: it holds no sentence with a word in it"
            raise UserError("; ".join([empty, *filter(None, causes)]).rstrip(".") + ".")
        return facts | {"remarks": remarks}

    lexicon_digest = digest(sorted(marks.words.items()) if marks else sorted(lexicon))
    punkt = split and PUNKT.read_text("utf-8")
    how = [request.max_length, options.pack, source.rows_are_sentences, punkt]
    if tokenizer.cls_last:  # The tokenizer's digest leaves out how it frames a text.
        how.append("[CLS] last")
    if labeller:
        how.append(digest([labeller.key, request.sentences_wanted, request.seed]))
    key = digest(
        [STORE_VERSION, rules.number, source.fingerprint, tokenizer.digest(), lexicon_digest, how]
    )
    if source.on_hub:
        key += "-" + _revision(source.name, key, note)
    folder, facts, reused = store.open_store(key, write, note)
    for remark in facts["remarks"]:
        note(remark)
    wordless = f" ({facts['wordless']:,} more had no word)" if facts["wordless"] else ""
    note(
        f"data: {source.name}, {facts['sentences']:,} {'blocks' if options.pack else 'sentences'}"
        f"{wordless}, {facts['tokens']:,} tokens, {'reused from' if reused else 'tokenised into'} {folder}"
    )
    misfits = [vocabulary_misfit(facts["unknown"], facts["seen"])]
    if not labeller:
        counts = facts["sentiment"], facts["words"]
        misfits.append(lexicon_misfit(*counts, bundled=not options.lexicon, signed=bool(marks)))
    corpus = Corpus(
        np.asarray(np.memmap(folder / "codes.bin", np.uint32, "r")),
        np.asarray(np.memmap(folder / "sentences.bin", SENTENCE, "r")),
        source.name,
        facts["digest"],
        lexicon_digest,
        list(filter(None, misfits)),
        source.for_aspects,
    )
    if not labeller:
        return corpus
    targets = np.fromfile(folder / "targets.bin", np.float32).reshape(len(corpus), -1)
    # A teacher's scores differ by rounding from one device to another, so a resume goes by its key.
    given = of_files([folder / "targets.bin"]) if request.rating_column else labeller.key
    return replace(corpus, targets=targets, labeller=(labeller.name, given))
