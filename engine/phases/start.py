"""The checkpoint that a phase starts from, and the defaults that follow from it."""

from __future__ import annotations

from ..data import version1
from ..data.tokenizer import Tokenizer
from ..errors import UserError
from ..models.pretrained import Pretrained
from ..presets import PRESETS, preset_for_width
from ..settings import LSTMS, Settings


def open_model(settings: Settings, on_gpu: bool) -> Pretrained | None:
    """Also settles the preset. A Bi-LSTM starts from no checkpoint."""
    if settings.model in LSTMS:
        return None
    if settings.model is None:
        own_data = settings.data or settings.train or settings.task not in (None, "mr")
        settings.fill(preset="base" if on_gpu and own_data else "tiny")
        preset = PRESETS[settings.preset]
        if settings.from_scratch:
            return Pretrained.scratch(Tokenizer.bundled(), preset.embedding, *preset.shape)
        settings.model = preset.discriminator
    source = Pretrained.open(settings.model, settings.revision)
    settings.fill(preset=preset_for_width(source.shape.hidden))
    return source


def fill_defaults(settings: Settings, source: Pretrained | None) -> None:
    """Fills in the defaults that do not depend on the data."""
    if source is None:
        settings.fill(batch_size=64, lr=1e-3, warmup=0.0, weight_decay=0.0)
        if settings.data_rules == 1:
            settings.fill(max_length=version1.LSTM_LENGTH)
        return
    preset, longest = PRESETS[settings.preset], source.shape.max_length
    settings.fill(weight_decay=0.01, lr=preset.scratch_lr if settings.from_scratch else None)
    if settings.phase == "finetune":
        settings.fill(batch_size=32, lr=preset.finetune_lr, warmup=0.1, max_length=longest)
    elif settings.phase == "word":
        settings.fill(batch_size=preset.word_batch, lr=preset.word_lr, warmup=0.075)
    else:
        settings.fill(
            batch_size=preset.sentence_batch, lr=preset.sentence_lr, max_sentences=500_000
        )
        settings.fill(temperature=preset.temperature if settings.similarity == "cosine" else 1.0)
    settings.fill(max_length=min(128, longest))
    check_length(settings, source)


def check_length(settings: Settings, source: Pretrained) -> None:
    if settings.max_length > source.shape.max_length:
        raise UserError(
            f"--max-length is {settings.max_length}, but {source.name} has {source.shape.max_length} positions."
        )
