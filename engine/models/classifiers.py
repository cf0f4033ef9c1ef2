"""Makes a classifier from a checkpoint of any family, opens a trained one, and exports it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..data.labelled.labels import class_keys
from ..tasks import Task, label_names
from .heads import Classifier
from .inputs import Inputs
from .pretrained import Pretrained


def inputs_of(source: Pretrained) -> Inputs:
    ours, family = source.config.get("sentiwsp", {}), source.family
    stated = source.pooling.max_length or source.tokenizer.max_length or family.usual_length
    length = ours.get("max_length", min(stated or family.max_length, family.max_length))
    return Inputs(length, ours.get("aspects"), ours.get("columns", {}))


def has_sequence_head(source: Pretrained) -> bool:
    """A head for tokens or for multiple choice has the same weights' names, but another meaning."""
    kinds = source.config.get("architectures") or []
    other = any(re.search("For(TokenClassification|MultipleChoice)", str(kind)) for kind in kinds)
    return f"{source.family.output_layer_name()}.weight" in source.weights and not other


def _copy_output_rows(
    source: Pretrained, model: Classifier, task: Task, stored: int, rows: dict[int, int]
) -> None:
    """`rows` leads from each of the model's outputs to one of the checkpoint's `stored` ones."""
    weight: Tensor
    for leaf, weight in model.output_layer.named_parameters():
        name = f"{source.family.output_layer_name()}.{leaf}"
        theirs = source.weights.take(name, (stored, *weight.shape[1:])).float()
        theirs = (theirs - task.shift * (leaf == "bias")) / task.scale
        weight.detach()[list(rows)] = theirs[list(rows.values())]


def rescale_logits(model: Classifier, scale: float, shift: float | np.ndarray) -> None:
    """Changes the output layer, so that its logits become `scale` times as large, plus `shift`."""
    for leaf, weight in model.output_layer.named_parameters():
        weight.detach().mul_(scale).add_(weight.new_tensor(shift if leaf == "bias" else 0))


@contextmanager
def _in_stored_units(model: Classifier, task: Task) -> Iterator[None]:
    before = {weight: weight.detach().clone() for weight in model.output_layer.parameters()}
    try:
        rescale_logits(model, task.scale, task.shift)
        yield
    finally:
        for weight, values in before.items():
            weight.detach().copy_(values)


def load_classifier(source: Pretrained, task: Task) -> Classifier:
    model = source.family.classifier(source.weights, task.outputs, seed=0, whole=True)
    _copy_output_rows(source, model, task, task.outputs, {row: row for row in range(task.outputs)})
    return model


def new_classifier(
    source: Pretrained, task: Task, seed: int, bias: np.ndarray | None = None
) -> tuple[Classifier, str]:
    """It keeps what the checkpoint has of a head, whose rows go by label name, and says what."""
    trained = has_sequence_head(source)
    model, labels = source.family.classifier(source.weights, task.outputs, seed), task.labels
    if bias is not None:
        model.output_layer.get_parameter("bias").detach().copy_(torch.from_numpy(bias))
    if not model.loaded_dense:
        return model, "new"
    if not trained:
        return model, "new, on the loaded pooling layer"
    before = label_names(source.config)
    rows = {key: row for row, key in reversed(list(enumerate(class_keys(before))))}
    kept = {new: rows[key] for new, key in enumerate(class_keys(labels)) if key in rows}
    if (task.outputs == 1) != (len(before) == 1):  # A number and a class have nothing in common.
        kept = {}
    _copy_output_rows(source, model, task, len(before), kept)
    parts = {
        "kept for": [labels[row] for row in kept],
        "new for": [label for row, label in enumerate(labels) if row not in kept],
        "dropped for": [label for row, label in enumerate(before) if row not in kept.values()],
    }
    return model, "; ".join(
        f"{what} {', '.join(some[:20])}" for what, some in parts.items() if some
    )


def export_classifier(
    folder: Path, source: Pretrained, model: Classifier, task: Task, inputs: Inputs, **facts: bool
) -> None:
    """`facts` are kept in its config, beside `inputs`."""
    outdated = ("num_labels", "function_to_apply")
    config = {key: value for key, value in source.config.items() if key not in outdated}
    with _in_stored_units(model, task):
        source.export(
            folder,
            {"encoder": model.encoder, "classifier": model.head},
            max_length=inputs.max_length,
            pooling=model.encoder.pooling,
            config=config | task.config() | {"sentiwsp": asdict(inputs) | task.facts() | facts},
        )
