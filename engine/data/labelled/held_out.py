"""The line between training text and held-out text. Every phase draws it through this module."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from ...checksums import sha256_of
from ..draws import Purpose, random_stream

_SENTENCE_END = re.compile(r"(?<=[.!?])(?=\s)|(?<=[。！？\n])")
_TELLING = 30  # characters. A shorter sentence, such as "I loved it.", recurs by chance.


def bare(text: str) -> str:
    """Two texts are the same if they differ only in letter case, character width or spacing."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _key(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=12).digest()


class HeldOut:
    """Validation and test texts, kept as hashes."""

    def __init__(self, texts: Iterable[str] = (), same: Callable[[str], str] = bare) -> None:
        self._same = same
        self._texts: set[bytes] = set()
        self._sentences: set[bytes] = set()
        self.add(texts)

    def add(self, texts: Iterable[str]) -> None:
        for text in texts:
            if whole := self._same(text):
                self._texts.add(_key(whole))
                parts = map(self._same, _SENTENCE_END.split(text))
                self._sentences.update(_key(part) for part in parts if len(part) >= _TELLING)

    def __bool__(self) -> bool:
        return bool(self._texts)

    def __contains__(self, text: str) -> bool:
        return bool(self) and _key(self._same(text)) in self._texts

    def removed_from(self, document: str) -> str:
        """What is safe to pre-train on, where a corpus may join or split the held-out texts."""
        if not self or document in self:
            return "" if self else document
        parts = _SENTENCE_END.split(document)
        kept = [p for p in parts if len(p) < _TELLING or _key(self._same(p)) not in self._sentences]
        return document if len(kept) == len(parts) else "".join(kept).strip()

    def digest(self) -> str:
        return sha256_of(sorted(self._texts))


def validation_rows(
    texts: Sequence[str], labels: Sequence[str], same: Callable[[str], str] = bare
) -> list[bool]:
    """A tenth of each label's texts. Rows with one text stay together, and every label trains.

    The split ignores `--seed`, so that runs with different seeds are compared on the same rows.
    """
    keys = [_key(same(text)) for text in texts]
    by_label: dict[str, dict[bytes, None]] = {}
    for key, label in zip(keys, labels, strict=True):
        by_label.setdefault(label, {})[key] = None
    placed = {next(iter(group)) for group in by_label.values()}  # These stay in training.
    held: set[bytes] = set()
    draws = random_stream(0, 0, Purpose.SPLIT)
    for group in by_label.values():
        free = [key for key in group if key not in placed]
        held.update(free[i] for i in draws.permutation(len(free))[: max(round(len(free) / 10), 1)])
        placed.update(free)
    return [key in held for key in keys]


def fold_numbers(texts: Sequence[str], labels: Sequence[str], folds: int) -> list[int]:
    """Deals each label's texts out in turn. Rows with one text stay together, whatever the seed."""
    keys = [_key(bare(text)) for text in texts]
    label_of = dict(zip(keys, labels, strict=True))
    distinct = list(label_of)
    shuffled = (distinct[i] for i in random_stream(0, 0, Purpose.SPLIT).permutation(len(distinct)))
    fold_of = {key: n % folds for n, key in enumerate(sorted(shuffled, key=label_of.__getitem__))}
    return [fold_of[key] for key in keys]
