"""The polarity phase's settings, defaults and checks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config.presets import capped_steps
from ..config.settings import DataFacts, ModelFacts, Say
from ..config.spec import setting
from .pretraining_settings import PretrainingSettings

if TYPE_CHECKING:
    from ..data.corpus.sources import CorpusRequest
    from ..data.tokenizer import Tokenizer
    from ..models.pretrained import Pretrained
    from ..runtime.backend import Backend
    from ..runtime.phase import Phase

_LEXICON_STEPS, _SUPERVISED_STEPS = 600, 2400  # Ratings and teachers have more to teach.
_LONG_TEXT = 100  # tokens. Longer texts get fewer steps, so that a run reads about as much.
_LENGTH, _MOST_ROWS = 512, 200_000


@dataclass(frozen=True)
class PolaritySettings(PretrainingSettings):
    phase = "polarity"
    title = "Sentiment classifier from polarity pre-training"

    rating_column: str | None = setting(
        None, "learn from this column of stars or thumbs, on any scale", source=True, or_number=True
    )
    teacher: str | None = setting(
        None, "learn from the scores of this classifier: a Hugging Face id or a folder", source=True
    )
    polarity_mask: float = setting(
        0.3,
        "the share of the lexicon's words that is chosen for masking, so that their context must "
        "carry the polarity; of other words, it is a third of that",
        high=1,
    )

    @property
    def supervised(self) -> bool:
        return bool(self.rating_column or self.teacher)

    @property
    def needs_fixed_validation(self) -> bool:
        data, train = self.corpus.data, (self.last_phase or self).labelled.train
        on_training_text = not data or bool(train and Path(data).resolve() == Path(train).resolve())
        return self.supervised and on_training_text

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.rating_column and self.teacher:
            yield "--rating-column and --teacher both give the polarity. Give one."
        if self.rating_column and not (self.corpus.data or self.labelled.train):
            yield "--rating-column names a column of --data or --train. Give one of those."

    def reason_to_skip(self) -> str | None:
        from ..data.polarity.signed_lexicon import NoScores, load_scores

        try:
            if self.corpus.lexicon and not self.supervised:
                load_scores(self.corpus.lexicon, lambda _: None)
        except NoScores as reason:
            return str(reason)
        return None

    def model_defaults(self, model: ModelFacts) -> dict[str, Any]:
        return super().model_defaults(model) | {
            "batch_size": 32,
            "lr": self.preset.polarity_lr,
            "warmup": 0.1,
            "max_length": min(_LENGTH, model.max_length),
            "max_sentences": _MOST_ROWS if self.supervised else None,
        }

    def corpus_request(self) -> CorpusRequest:
        """A rating, or a label, is about a whole text, so rows are neither split nor joined."""
        data = self.corpus.data or (self.labelled.train if self.rating_column else None)
        return replace(
            super().corpus_request(),
            options=replace(self.corpus, data=data, no_split=True, pack=False),
            rating_column=self.rating_column,
            learns_labels=self.supervised,
        )

    def read_data(self, tokenizer: Tokenizer, say: Say) -> tuple[Any, DataFacts]:
        from .polarity_signal import read_signal

        signal = read_signal(self, tokenizer, say)
        corpus = signal.corpus
        return signal, DataFacts(len(corpus), mean_length=float(corpus.records["length"].mean()))

    def data_defaults(self, data: DataFacts) -> dict[str, Any]:
        most = _SUPERVISED_STEPS if self.supervised else _LEXICON_STEPS
        steps = max(capped_steps(most, data.size, self.training.batch_size), _LEXICON_STEPS // 2)
        return {"steps": round(steps * min(_LONG_TEXT / data.mean_length, 1))}

    def build(self, source: Pretrained, data: Any, backend: Backend, say: Say) -> Phase:
        from .polarity import PolarityPhase

        return PolarityPhase(self, source, data, backend, say)
