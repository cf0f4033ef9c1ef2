"""A Hugging Face checkpoint: our modules are filled from it, and exported in its form."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..atomic import write_tensors
from ..data.tokenizer import Tokenizer
from ..errors import UserError
from . import folders
from .encoder import Encoder
from .layers import initialise
from .names import ARCHITECTURE, IN_BASE_MODEL, REDUNDANT, plain_name, their_names
from .shape import Shape, electra_config


@dataclass
class Pretrained:
    """With no `files`, a model from scratch."""

    name: str
    config: dict[str, Any]
    tokenizer: Tokenizer
    files: list[Path] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)  # Those that no module has taken.

    @classmethod
    def open(cls, name: str, tokenizer: Tokenizer | None = None) -> Pretrained:
        config = folders.read_config(name)
        family = Shape.of(name, config).family  # Refuses a model before its weights are downloaded.
        files = folders.weight_files(name)
        stored = folders.read_weights(files)
        tied = config.get("tie_word_embeddings", True)
        weights = {
            plain_name(family, k): v
            for k, v in stored.items()
            if not (tied and REDUNDANT.search(k))
        }
        return cls(
            name,
            config,
            tokenizer or folders.read_tokenizer(files[0].parent, config),
            files,
            weights,
        )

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

    def digest(self) -> str:
        return folders.files_digest(self.files) + self.tokenizer.digest()[:16]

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
        **config: Any,
    ) -> None:
        """Writes `parts`, by their names in `their_names`, with the weights that we did not train."""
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
                folder / folders.DETECTION_HEAD, {name: weights.pop(name) for name in beside}
            )
        if all(IN_BASE_MODEL.match(name) for name in weights):
            kind = "Model"
        else:
            weights = {
                f"{family}.{n}" if IN_BASE_MODEL.match(n) else n: w for n, w in weights.items()
            }
        if kind:
            config["architectures"] = [ARCHITECTURE[family] + kind]
        folders.write_model(
            folder, config, weights, self.tokenizer, max_length or self.shape.max_length
        )
