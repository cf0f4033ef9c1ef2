"""The sentence phase's settings, defaults and checks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ..config.presets import capped_steps
from ..config.settings import DataFacts, ModelFacts, Say, Work
from ..config.spec import AUTO, setting
from .pretraining_settings import PretrainingSettings

if TYPE_CHECKING:
    from ..data.tokenizer import Tokenizer
    from ..models.pretrained import Pretrained
    from ..runtime.backend import Backend
    from ..runtime.phase import Phase

_LONGEST_WINDOW = 2000  # steps


@dataclass(frozen=True)
class SentenceSettings(PretrainingSettings):
    phase = "sentence"
    title = "Encoder with sentence-level sentiment pre-training"
    sentences_read = 8

    inbatch_steps: int = setting(AUTO, "the number of warm-up updates with in-batch negatives")
    refresh_every: int = setting(
        AUTO, "the steps in one window of hard negatives", low=1, kept=True
    )
    top_k: int = setting(100, "the neighbours that negatives are drawn from", low=1, high=2047)
    negatives: int = setting(7, "hard negatives for each query", low=1, high=2047)
    sentiment_share: tuple[float, float] = setting(
        (0.2, 1.0), "the lowest and the highest share of sentiment words in a sentence", high=1
    )
    p_s: float = setting(0.7, "the share of sentiment words that a query masks", high=1)
    loss: Literal["nll", "triplet", "pairwise"] = setting(
        "nll", "the loss with hard negatives; pairwise is the paper's Eq. 5"
    )
    similarity: Literal["cosine", "dot"] = setting("cosine", "how two embeddings are compared")
    temperature: float = setting(
        AUTO, "the temperature of the nll loss (0.05; dot product: 1)", positive=True
    )
    margin: float = setting(0.2, "the margin of the triplet loss")
    search: Literal["auto", "faiss", "torch"] = setting(
        "auto",
        "how to find neighbours; auto takes FAISS if it is installed for the device",
        free=True,
    )
    index: str | None = setting(None, "a FAISS factory string such as IVF4096,Flat (exact search)")
    nprobe: int = setting(32, "the lists that an IVF index searches", low=1, high=2048)
    no_overlap: bool = setting(False, "stop training while the negatives are refreshed", free=True)

    def trains_without_steps(self) -> bool:
        return self.inbatch_steps != 0

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        low, high = self.sentiment_share
        if self.training.steps != 0 and self.negatives > self.top_k:
            yield (
                f"--negatives is {self.negatives}, above --top-k {self.top_k}. Lower the first or "
                "raise the second."
            )
        if low > high:
            yield f"--sentiment-share {low} {high} is empty. Give the lower share first."
        if self.training.batch_size == 1 and self.inbatch_steps != 0:
            yield "--batch-size is 1, which leaves the warm-up no negatives."
        if self.loss == "pairwise" and self.similarity == "dot":
            yield "--loss pairwise needs --similarity cosine."
        if self.index and self.search == "torch":
            yield "--index needs FAISS. Leave out --search torch."

    def model_defaults(self, model: ModelFacts) -> dict[str, Any]:
        return super().model_defaults(model) | {
            "batch_size": self.preset.sentence_batch,
            "lr": self.preset.sentence_lr,
            "max_sentences": 500_000,
            "temperature": self.preset.temperature if self.similarity == "cosine" else 1.0,
        }

    def read_data(self, tokenizer: Tokenizer, say: Say) -> tuple[Any, DataFacts]:
        from .pairs import opinionated_corpus

        corpus = opinionated_corpus(self, tokenizer, say)
        return corpus, DataFacts(len(corpus))

    def data_defaults(self, data: DataFacts) -> dict[str, Any]:
        preset, steps = self.preset, self.training.steps
        total = preset.inbatch_steps + preset.hard_steps
        share = capped_steps(total, data.size, self.training.batch_size) / total
        if steps is None:
            steps = max(round(preset.hard_steps * share), 1)
        return {
            "inbatch_steps": round(preset.inbatch_steps * share),
            "steps": steps,
            "refresh_every": min(max(math.ceil(steps / preset.windows), 1), _LONGEST_WINDOW),
        }

    def work(self, data: DataFacts, pretrained: bool) -> Work:
        (_, texts), hard = super().work(data, pretrained), self.training.steps
        step = texts * (2 + self.negatives * bool(hard))
        refreshes = max(math.ceil(hard / self.refresh_every) - 1, bool(hard))
        read = refreshes * data.size * data.mean_length + hard * texts
        return Work(self.inbatch_steps * 2 * texts + hard * step + read / 3, step)

    def build(self, source: Pretrained, data: Any, backend: Backend, say: Say) -> Phase:
        from .sentence import SentencePhase

        return SentencePhase(self, source, data, backend, say)
