"""What each optimisation is worth to a word-phase step, added one at a time."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

from torch import Tensor

from engine.models import encoder, heads
from engine.runtime.backend import Backend

from .. import plain
from ..measure import ENGINE, Build, Case, Runner
from ..workload import Plan, Workload
from .word import sentence_sizes, word_case

_LOSSES = [(heads, "rtd_loss"), (heads, "mlm_loss_and_sample")]
_ENCODER = [(heads, "bias_gelu"), (encoder, "bias_gelu"), (encoder, "dropout_add_layer_norm")]


def _first_id(logits: Tensor) -> Tensor:
    return logits.new_zeros(len(logits)).long()


def _rung(engine: Build, unfused: int, backend: Backend) -> Runner:
    """The engine with no graphs, and with plain PyTorch in place of the first `unfused` ops."""
    swapped: list[Any] = [*_ENCODER, *_LOSSES][:unfused]
    for module, name in swapped:
        setattr(module, name, getattr(plain, name))  # For the life of this contender's process.
    with mock.patch.object(plain, "multinomial", _first_id):  # While the evidence is made.
        return engine(replace(backend, graphs=False))


def _no_graphs(backend: Backend) -> Runner:
    raise RuntimeError("needs a GPU")


def _case(load: Workload, preset: str, name: str) -> Case:
    text = next(iter(load.texts.values()))
    case = word_case(load, preset, text, *sentence_sizes(load, preset), False, name)
    engine = case.contenders[ENGINE]
    rungs: dict[str, Build] = {
        "tuned stock": case.contenders["tuned stock"],
        "+ no padding, flat AdamW": partial(_rung, engine, len(_ENCODER + _LOSSES)),
        "+ fused losses": partial(_rung, engine, len(_ENCODER)),
        "+ fused encoder": partial(_rung, engine, 0),
        "+ CUDA graphs": engine if load.on_gpu else _no_graphs,
    }
    return replace(case, contenders=rungs)


def plan(load: Workload) -> Plan:
    preset = load.presets[0]
    yield f"{preset}, {next(iter(load.texts))}", partial(_case, load, preset)
