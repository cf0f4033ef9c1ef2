"""A Hugging Face checkpoint: our modules are filled from it, and exported in its form."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..data import version1
from ..data.tokenizer import Tokenizer
from ..errors import UserError
from ..tensor_files import write_tensors
from . import folders
from .encoder import Encoder
from .layers import initialise
from .names import ARCHITECTURE, IN_BASE_MODEL, REDUNDANT, TIED, plain_name, their_names
from .pooling import Pooling
from .shape import Shape, electra_config


@dataclass
class Pretrained:
    """With no `files`, a model from scratch."""

    name: str
    config: dict[str, Any]
    tokenizer: Tokenizer
    files: list[Path] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)  # Those that no module has taken.
    pooling: Pooling = field(default_factory=Pooling)

    @classmethod
    def open(
        cls, name: str, revision: str | None = None, tokenizer: Tokenizer | None = None
    ) -> Pretrained:
        config = folders.read_config(name, revision)
        family = Shape.of(name, config).family  # Refuses a model before its weights are downloaded.
        files = folders.weight_files(name, config, revision)
        weights = {plain_name(family, k): v for k, v in folders.read_weights(files).items()}
        if config.get("tie_word_embeddings", True):
            # A checkpoint may store a tied weight under either of its names.
            copies = {TIED[key]: value for key, value in weights.items() if key in TIED}
            weights = copies | {k: v for k, v in weights.items() if not REDUNDANT.search(k)}
        folder = files[0].parent
        tokenizer = tokenizer or folders.read_tokenizer(folder, config)
        return cls(name, config, tokenizer, files, weights, folders.read_pooling(name, revision))

    @classmethod
    def scratch(cls, tokenizer: Tokenizer, embedding: int, layers: int, width: int) -> Pretrained:
        config = electra_config(tokenizer.size, embedding, layers, width)
        return cls(
            f"ELECTRA {layers} x {width} from scratch",
            config | {"pad_token_id": tokenizer.special("pad")},
            tokenizer,
        )

    @property
    def shape(self) -> Shape:
        return Shape.of(self.name, self.config)

    def digest(self, data_rules: int) -> str:
        files = version1.weight_files(self.files) if data_rules == 1 else self.files
        return folders.files_digest(files) + self.tokenizer.digest()[:16]

    def has(self, part: str, weight: str = "dense.weight") -> bool:
        return their_names(self.shape.family, part, weight)[0] in self.weights

    def load(self, module: nn.Module, part: str, only: str = "") -> None:
        """Fills the weights whose names start with `only`. None may be missing."""
        family = self.shape.family
        for ours, weight in module.named_parameters():
            names = their_names(family, part, ours) if ours.startswith(only) else []
            for name, piece in zip(names, weight.detach().chunk(len(names) or 1), strict=False):
                stored = self.weights.pop(name, None)
                if stored is None or stored.shape != piece.shape:
                    found = "none" if stored is None else f"one of shape {list(stored.shape)}"
                    raise UserError(
                        f"{self.name} should have a weight {name} of shape {list(piece.shape)}, but has {found}."
                    )
                piece.copy_(stored)

    def encoder(self, seed: int = 0, dropout: float | None = None, site: int = 0) -> Encoder:
        encoder = Encoder(Shape.of(self.name, self.config, dropout), site)
        if self.files:
            self.load(encoder, "encoder")
        else:
            initialise(encoder, seed)
        return encoder

    def head(self, head: nn.Module, part: str, seed: int) -> bool:
        """Fills `head` from the checkpoint if that has one, and says whether it had."""
        if found := self.has(part):
            self.load(head, part)
        else:
            initialise(head, seed)
        return found

    def export(
        self,
        folder: Path,
        parts: dict[str, nn.Module],
        max_length: int | None = None,
        pooling: Pooling | None = None,
        **config: Any,
    ) -> None:
        """Writes `parts`, by their names in `their_names`, with the weights that we did not train.

        `pooling` is what the model was trained with, if that is not what it came with.
        """
        family, config = self.shape.family, self.config | config
        kinds = {"generator": "ForMaskedLM", "classifier": "ForSequenceClassification"}
        if family == "electra":
            kinds["detection"] = "ForPreTraining"
        kind = next((kinds[part] for part in parts if part in kinds), None)
        weights = {} if kind in ("ForMaskedLM", "ForSequenceClassification") else dict(self.weights)
        for part, module in parts.items():
            for ours, weight in module.named_parameters():
                names = their_names(family, part, ours)
                weights |= zip(
                    names, weight.detach().to("cpu", torch.float32).chunk(len(names)), strict=True
                )
        folder.mkdir(exist_ok=True)
        beside = [
            name for name in weights if family != "electra" and name.startswith("discriminator_")
        ]
        if beside:
            write_tensors(
                folder / folders.DETECTION_HEAD, {name: weights.pop(name) for name in beside}, {}
            )
        if all(IN_BASE_MODEL.match(name) for name in weights):
            kind = "Model"
        else:
            weights = {
                f"{family}.{n}" if IN_BASE_MODEL.match(n) else n: w for n, w in weights.items()
            }
        if kind:
            config["architectures"] = [ARCHITECTURE[family] + kind]
        max_length = max_length or self.shape.max_length
        folders.write_model(folder, config, weights, self.tokenizer, max_length)
        if "generator" not in parts:
            kept = Pooling() if self.pooling.unknown else self.pooling
            (pooling or kept).write(folder, self.shape.hidden, max_length)
