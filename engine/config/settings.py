"""A phase's settings, and the one way from what the user asked for to what a run uses.

A flag wins over a phase's table in the config file, which wins over the file's top level. Together
they make a request, in which some settings are still open. `resolve` fills those in from facts about
the model and the data. Its result is frozen, and everything that trains is built from it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from ..errors import UserError
from .presets import PRESETS, Preset, preset_for_width
from .spec import flat_values, with_values
from .topics import LSTMS, Compute, FileOptions, LabelledData, Logs, Run, Start, Training

if TYPE_CHECKING:
    from ..data.tokenizer import Tokenizer
    from ..models.pretrained import Pretrained
    from ..runtime.backend import Backend
    from ..runtime.phase import Phase

DATA_RULES = 5  # The number of the newest rules in `data/rules.py`.
Say = Callable[[str], None]


@dataclass(frozen=True)
class ModelFacts:
    name: str
    width: int
    layers: int
    max_length: int  # The most tokens that it can read.
    usual_length: int | None  # What fine-tuning cuts texts to. With None, that follows the data.
    pretrains: bool = True
    defaults: Mapping[str, Any] = field(default_factory=dict)  # These win over the preset's.
    knows_polarity: bool = False  # Whether it has the polarity phase's head.
    usual_epochs: int | None = None  # For fine-tuning, if it needs more than an encoder does.


@dataclass(frozen=True)
class DataFacts:
    size: int  # Sentences, or training examples.
    has_aspects: bool = False
    usual_length: int | None = None  # Tokens that hold nearly every text. Only some models ask.
    mean_length: float = 32  # In tokens.
    scored: int = 0  # Validation and test examples.
    folds: int = 0  # Of the cross-validation, if there is one.
    problem: str = "single-label"
    imbalanced: bool = False  # Whether one class is much rarer than another.


class Work(NamedTuple):
    """What a phase costs, in tokens that one encoder trains on. Reading one costs a third of that."""

    tokens: float
    largest_step: float


@dataclass(frozen=True)
class Settings(ABC):
    """What every phase has. A phase adds its own settings, defaults and checks in a subclass.

    A subclass loads torch only inside `build`, so that `--help` and a bad flag are quick.
    """

    phase: ClassVar[str]
    title: ClassVar[str]  # What the model card calls the phase's result.
    exports: ClassVar[tuple[str, ...]] = ("model",)  # The model folders that the phase writes.

    run: Run = Run()
    start: Start = Start()
    labelled: LabelledData = LabelledData()
    files: FileOptions = FileOptions()
    training: Training = Training()
    compute: Compute = Compute()
    logs: Logs = Logs()

    # These follow from the command and from the run's folder, and have no flags.
    data_rules: int = DATA_RULES  # The rules for reading data that the run began with.
    last_phase: Settings | None = None  # No earlier phase may see its held-out texts.
    model_facts: ModelFacts | None = None  # `resolve` fills it in, for `data_defaults`.
    model_is_default: bool = False  # Whether the engine chose the model by the time that it takes.
    optional: bool = False  # Whether it was asked for only by `--phase all`.
    is_control: bool = False  # Whether it shows what another run would be without pre-training.
    resume_command: str = "the same command without --overwrite"

    def changed(self, **values: Any) -> Self:
        """A copy with these settings, by their flat names, whichever topic they are in."""
        return with_values(self, values)

    def with_defaults(self, **defaults: Any) -> Self:
        """A copy with those of the named settings that are still open."""
        now = flat_values(self)
        return with_values(self, {n: v for n, v in defaults.items() if now.get(n) is None})

    def in_force(self) -> dict[str, Any]:
        """The settings that have a value, as JSON and TOML hold them."""
        return {"phase": self.phase} | {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in flat_values(self).items()
            if value is not None and name != "overwrite"
        }

    @property
    def preset(self) -> Preset:
        return PRESETS[self.start.preset]

    @property
    def has_own_data(self) -> bool:
        return bool(self.labelled.train) or self.labelled.task not in (None, "mr")

    def conflicts(self) -> Iterator[str]:
        """A message for each combination of settings that can't work."""
        start, labelled = self.start, self.labelled
        if self.training.steps == 0 and not self.trains_without_steps():
            yield "--steps is 0, so there is nothing to train."
        if labelled.task and (labelled.train or labelled.valid or labelled.test):
            yield "--task brings its own data. Leave out --train, --valid and --test."
        if (labelled.valid or labelled.test) and not labelled.train:
            yield "--valid and --test need --train."
        if start.revision and (start.model in LSTMS or start.from_scratch):
            yield "--revision is for a model on the Hub."
        if start.from_scratch and start.model not in (None, *LSTMS):
            yield "--from-scratch takes its shapes from --preset. Leave out --model."

    def trains_without_steps(self) -> bool:
        """Whether the phase has updates that `--steps` does not count."""
        return False

    def reason_to_skip(self) -> str | None:
        """Why `--phase all` should go on without this phase."""
        return None

    @property
    def needs_fixed_validation(self) -> bool:
        """Whether the phase sees the training rows' labels, so that they can't be cross-validated."""
        return False

    @property
    def wants_control(self) -> bool:
        """Whether a pre-trained model is compared with the one that it started from."""
        return False

    @abstractmethod
    def survey(self) -> DataFacts:
        """Rough facts about the data, to choose a model by. It needs no tokenizer."""

    def work(self, data: DataFacts, pretrained: bool) -> Work:
        """For resolved settings. `pretrained` is whether the command has several phases."""
        step = self.training.batch_size * min(data.mean_length, self.training.max_length)
        return Work(self.training.steps * step, step)

    @abstractmethod
    def model_defaults(self, model: ModelFacts) -> dict[str, Any]:
        """The defaults that follow from the model and the preset."""

    @abstractmethod
    def read_data(self, tokenizer: Tokenizer, say: Say) -> tuple[Any, DataFacts]:
        """The phase's data, and the facts about it. The model's defaults are filled in by now."""

    @abstractmethod
    def data_defaults(self, data: DataFacts) -> dict[str, Any]:
        """The defaults that follow from the data too."""

    @abstractmethod
    def build(self, source: Pretrained, data: Any, backend: Backend, say: Say) -> Phase:
        """The `Phase` that trains the `Pretrained` model `source` on what `read_data` gave."""


def rough_length(texts: Sequence[str]) -> float:
    """The mean number of tokens, for English."""
    return sum(min(len(text), 2000) for text in texts) / max(len(texts), 1) / 4 + 2


def resolve[S: Settings](request: S, model: ModelFacts, data: DataFacts | None = None) -> S:
    """The settings in force. Without `data`, they are just complete enough to read the data."""
    settings = request.changed(model_facts=model).with_defaults(**model.defaults)
    if model.pretrains:  # The presets are for encoders.
        settings = settings.with_defaults(preset=preset_for_width(model.width))
        if settings.start.from_scratch:
            settings = settings.with_defaults(lr=settings.preset.scratch_lr)
    settings = settings.with_defaults(weight_decay=0.01, **settings.model_defaults(model))
    if data is not None:
        settings = settings.with_defaults(**settings.data_defaults(data))
    check_length(settings.training.max_length or 0, model)
    return settings


def check_length(length: int, model: ModelFacts) -> None:
    if length > model.max_length:
        raise UserError(
            f"--max-length is {length}, but {model.name} has {model.max_length} positions."
        )
