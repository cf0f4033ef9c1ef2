"""A `Trainer` script with and without `engine.accelerate`."""

from __future__ import annotations

import gc
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

import engine
from engine.data.corpus.masking import token_ids
from engine.runtime.backend import Backend

from ..measure import ENGINE, Case, Runner
from ..ours import CHECKED
from ..workload import FAMILIES, Plan, Workload

WITHOUT = "the same script without it"


def _script(
    folder: Path, rows: list[dict[str, Any]], size: int, accelerated: bool, backend: Backend
) -> Runner:
    """It has `Trainer`'s defaults, and bf16 where the device does. A round is one epoch."""
    import transformers as hf

    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    model = hf.AutoModelForSequenceClassification.from_pretrained(folder).to(backend.device)
    if accelerated:
        engine.accelerate(model)
    collate = hf.DataCollatorWithPadding(hf.AutoTokenizer.from_pretrained(folder))
    loss = model(**collate(rows[:CHECKED]).to(backend.device)).loss
    evidence = [loss.detach(), *torch.autograd.grad(loss, model.get_input_embeddings().weight)]
    arguments = hf.TrainingArguments(
        str(folder.parent / "trainer"),
        per_device_train_batch_size=size,
        num_train_epochs=1,
        bf16=backend.dtype == torch.bfloat16,
        use_cpu=not backend.on_gpu,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = hf.Trainer(model, arguments, collate, rows)
    trainer.remove_callback(hf.PrinterCallback)
    gc.freeze()  # Each `train` begins with a full collection, which is no part of a step.
    return Runner(trainer.train, sum(len(row["input_ids"]) for row in rows), evidence)


def _case(load: Workload, model: str, flags: list[str], size: int, name: str) -> Case:
    steps = 32 if load.on_gpu else 8 if model == "small" else 3
    phase = load.batches(["--phase=word", *flags])
    texts = phase.corpus.take(phase.order.take(0, steps * size))
    ids = np.split(token_ids(texts), texts.starts[1:])
    rows = [{"input_ids": each.tolist(), "label": n % 2} for n, each in enumerate(ids)]
    folder = load.family(model) if model in FAMILIES else load.model(model) / "model"
    script = partial(_script, folder, rows, size)
    return Case(name, "tokens", {ENGINE: partial(script, True), WITHOUT: partial(script, False)})


def plan(load: Workload) -> Plan:
    text, flags = next(iter(load.texts.items()))
    kinds = {text: (flags, 32), "full blocks of 128": ([*flags, "--pack"], 16)}
    for model, kind in product([*load.presets, *load.families], kinds):
        flags, size = kinds[kind]
        size = 128 if load.on_gpu else size
        yield f"{model}, {kind}, batch {size}", partial(_case, load, model, flags, size)
