"""A family is a kind of model: how to read its config, build its modules and store their weights."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from ..data.tokenizer import Tokenizer
from .backbone import Backbone
from .config import Config
from .heads import Classifier, VocabularyHead
from .weights import Weights

# What is exported together. The keys are "encoder", and perhaps "generator" or "classifier", a head.
Parts = Mapping[str, nn.Module]


class Family(ABC):
    """An instance goes with one checkpoint's config.

    The methods that build a module fill it from `weights`, and start what those lack from `seed`.
    """

    model_types: ClassVar[tuple[str, ...]] = ()  # The values of "model_type" that it stands for.
    path: str  # How the model runs, as a run says it.
    pretrains = True
    cuda_graphs = True
    has_bf16 = True
    reads_token_types = True
    in_transformers = True  # Whether `transformers` can load its exports.
    stores_detection_head = False  # Otherwise that head goes in a file of its own.
    predicts_in_fp32 = False
    adam_eps = 1e-6
    defaults: ClassVar[Mapping[str, Any]] = {}  # Settings that win over the preset's.
    usual_epochs: int | None = None  # For fine-tuning, if it needs more than an encoder does.

    width: int
    layers: int
    vocabulary: int
    embedding: int
    positions: int
    max_length: int  # The most tokens that it can read.
    usual_length: int | None  # What texts are cut to by default. With None, that follows the data.

    def __init__(self, config: Config) -> None:
        self.config = config

    @classmethod
    def unsupported(cls, config: Config) -> str | None:
        """What in the config this family's code can't compute, if there is anything."""
        return None

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:  # noqa: B027
        """It is given the checkpoint's tokenizer before it builds anything."""

    def tidy(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """A file's tensors under the names that the other methods know, without tied copies."""
        return stored

    @abstractmethod
    def backbone(self, site: int = 0) -> Backbone:
        """A backbone whose weights are not set yet. `site` is its first dropout site."""

    @abstractmethod
    def encoder(self, weights: Weights, seed: int, site: int = 0) -> Backbone:
        """The backbone, with its weights."""

    def has_generator(self, weights: Weights) -> bool:
        """Whether the weights include a masked-language head."""
        return False

    def generator(self, weights: Weights, seed: int, site: int) -> tuple[Backbone, VocabularyHead]:
        """A backbone with its masked-language head."""
        raise NotImplementedError

    @abstractmethod
    def classifier(
        self, weights: Weights, outputs: int, seed: int, whole: bool = False
    ) -> Classifier:
        """The classifier that `transformers` would build, with a new output layer.

        If it must be `whole`, none of the other layers may be missing.
        """

    @abstractmethod
    def output_layer_name(self) -> str:
        """What a checkpoint calls a classifier's output layer, without ".weight"."""

    @abstractmethod
    def stored(
        self, parts: Parts, untouched: dict[str, Tensor]
    ) -> tuple[dict[str, Tensor], str | None]:
        """The tensors of an export, and the class that loads them if that has changed."""
