"""Fine-tuning's settings, defaults and checks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ..config.settings import DataFacts, ModelFacts, Say, Settings
from ..config.spec import AUTO, setting

if TYPE_CHECKING:
    from ..data.tokenizer import Tokenizer
    from ..models.pretrained import Pretrained
    from ..runtime.backend import Backend
    from ..runtime.phase import Phase


@dataclass(frozen=True)
class FinetuneSettings(Settings):
    phase = "finetune"
    title = "Text classifier"

    epochs: int = setting(AUTO, "passes over the training data (4; aspects: 8; Bi-LSTM: 10)", low=1)
    problem: Literal["auto", "single-label", "multi-label", "regression"] = setting(
        "auto", "what the labels are; only single-label can be trained so far", free=True
    )
    layer_decay: float = setting(
        1.0, "each layer's learning rate as a share of the next one's", positive=True, high=1
    )

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.training.steps and self.epochs:
            yield "--steps and --epochs both set the length of fine-tuning. Give one."

    def with_defaults(self, **defaults: Any) -> FinetuneSettings:
        if self.training.steps:  # They set the length, so the epochs stay open.
            defaults.pop("epochs", None)
        return super().with_defaults(**defaults)

    def model_defaults(self, model: ModelFacts) -> dict[str, Any]:
        from ..data.rules import RULES

        return {
            "batch_size": 32,
            # A Bi-LSTM has no preset.
            "lr": self.preset.finetune_lr if self.start.preset else None,
            "warmup": 0.1,
            "max_length": model.usual_length or RULES[self.data_rules].fixed_length,
        }

    def read_data(self, tokenizer: Tokenizer, say: Say) -> tuple[Any, DataFacts]:
        from ..data.files.opening import Reading
        from ..data.rules import RULES

        reading = Reading.of(self.files, say)
        splits = RULES[self.data_rules].load_splits(self.labelled, reading, self.problem)
        say(f"data: {splits.describe()}")
        length = None if self.training.max_length else splits.usual_length(tokenizer)
        return splits, DataFacts(len(splits.train), splits.has_aspects, length)

    def data_defaults(self, data: DataFacts) -> dict[str, Any]:
        return {"epochs": 8 if data.has_aspects else 4, "max_length": data.usual_length}

    def build(self, source: Pretrained, data: Any, backend: Backend, say: Say) -> Phase:
        from .finetune import FinetunePhase

        return FinetunePhase(self, source, data, backend, say)
