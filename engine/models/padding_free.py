"""What the families on the padding-free encoder share. Each adds a shape, names and a head."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import ClassVar

from torch import Tensor

from ..config.topics import LONGEST
from ..errors import UserError
from .config import Config
from .encoder import Encoder
from .family import Family, Parts
from .heads import Classifier, ClassifierHead, GeneratorHead, VocabularyHead
from .layers import initialise
from .shape import Shape
from .weights import Weights, stored_weights

# From each of our modules to the stored ones that it joins. In a block's, {} is its number.
ModuleNames = Mapping[str, str | tuple[str, ...]]
_BUFFERS = ("position_ids", "token_type_ids")  # `transformers` makes them again when it loads.
_TASKS = {"generator": "ForMaskedLM", "classifier": "ForSequenceClassification"}


class PaddingFree(Family):
    path = "padding-free"

    architectures: ClassVar[Mapping[str, str]]  # Each model type's class name, without its task.
    prefix: ClassVar[str]  # Of the base model's weights, in a checkpoint that has a head.
    base_modules: ClassVar[tuple[str, ...]]  # How the names of the base model's weights start.
    base_output: ClassVar[str] = "BaseModelOutput"  # The class of what the base model returns.
    encoder_names: ClassVar[ModuleNames]
    block_names: ClassVar[ModuleNames]
    generator_names: ClassVar[ModuleNames]  # "" is the head itself, which holds the bias.
    classifier_names: ClassVar[ModuleNames]
    tied: ClassVar[Mapping[str, str]]  # From each copy of a tied weight to the name that we read.

    def __init_subclass__(cls) -> None:
        cls.model_types = tuple(cls.architectures)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        shape = self.shape = self.read_shape()
        self.width, self.layers, self.positions = shape.hidden, shape.layers, shape.positions
        self.vocabulary, self.embedding = shape.vocabulary, shape.embedding
        self.max_length = self.usual_length = min(shape.positions - shape.first_position, LONGEST)
        self.reads_token_types = shape.types > 0
        if shape.hidden % shape.heads:
            raise UserError(
                f"The config.json of {config.name} gives {shape.heads} heads, which do not divide its width."
            )

    @abstractmethod
    def read_shape(self) -> Shape:
        """The encoder that `self.config` describes."""

    @abstractmethod
    def classifier_head(self, outputs: int) -> ClassifierHead:
        """The head of this family's `ForSequenceClassification`."""

    def generator_head(self) -> VocabularyHead:
        return GeneratorHead(self.width, self.embedding, self.vocabulary, self.shape.eps)

    def stored_modules(self, part: str, module: str) -> tuple[str, ...]:
        table = {"generator": self.generator_names, "classifier": self.classifier_names}.get(
            part, self.encoder_names
        )
        number = ""
        if module.startswith("layers."):
            table, (_, number, module) = self.block_names, module.split(".")
        names = table[module]
        return tuple(name.format(number) for name in ([names] if isinstance(names, str) else names))

    def stored_names(self, part: str, ours: str) -> list[str]:
        """For a weight of the "encoder", or of the "generator" or "classifier" head."""
        module, _, leaf = ours.rpartition(".")
        return [f"{name}.{leaf}" for name in self.stored_modules(part, module)]

    def tidy(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        weights = {}
        for name, tensor in stored.items():
            name = name.removeprefix(f"{self.prefix}.")
            name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
            weights[name.replace("LayerNorm.beta", "LayerNorm.bias")] = tensor
        if self.config.get("tie_word_embeddings", True):
            for copy, name in self.tied.items():  # A file may hold either name, or both.
                if copy in weights:
                    weights.setdefault(name, weights.pop(copy))
        return {name: tensor for name, tensor in weights.items() if not name.endswith(_BUFFERS)}

    def backbone(self, site: int = 0) -> Encoder:
        return Encoder(self.shape, site)

    def encoder(self, weights: Weights, seed: int, site: int = 0) -> Encoder:
        encoder = self.backbone(site)
        if weights.from_scratch:
            initialise(encoder, seed)
        else:
            weights.fill(encoder, partial(self.stored_names, "encoder"))
        return encoder

    def _has(self, weights: Weights, part: str) -> bool:
        return self.stored_names(part, "dense.weight")[0] in weights

    def has_generator(self, weights: Weights) -> bool:
        # ModernBERT's classifier has the same first layer, so the bias tells the two apart.
        return (
            self._has(weights, "generator") and self.stored_names("generator", "bias")[0] in weights
        )

    def generator(self, weights: Weights, seed: int, site: int) -> tuple[Encoder, VocabularyHead]:
        encoder, head = self.encoder(weights, seed, site), self.generator_head()
        encoder.embeddings.words.also_multiplied = True
        if weights.from_scratch:
            initialise(head, seed + 1)
        else:
            weights.fill(head, partial(self.stored_names, "generator"))
        return encoder, head

    def classifier(
        self, weights: Weights, outputs: int, seed: int, whole: bool = False
    ) -> Classifier:
        def before_output(ours: str) -> list[str]:
            return [] if ours.startswith("out.") else self.stored_names("classifier", ours)

        head = self.classifier_head(outputs)
        initialise(head, seed + 1)
        classifier = Classifier(self.encoder(weights, seed), head)
        classifier.loaded_dense = whole or self._has(weights, "classifier")
        if classifier.loaded_dense:
            weights.fill(head, before_output)
        return classifier

    def output_layer_name(self) -> str:
        return self.stored_modules("classifier", "out")[0]

    def task_of(self, parts: Parts, weights: Mapping[str, Tensor]) -> str | None:
        """How the name of the class that loads an export ends, if that has changed."""
        return next((_TASKS[part] for part in parts if part in _TASKS), None)

    def stored(
        self, parts: Parts, untouched: dict[str, Tensor]
    ) -> tuple[dict[str, Tensor], str | None]:
        weights = dict(untouched)
        for part, module in parts.items():
            weights |= stored_weights(module, partial(self.stored_names, part))
        architecture = self.architectures[self.config["model_type"]]
        if all(name.startswith(self.base_modules) for name in weights):
            return weights, f"{architecture}Model"
        task = self.task_of(parts, weights)
        prefixed = {
            f"{self.prefix}.{name}" if name.startswith(self.base_modules) else name: tensor
            for name, tensor in weights.items()
        }
        return prefixed, task and architecture + task
