"""The memory-mapped token store: found in the cache by what went into it, or else built."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from filelock import FileLock

from ..atomic import write_json
from ..errors import UserError
from ..settings import Settings
from .draws import Purpose, generator, permuted
from .files import Reading
from .lexicon import load_lexicon
from .prepare import write_store
from .ragged import Ragged, spans
from .sentences import PUNKT, SENTENCE, Recipe
from .sources import find_source
from .tokenizer import Tokenizer

STORE_VERSION = 1  # Part of a store's key: raise it when the same input would be coded differently.


@dataclass(frozen=True)
class Corpus:
    codes: np.ndarray
    records: np.ndarray  # of SENTENCE
    name: str
    digest: str
    lexicon_digest: str

    def __len__(self) -> int:
        return len(self.records)

    def inputs(self) -> dict[str, tuple[str, str]]:
        """What a resumed run must find unchanged."""
        return {"corpus": (self.name, self.digest), "lexicon": ("--lexicon", self.lexicon_digest)}

    def take(self, rows: np.ndarray) -> Ragged:
        records = self.records[rows]
        lengths = records["length"].astype(np.int64)
        return Ragged(lengths, {"codes": self.codes[spans(records["start"], lengths)]})

    def _shuffled(self, start: int, count: int, seed: int) -> np.ndarray:
        places = np.arange(start, min(start + count, len(self)))
        return permuted(places, len(self), generator(seed, 0, Purpose.SAMPLE))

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


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sentiwsp")
    return Path(os.environ.get("SENTIWSP_CACHE") or default)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _is_whole(folder: Path) -> bool:
    try:
        facts = json.loads((folder / "store.json").read_text(encoding="utf-8"))
        sizes = [(folder / name).stat().st_size for name in ("codes.bin", "sentences.bin")]
    except (FileNotFoundError, ValueError):
        return False
    return sizes == [4 * facts["tokens"], SENTENCE.itemsize * facts["sentences"]]


def open_corpus(settings: Settings, tokenizer: Tokenizer, note: Callable[[str], None]) -> Corpus:
    remarks: list[str] = []
    source = find_source(settings, Reading.of(settings, remarks.append))
    lexicon = load_lexicon(settings.lexicon, note)
    split = not (source.rows_are_sentences or settings.pack)
    lexicon_digest = _digest(sorted(lexicon))
    how = [
        settings.max_length,
        settings.pack,
        source.rows_are_sentences,
        split and PUNKT.read_text("utf-8"),
    ]
    key = _digest([STORE_VERSION, source.fingerprint, tokenizer.digest(), lexicon_digest, how])
    folder, before_reading = cache_folder() / key, len(remarks)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):  # Other ranks and other runs wait here, then reuse the store.
        reused = _is_whole(folder)
        if not reused:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(mode=0o700)  # Tokens give the text away.
            try:
                facts = write_store(
                    source, Recipe(tokenizer, lexicon, settings.max_length, split), folder
                )
                if not facts["sentences"]:
                    raise UserError(
                        f"{source.name} is empty: it holds no sentence with a word in it."
                    )
                write_json(folder / "store.json", facts | {"remarks": remarks[before_reading:]})
            except BaseException:
                shutil.rmtree(folder)
                raise
    facts = json.loads((folder / "store.json").read_text(encoding="utf-8"))
    for remark in remarks[:before_reading] + facts["remarks"]:
        note(remark)
    wordless = f" ({facts['wordless']:,} more had no word)" if facts["wordless"] else ""
    note(
        f"data: {source.name}, {facts['sentences']:,} {'blocks' if settings.pack else 'sentences'}"
        f"{wordless}, {facts['tokens']:,} tokens, {'reused from' if reused else 'tokenised into'} {folder}"
    )
    codes = np.asarray(np.memmap(folder / "codes.bin", np.uint32, "r"))
    records = np.asarray(np.memmap(folder / "sentences.bin", SENTENCE, "r"))
    return Corpus(codes, records, source.name, facts["digest"], lexicon_digest)
