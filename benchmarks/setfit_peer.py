"""SetFit (Tunstall et al., 2022), the usual way to train a sentence encoder on few labels."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence

import numpy as np
import torch

import engine
from engine.data.labelled.examples import Example
from engine.errors import UserError
from engine.runtime.backend import Backend

_PAIRS = 20  # Of each kind for each text, as in its paper. The package's default takes longer.


def _texts(examples: Sequence[Example]) -> list[str]:
    """An aspect goes before its text, as in SetFit's own models for aspects."""
    return [f"{e.aspect}:{e.text}" if e.aspect else e.text for e in examples]


def accuracy(
    name: str,
    train: Sequence[Example],
    test: Sequence[Example],
    seed: int,
    accelerated: bool,
    backend: Backend,
) -> float:
    """It gets the engine's precision, and otherwise its own defaults."""
    from datasets import Dataset

    try:
        import setfit
    except ImportError:
        raise UserError("--only setfit needs that package. Run: pip install setfit") from None
    model = setfit.SetFitModel.from_pretrained(name, device=str(backend.device))
    if accelerated:
        engine.accelerate(model.model_body)
    rows = Dataset.from_dict({"text": _texts(train), "label": [e.label for e in train]})
    with (
        tempfile.TemporaryDirectory() as folder,
        # The cache of cast weights would outlive the updates.
        torch.autocast(
            backend.device.type, torch.bfloat16, backend.dtype != torch.float32, cache_enabled=False
        ),
    ):
        arguments = setfit.TrainingArguments(
            folder,
            num_iterations=_PAIRS,
            seed=seed,
            save_strategy="no",
            report_to="none",
            show_progress_bar=False,
        )
        setfit.Trainer(model, arguments, rows).train()
        predictions = model.predict(_texts(test))
    return float(np.mean([p == e.label for p, e in zip(predictions, test, strict=True)]))
