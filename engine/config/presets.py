"""Model sizes, and the defaults that follow from them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Preset:
    discriminator: str
    generator: str
    embedding: int
    shape: tuple[int, int]  # layers, width
    generator_shape: tuple[int, int]
    word_batch: int = 128
    sentence_batch: int = 64
    word_lr: float = 2e-5
    sentence_lr: float = 2e-5
    polarity_lr: float = 2e-5
    finetune_lr: float = 2e-5
    scratch_lr: float = 2e-4
    temperature: float = 0.05
    word_steps: int = 20_000
    inbatch_steps: int = 2_000
    hard_steps: int = 8_000
    windows: int = 4


def _electra(size: str) -> tuple[str, str]:
    return f"google/electra-{size}-discriminator", f"google/electra-{size}-generator"


_TINY = "google/bert_uncased_L-2_H-128_A-2"
_MINI = "sentence-transformers/all-MiniLM-L6-v2"
PRESETS = {
    "tiny": Preset(
        _TINY,
        _TINY,
        128,
        (2, 128),
        (2, 128),
        word_batch=32,
        sentence_batch=32,
        word_lr=3e-4,
        sentence_lr=5e-5,
        polarity_lr=1.5e-4,
        finetune_lr=3e-4,
        scratch_lr=1e-3,
        word_steps=1_000,
        inbatch_steps=100,
        hard_steps=200,
    ),
    # It is sized so that all four phases take a few minutes on two CPU cores.
    "mini": Preset(
        _MINI,
        _MINI,
        384,
        (6, 384),
        (2, 128),
        word_batch=32,
        sentence_batch=16,
        word_lr=1e-5,
        sentence_lr=1e-5,
        polarity_lr=5e-5,
        finetune_lr=1e-4,
        scratch_lr=5e-4,
        word_steps=100,
        inbatch_steps=25,
        hard_steps=50,
        windows=2,
    ),
    "small": Preset(
        *_electra("small"),
        128,
        (12, 256),
        (12, 256),
        polarity_lr=5e-5,
        finetune_lr=1e-4,
        scratch_lr=5e-4,
    ),
    "base": Preset(*_electra("base"), 768, (12, 768), (12, 256)),
    "large": Preset(
        *_electra("large"),
        1024,
        (24, 1024),
        (24, 256),
        word_batch=64,
        sentence_batch=32,
        word_lr=1e-5,
        sentence_lr=1e-5,
        polarity_lr=1e-5,
        finetune_lr=1e-5,
    ),
}


def preset_for_width(width: int) -> str:
    return (
        "tiny" if width <= 128 else "small" if width <= 384 else "base" if width <= 768 else "large"
    )


def capped_steps(steps: int, sentences: int, batch_size: int) -> int:
    """A default number of steps, held to about ten passes over the corpus."""
    return max(min(steps, 10 * sentences // batch_size), 1)
