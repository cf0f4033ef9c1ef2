"""The rules by which files become examples and tokens.

A resume must find the data that its run began with. So `run.json` names the rules by number, and a
change that would give other data from the same files adds new rules here and keeps the old ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..config.topics import LabelledData
from . import version1, version2
from .corpus.lexicon import load_lexicon
from .corpus.sentences import SentenceCoder
from .files.opening import Reading
from .files.tables import Table
from .labelled.splits import Splits, load_splits


@dataclass(frozen=True)
class Rules:
    """The defaults are today's rules. Where a field is None, its caller holds today's way."""

    number: int
    load_splits: Callable[[LabelledData, Reading], Splits] = load_splits
    load_lexicon: Callable[[Sequence[str] | None, Callable[[str], None]], frozenset[str]] = (
        load_lexicon
    )
    coder: type[SentenceCoder] = SentenceCoder
    holds_out: bool = True  # Whether validation and test texts are kept out of the corpus.
    samples_fairly: bool = True  # Otherwise a Hub dataset is sampled by its own `shuffle`.
    texts: Callable[[Table, Reading], Iterator[str]] | None = None  # A table's corpus text.
    corpus_files: Callable[[Path], list[Path]] | None = None  # Those of a folder, with no splits.
    read_table: Callable[[Path, Reading], Table] | None = None  # For those files.
    digested_files: Callable[[list[Path]], list[Path]] = list  # Given a model's weight files.
    fixed_length: int | None = None  # For a model whose length would follow the data.
    # Whether fine-tuning allows for chance in a small validation set, and has a control.
    guards_few_labels: bool = True


def _splits_of_classes(data: LabelledData, reading: Reading) -> Splits:
    return load_splits(replace(data, problem="single-label"), reading, always_by_label=True)


def _splits_without_folds(data: LabelledData, reading: Reading) -> Splits:
    return _splits_of_classes(replace(data, folds=0), reading)


RULES = {
    1: Rules(
        1,
        load_splits=version1.load_splits,
        load_lexicon=version1.load_lexicon,
        coder=version1.Coder,
        holds_out=False,
        samples_fairly=False,
        texts=version1.texts,
        corpus_files=version1.data_files,
        read_table=version1.read_table,
        digested_files=version1.weight_files,
        fixed_length=48,
        guards_few_labels=False,
    ),
    2: Rules(2, _splits_without_folds, coder=version2.Coder, guards_few_labels=False),
    3: Rules(3, _splits_without_folds, guards_few_labels=False),
    4: Rules(4, _splits_of_classes),
    5: Rules(5),
}
