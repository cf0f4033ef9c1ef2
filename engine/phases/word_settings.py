"""The word phase's settings, defaults and checks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..config.presets import capped_steps
from ..config.settings import DataFacts, ModelFacts, Say, Work
from ..config.spec import AUTO, setting
from .pretraining_settings import PretrainingSettings

if TYPE_CHECKING:
    from ..models.pretrained import Pretrained
    from ..runtime.backend import Backend
    from ..runtime.phase import Phase


_BASE_LAYERS, _BASE_WIDTH = 12, 768


@dataclass(frozen=True)
class WordSettings(PretrainingSettings):
    phase = "word"
    title = "Encoder with word-level sentiment pre-training"
    exports = ("model", "generator")

    generator: str | None = setting(
        None,
        "a masked language model with the same vocabulary (the one that goes with --model)",
        source=True,
    )
    generator_layers: int = setting(
        AUTO,
        "where --model is its own generator, how many of its layers that keeps, or 0 for all (a "
        "third of a model of base size or larger, and otherwise all)",
        earlier=0,
    )
    mask_share: float = setting(0.15, "the share of all words that is chosen at random", high=1)
    p_w: float = setting(
        0.5, "the share of sentiment words that the choice is topped up to", high=1
    )
    rtd_weight: float = setting(50.0, "the weight of the detection loss")
    head_steps: int = setting(0, "the first steps, in which detection trains only its own head")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.mask_share == self.p_w == 0:
            yield "--mask-share and --p-w are both 0, so nothing would be masked."
        if self.start.from_scratch and self.generator:
            yield "--from-scratch takes its shapes from --preset. Leave out --generator."
        if self.generator_layers and self.generator not in (None, self.start.model):
            yield "--generator-layers is for a model that is its own generator. Leave out --generator."

    def model_defaults(self, model: ModelFacts) -> dict[str, Any]:
        large = model.layers >= _BASE_LAYERS and model.width >= _BASE_WIDTH
        return super().model_defaults(model) | {
            "generator_layers": model.layers // 3 if large and not self.generator else 0,
            "batch_size": self.preset.word_batch,
            "lr": self.preset.word_lr,
            "warmup": 0.075,
        }

    def data_defaults(self, data: DataFacts) -> dict[str, Any]:
        return {"steps": capped_steps(self.preset.word_steps, data.size, self.training.batch_size)}

    def work(self, data: DataFacts, pretrained: bool) -> Work:
        tokens, step = super().work(data, pretrained)
        return Work(2 * tokens, 2 * step)  # The generator may be as large as the model.

    def build(self, source: Pretrained, data: Any, backend: Backend, say: Say) -> Phase:
        from .word import WordPhase

        return WordPhase(self, source, data, backend, say)
