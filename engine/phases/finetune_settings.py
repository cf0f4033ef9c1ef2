"""Fine-tuning's settings, defaults and checks."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from ..config.settings import DataFacts, ModelFacts, Say, Settings, Work, rough_length
from ..config.spec import AUTO, setting
from ..config.topics import FEW_LABELS
from ..errors import UserError

if TYPE_CHECKING:
    from ..data.labelled.splits import Splits
    from ..data.tokenizer import Tokenizer
    from ..models.pretrained import Pretrained
    from ..runtime.backend import Backend
    from ..runtime.phase import Phase

# Default epochs give at least this many updates. A model that knows polarity has less to learn.
_LEAST_STEPS, _LEAST_STEPS_AFTER_POLARITY = 200, 100
_LR_SHARE_AFTER_POLARITY = 1 / 3  # With few labels. A higher rate forgets more than it learns.


@dataclass(frozen=True)
class FinetuneSettings(Settings):
    phase = "finetune"
    title = "Text classifier"

    epochs: int = setting(
        AUTO,
        "passes over the training data (4; aspects: 8; Bi-LSTM: 10; and enough for 200 updates)",
        low=1,
    )
    class_weights: Literal["auto", "balanced", "none"] = setting(
        AUTO,
        "whether each class counts the same in the loss (auto: if one has four times the rows of "
        "another; multi-label: partly)",
        earlier="none",
    )
    select_by: Literal["accuracy", "macro_f1", "micro_f1", "mae", "rmse", "spearman"] = setting(
        AUTO,
        "the validation metric that chooses the epoch (accuracy; imbalanced or multi-label: "
        "macro_f1; regression: mae)",
        earlier="accuracy",
    )
    layer_decay: float = setting(
        1.0, "each layer's learning rate as a share of the next one's", positive=True, high=1
    )
    no_comparison: bool = setting(
        False,
        "after pre-training, skip the second fine-tune that shows whether it helped",
        free=True,
    )
    no_calibration: bool = setting(
        AUTO, "leave the scores as training made them, which is usually too sure", earlier=True
    )

    @property
    def wants_control(self) -> bool:
        from ..data.rules import RULES

        return RULES[self.data_rules].guards_few_labels and not (
            self.no_comparison or self.is_control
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
            "warmup": 0.1,
            "max_length": model.usual_length or RULES[self.data_rules].fixed_length,
        }

    def _splits(self, say: Say) -> Splits:
        from ..data.files.opening import Reading
        from ..data.rules import RULES

        reading = Reading.of(self.files, say)
        splits = RULES[self.data_rules].load_splits(self.labelled, reading)
        if not splits.scored():
            raise UserError("--folds 1 skips validation, so nothing would be scored. Pass --test.")
        self._check_fits(splits.problem)
        return splits

    def _check_fits(self, problem: str) -> None:
        from ..tasks import TASKS

        metrics = TASKS[problem].headline
        if self.select_by not in (None, *metrics):
            raise UserError(
                f"--select-by {self.select_by} does not measure a {problem} problem. Choose from "
                f"{', '.join(metrics)}, or pass another --problem."
            )
        if problem == "regression" and self.class_weights == "balanced":
            raise UserError(
                "--class-weights is for classes, and this is a regression. Leave it out."
            )

    def survey(self) -> DataFacts:
        splits = self._splits(lambda _: None)
        return DataFacts(
            len(splits.train),
            splits.has_aspects,
            mean_length=rough_length([example.text for example in splits.train]),
            scored=sum(map(len, splits.scored().values())),
            folds=len(splits.fold_rows()),
            problem=splits.problem,
        )

    def work(self, data: DataFacts, pretrained: bool) -> Work:
        training, length = self.training, min(data.mean_length, self.training.max_length)
        rows = training.steps * training.batch_size if training.steps else self.epochs * data.size
        # The folds together train on as many rows as all but one of them would by itself.
        tokens = length * (rows * max(data.folds, 1) + data.scored)
        runs = 2 if pretrained and self.wants_control else 1
        return Work(runs * tokens, length * min(training.batch_size, data.size))

    def read_data(self, tokenizer: Tokenizer, say: Say) -> tuple[Any, DataFacts]:
        from ..tasks.single_label import is_imbalanced

        splits = self._splits(say)
        say(f"data: {splits.describe()}")
        length = None if self.training.max_length else splits.usual_length(tokenizer)
        counts = Counter(example.label for example in splits.train)
        imbalanced = splits.problem == "single-label" and is_imbalanced(counts.values())
        facts = DataFacts(len(splits.train), splits.has_aspects, length)
        return splits, replace(facts, problem=splits.problem, imbalanced=imbalanced)

    def data_defaults(self, data: DataFacts) -> dict[str, Any]:
        from ..tasks import TASKS

        model = self.model_facts
        assert model is not None
        # Several labels a text are seldom steps from bad to good.
        head_start = model.knows_polarity and data.problem != "multi-label"
        least = _LEAST_STEPS_AFTER_POLARITY if head_start else _LEAST_STEPS
        epoch = math.ceil(data.size / self.training.batch_size)
        epochs = max(model.usual_epochs or (8 if data.has_aspects else 4), math.ceil(least / epoch))
        # A Bi-LSTM has no preset, and brings its own rate.
        lr = self.preset.finetune_lr if self.start.preset else None
        if lr and head_start and data.size <= FEW_LABELS:
            lr *= _LR_SHARE_AFTER_POLARITY
        return {
            "epochs": epochs,
            "lr": lr,
            "max_length": data.usual_length,
            "class_weights": "auto",
            "no_calibration": False,
            "select_by": "macro_f1" if data.imbalanced else TASKS[data.problem].headline[0],
        }

    def build(self, source: Pretrained, data: Any, backend: Backend, say: Say) -> Phase:
        from .finetune import FinetunePhase

        return FinetunePhase(self, source, data, backend, say)
