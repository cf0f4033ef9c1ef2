"""The word phase's pair: a generator and a discriminator, and where the generator comes from."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from ..errors import UserError
from ..presets import PRESETS
from ..settings import Settings
from .encoder import SITES
from .heads import DetectionHead, GeneratorHead
from .pretrained import Pretrained


def _companion(name: str) -> str | None:
    """The generator that was trained with the discriminator `name`, if there is one to find."""
    path = Path(name)
    if path.name == "model" and (path.parent / "generator/config.json").is_file():
        return str(path.parent / "generator")
    other = name.rstrip("/").removesuffix("discriminator") + "generator"
    published = name.startswith("google/electra") and not path.is_dir()
    return (
        other
        if path.name.endswith("discriminator") and (published or Path(other).is_dir())
        else None
    )


def find_generator(settings: Settings, discriminator: Pretrained) -> Pretrained:
    name = settings.generator or (_companion(discriminator.name) if discriminator.files else None)
    if name is None and discriminator.has("generator"):
        name = discriminator.name
    if name is None:
        shape = discriminator.shape
        new = Pretrained.scratch(
            discriminator.tokenizer, shape.embedding, *PRESETS[settings.preset].generator_shape
        )
        new.config["vocab_size"] = shape.vocabulary
        new.config["max_position_embeddings"] = shape.positions
        return new
    if name == discriminator.name:
        generator = Pretrained.open(name, settings.revision, discriminator.tokenizer)
    else:
        generator = Pretrained.open(name)
    sizes = generator.shape.vocabulary, discriminator.shape.vocabulary
    if generator.tokenizer.vocabulary != discriminator.tokenizer.vocabulary or sizes[0] != sizes[1]:
        raise UserError(
            f"The generator {name} has another vocabulary ({sizes[0]:,} tokens) than "
            f"{discriminator.name} ({sizes[1]:,}). Pass a --generator with the same one."
        )
    if not generator.has("generator") or not generator.config.get("tie_word_embeddings", True):
        raise UserError(
            f"{name} has no masked-language head tied to its embeddings, so it can't be the "
            "generator. Pass another --generator."
        )
    return generator


def _same_weights(a: nn.Module, b: nn.Module) -> bool:
    return all(torch.equal(x, y) for x, y in zip(a.parameters(), b.parameters(), strict=True))


class Electra(nn.Module):
    def __init__(
        self,
        generator: Pretrained,
        discriminator: Pretrained,
        settings: Settings,
        say: Callable[[str], None],
    ) -> None:
        super().__init__()
        seed = settings.seed
        self.generator = generator.encoder(seed + 1, settings.dropout, SITES)
        self.discriminator = discriminator.encoder(seed, settings.dropout)
        self.generator.recompute = self.discriminator.recompute = settings.activation_checkpointing
        self.generator_head = GeneratorHead(generator.shape)
        self.detection_head = DetectionHead(discriminator.shape)
        generator.head(self.generator_head, "generator", seed + 2)
        self.new_head = not discriminator.head(self.detection_head, "detection", seed + 3)
        shared = not discriminator.files or _same_weights(
            self.generator.embeddings, self.discriminator.embeddings
        )
        if shared:
            self.generator.embeddings = self.discriminator.embeddings
        say(
            f"generator: {generator.name}, embeddings: {'shared' if shared else 'its own'}, "
            f"detection head: {'new' if self.new_head else 'loaded'}"
        )
