"""A checkpoint: our modules are filled from it, and exported as it was stored."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..checksums import blocks_of, sha256_of
from ..config.presets import PRESETS
from ..config.settings import ModelFacts
from ..config.topics import LSTMS, Start
from ..data.rules import Rules
from ..data.tokenizer import Tokenizer
from ..tensor_files import write_tensors
from . import folders
from .backbone import Backbone
from .config import Config
from .families import bilstm, electra, family_of
from .family import Family, Parts
from .heads import DetectionHead
from .layers import initialise
from .pooling import Pooling
from .weights import Weights, stored_weights

_FOR_EACH_LAYER = ("layer_types", "attention_window")  # Lists in a config.
_DEPTH_KEYS = ("num_hidden_layers", "n_layers", "n_layer")


def detection_names(ours: str) -> list[str]:
    module, _, leaf = ours.rpartition(".")
    return [f"{electra.DETECTION_NAMES[module]}.{leaf}"]


@dataclass
class Pretrained:
    family: Family
    tokenizer: Tokenizer
    weights: Weights
    files: list[Path] = field(default_factory=list)  # A model from scratch has none.
    pooling: Pooling = field(default_factory=Pooling)  # How its folder says to embed a text.

    def __post_init__(self) -> None:
        self.family.use_tokenizer(self.tokenizer)

    @classmethod
    def open(
        cls,
        name: str,
        revision: str | None = None,
        dropout: float | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> Pretrained:
        config = Config(name, folders.read_config(name, revision), dropout)
        family = family_of(config)  # This refuses a model before its weights are downloaded.
        files = folders.weight_files(name, config, revision)
        weights = Weights(name, family.tidy(folders.read_weights(files)))
        tokenizer = tokenizer or folders.read_tokenizer(files[0].parent, config, family.vocabulary)
        pooling = folders.read_pooling(name, revision) or Pooling.of_cls_token(tokenizer.cls_last)
        return cls(family, tokenizer, weights, files, pooling)

    @classmethod
    def new(
        cls, name: str, config: dict[str, Any], tokenizer: Tokenizer, dropout: float | None
    ) -> Pretrained:
        weights = Weights(name, {}, from_scratch=True)
        return cls(family_of(Config(name, config, dropout)), tokenizer, weights)

    @classmethod
    def new_electra(
        cls,
        tokenizer: Tokenizer,
        embedding: int,
        size: tuple[int, int],
        dropout: float | None,
        **changes: int,
    ) -> Pretrained:
        """`size` is its layers and its width."""
        config = electra.new_config(tokenizer.size, tokenizer.special("pad"), embedding, *size)
        name = f"ELECTRA {size[0]} x {size[1]} from scratch"
        return cls.new(name, config | changes, tokenizer, dropout)

    @classmethod
    def starting(cls, start: Start, dropout: float | None) -> Pretrained:
        """The model that a run starts from."""
        if start.model in LSTMS:
            tokenizer = Tokenizer.bundled()
            config = bilstm.new_config(tokenizer.size, attention=start.model == "bilstm-attention")
            return cls.new(start.model, config, tokenizer, dropout)
        if start.from_scratch:
            preset = PRESETS[start.preset]
            return cls.new_electra(Tokenizer.bundled(), preset.embedding, preset.shape, dropout)
        return cls.open(start.model, start.revision, dropout)

    @property
    def config(self) -> Config:
        return self.family.config

    @property
    def name(self) -> str:
        return self.config.name

    def first_layers(self, count: int) -> Pretrained:
        """The same model, cut off after that many layers. The weights of the rest stay unused."""
        values = dict(self.config)
        for key, value in values.items():
            if key in _FOR_EACH_LAYER and isinstance(value, list):
                values[key] = value[:count]
        values[next((key for key in _DEPTH_KEYS if key in values), _DEPTH_KEYS[0])] = count
        family = family_of(Config(self.name, values, self.config.dropout))
        return replace(self, family=family)

    def facts(self) -> ModelFacts:
        family = self.family
        return ModelFacts(
            self.name,
            family.width,
            family.layers,
            family.max_length,
            family.usual_length,
            family.pretrains,
            family.defaults,
            bool(self.config.get("sentiwsp", {}).get("polarity")),
            family.usual_epochs,
        )

    def identity(self, rules: Rules) -> tuple[str, str]:
        """Its name, and a digest of its weights and its tokenizer."""
        if not self.files and self.name in LSTMS:
            return self.name, self.name
        blocks = (block for path in rules.digested_files(self.files) for block in blocks_of(path))
        return self.name, sha256_of(blocks)[:16] + self.tokenizer.digest()[:16]

    def encoder(self, seed: int = 0) -> Backbone:
        return self.family.encoder(self.weights, seed)

    def detection_head(self, seed: int) -> tuple[DetectionHead, bool]:
        """The head, and whether the checkpoint had one."""
        head = DetectionHead(self.family.width)
        if found := detection_names("dense.weight")[0] in self.weights:
            self.weights.fill(head, detection_names)
        else:
            initialise(head, seed)
        return head, found

    def export(
        self,
        folder: Path,
        parts: Parts,
        *,
        detection: DetectionHead | None = None,
        max_length: int | None = None,
        pooling: Pooling | None = None,
        config: dict[str, Any] | None = None,
    ) -> None:
        """Writes `parts`. A bare encoder keeps the heads that came with it, though they did not train.

        `pooling` is what the model was trained with, if that is not what it came with.
        """
        family, config = self.family, dict(config or self.config)
        # They are copied, since two names in a .bin file may share their memory.
        bare = list(parts) == ["encoder"]
        untouched = {name: each.clone() for name, each in self.weights.items() if bare}
        if detection is not None:
            untouched |= stored_weights(detection, detection_names)
        folder.mkdir(exist_ok=True)
        beside = [name for name in untouched if name.startswith(electra.DETECTION_PREFIX)]
        if beside and not family.stores_detection_head:
            head = {name: untouched.pop(name) for name in beside}
            write_tensors(folder / folders.DETECTION_HEAD, head, {})
        weights, architecture = family.stored(parts, untouched)
        if architecture:
            config["architectures"] = [architecture]
        max_length = max_length or family.usual_length or family.max_length
        folders.write_model(
            folder, config, weights, self.tokenizer, max_length, family.reads_token_types
        )
        if family.in_transformers and "generator" not in parts:
            kept = (
                Pooling.of_cls_token(self.tokenizer.cls_last)
                if self.pooling.unknown
                else self.pooling
            )
            (pooling or kept).write(folder, family.width, max_length)
