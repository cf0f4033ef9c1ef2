"""The word phase's generator and discriminator, and where the generator comes from."""

from __future__ import annotations

from pathlib import Path

from torch import nn

from ..errors import UserError
from .encoder import SITES
from .pretrained import Pretrained


def _companion(name: str) -> str | None:
    """The generator that was trained with the discriminator `name`, if there is one to find."""
    path = Path(name)
    if path.name == "model" and (path.parent / "generator/config.json").is_file():
        return str(path.parent / "generator")
    other = name.rstrip("/").removesuffix("discriminator") + "generator"
    published = name.startswith("google/electra") and not path.is_dir()
    if path.name.endswith("discriminator") and (published or Path(other).is_dir()):
        return other
    return None


def _check_generator(generator: Pretrained, discriminator: Pretrained) -> None:
    sizes = generator.family.vocabulary, discriminator.family.vocabulary
    if generator.tokenizer.vocabulary != discriminator.tokenizer.vocabulary or sizes[0] != sizes[1]:
        raise UserError(
            f"The generator {generator.name} has another vocabulary ({sizes[0]:,} tokens) than "
            f"{discriminator.name} ({sizes[1]:,}). Pass a --generator with the same one."
        )
    tied = generator.config.get("tie_word_embeddings", True)
    if not (tied and generator.family.has_generator(generator.weights)):
        raise UserError(
            f"{generator.name} has no masked-language head tied to its embeddings, so it can't be "
            "the generator. Pass another --generator."
        )


def find_generator(
    discriminator: Pretrained,
    name: str | None,
    revision: str | None,
    own_layers: int,
    new_size: tuple[int, int],
) -> Pretrained:
    """The one named, or the discriminator's companion, or the model itself, or a new one.

    The model itself keeps its first `own_layers` layers, or all of them if that is 0.
    """
    family, tokenizer, dropout = (
        discriminator.family,
        discriminator.tokenizer,
        discriminator.config.dropout,
    )
    if name is None and discriminator.files:
        name = _companion(discriminator.name)
    if name is None and family.has_generator(discriminator.weights):
        name = discriminator.name
    if name is None:
        sizes = {"vocab_size": family.vocabulary, "max_position_embeddings": family.positions}
        return Pretrained.new_electra(tokenizer, family.embedding, new_size, dropout, **sizes)
    if name == discriminator.name:
        generator = Pretrained.open(name, revision, dropout, tokenizer)
    else:
        generator = Pretrained.open(name, dropout=dropout)
    _check_generator(generator, discriminator)
    if name == discriminator.name and 0 < own_layers < family.layers:
        return generator.first_layers(own_layers)
    return generator


class WordModels(nn.Module):
    def __init__(self, generator: Pretrained, discriminator: Pretrained, seed: int) -> None:
        super().__init__()
        self.generator, head = generator.family.generator(generator.weights, seed + 1, SITES)
        self.discriminator = discriminator.encoder(seed)
        self.generator_head = head
        self.detection_head, loaded = discriminator.detection_head(seed + 3)
        shared = self.generator.share_embeddings(
            self.discriminator, even_if_different=not discriminator.files
        )
        name, layers = generator.name, generator.family.layers
        if name == discriminator.name and layers < discriminator.family.layers:
            name = f"the first {layers} of the {discriminator.family.layers} layers of {name}"
        self.description = (
            f"generator: {name}, embeddings: {'shared' if shared else 'its own'}, "
            f"detection head: {'loaded' if loaded else 'new'}"
        )
