"""What the pre-training phases share: a corpus, which holds none of the held-out texts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar

from ..config.settings import DataFacts, ModelFacts, Say, Settings, rough_length
from ..config.topics import LSTMS, CorpusOptions
from ..errors import UserError

if TYPE_CHECKING:
    from ..data.corpus.sources import CorpusRequest
    from ..data.tokenizer import Tokenizer

_LENGTH = 128
_SURVEYED = 50_000  # Rows. No default on a CPU depends on how many more there are.
_SENTENCE = 30  # tokens


@dataclass(frozen=True)
class PretrainingSettings(Settings):
    sentences_read: ClassVar[int] = 1  # For each one that the phase can be expected to keep.

    corpus: CorpusOptions = CorpusOptions()

    @property
    def has_own_data(self) -> bool:
        return bool(self.corpus.data) or super().has_own_data

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.start.model in LSTMS:
            yield f"--model {self.start.model} is only for --phase finetune."

    def model_defaults(self, model: ModelFacts) -> dict[str, Any]:
        if not model.pretrains:
            raise UserError(f"{model.name} can't be pre-trained. It is only for --phase finetune.")
        return {"max_length": min(_LENGTH, model.max_length)}

    def survey(self) -> DataFacts:
        from ..data.corpus.sources import find_source

        source = find_source(self.changed(max_length=_LENGTH).corpus_request(), lambda _: None)
        if source.on_hub:  # Sampling it would read all of it.
            return DataFacts(self.corpus.max_sentences or _SURVEYED)
        texts = [text[:2000] for text in islice(source.documents(), _SURVEYED) if text]
        row = length = rough_length(texts)
        if self.corpus_request().options.pack:
            length = self.training.max_length or _LENGTH
        elif not source.rows_are_sentences:
            length = min(row, _SENTENCE)
        size = max(round(len(texts) * row / length), 1)
        return DataFacts(min(size, self.corpus.max_sentences or size), mean_length=length)

    def read_data(self, tokenizer: Tokenizer, say: Say) -> tuple[Any, DataFacts]:
        from ..data.corpus.corpus import open_corpus

        everything = open_corpus(self.corpus_request(), tokenizer, say)
        corpus = everything.sample(self.corpus.max_sentences, self.run.seed)
        return corpus, DataFacts(len(corpus))

    def corpus_request(self) -> CorpusRequest:
        from ..data.corpus.sources import CorpusRequest
        from ..data.rules import RULES

        last, most = self.last_phase, self.corpus.max_sentences
        return CorpusRequest(
            self.corpus,
            self.labelled,
            self.files,
            self.training.max_length,
            self.run.seed,
            RULES[self.data_rules],
            tested_on=(last.labelled, last.files) if last else None,
            sentences_wanted=most and most * self.sentences_read,
        )
