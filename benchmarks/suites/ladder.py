"""From padded stock to the engine's word-phase step, with one change on each rung."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sentiwsp_kernels
from engine.data.ragged import padded
from engine.models import encoder, heads, layers
from engine.runtime.backend import Backend
from engine.runtime.loop import Loop

from .. import autograd_encoder, ours, plain, stock
from ..best_stock import Tuner
from ..measure import Build, Case, Runner
from ..workload import Plan, Workload
from .word import WATCHED, WordSteps, sentence_sizes


class _JoinedProjections(nn.Module):
    """Takes the place of `transformers`' self-attention, and calls the same attention function."""

    def __init__(self, theirs: Any, attend: Callable[..., Any]) -> None:
        super().__init__()
        parts = theirs.query, theirs.key, theirs.value
        self.weight = nn.Parameter(torch.cat([part.weight for part in parts]))
        self.bias = nn.Parameter(torch.cat([part.bias for part in parts]))
        self._heads, self._dropout, self._attend = (
            theirs.num_attention_heads,
            theirs.dropout.p,
            attend,
        )
        self.is_causal = False

    def forward(self, hidden: Tensor, attention_mask: Tensor, **_: Any) -> tuple[Tensor, None]:
        qkv = F.linear(hidden, self.weight, self.bias).unflatten(2, (3, self._heads, -1))
        dropout = self._dropout if self.training else 0.0
        out, _ = self._attend(self, *qkv.permute(2, 0, 3, 1, 4), attention_mask, dropout=dropout)
        return out.flatten(2), None


def _joined(make: stock.Make, attention: str) -> nn.Module:
    from transformers.models.electra import modeling_electra as electra

    attend = electra.ALL_ATTENTION_FUNCTIONS.get_interface(
        attention, electra.eager_attention_forward
    )
    model: nn.Module = make()
    for part in list(model.modules()):
        if isinstance(part, electra.ElectraAttention):
            part.self = _JoinedProjections(part.self, attend)
    return model


def _stock_attention(options: dict[str, Any], backend: Backend) -> Callable[..., Tensor]:
    """Packs the tokens into the rows that stock uses, for attention alone."""

    @lru_cache(maxsize=1)  # Every layer of a step brings the same offsets.
    def rows(offsets: Tensor, size: int) -> list[Tensor]:
        lengths = offsets.diff().cpu().numpy()
        grid = options["layout"](lengths[lengths > 0])
        grid["places"] = padded(grid["places"], size)
        return list(backend.put({n: grid[n] for n in ("tokens0", "mask0", "places")}).values())

    def attend(qkv: Tensor, offsets: Tensor, *, dropout: float, **_: Any) -> Tensor:
        (tokens, mask, places), sdpa = rows(offsets, len(qkv)), options["attention"] == "sdpa"
        return plain.packed_attention(qkv, tokens, mask, places, dropout, sdpa)

    return attend


def _dense_lookup(self: layers.Embedding, ids: Tensor) -> Tensor:
    return F.embedding(ids, self.weight, self.pad)


def _random_dropout(x: Tensor, p: float, keys: Tensor | None, site: int) -> Tensor:
    return F.dropout(x, p, training=keys is not None)


def _plain_vocabulary_head(
    self: heads.VocabularyHead, states: Tensor, words: Tensor, labels: Tensor, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    x = self.transform(states).to(states.dtype)
    words = layers.as_dtype(words, x.dtype)
    return plain.mlm_loss_and_sample(x, words, self.bias, labels, reduction="sum", uniform=uniform)


_FLAT_ADAMW, _COPIES, _GRAPHS = "flat AdamW", "bf16 copies in place of autocast", "CUDA graphs"
_BY_HAND = "backward pass by hand"


def _changes(
    attention: Callable[..., Tensor] | None = None,
) -> dict[str, list[tuple[Any, str, Any]]]:
    """The engine's changes in the order of the rungs, each with the replacements that undo it."""
    ops = sentiwsp_kernels
    return {
        "last layer for masked tokens only": [(autograd_encoder, "FINISHES_ALL_ROWS", True)],
        _FLAT_ADAMW: [],
        "gradients for used embeddings only": [(layers.Embedding, "forward", _dense_lookup)],
        _COPIES: [],
        "fused generator loss": [(heads.VocabularyHead, "forward", _plain_vocabulary_head)],
        "fused detection loss": [(heads, "rtd_loss", plain.rtd_loss)],
        "variable-length attention": [(ops, "varlen_attention", attention)],
        "fused dropout and LayerNorm": [
            (ops, "dropout_add_layer_norm", plain.dropout_add_layer_norm),
            (autograd_encoder, "dropout", _random_dropout),
        ],
        "fused bias and GELU": [(part, "bias_gelu", plain.bias_gelu) for part in (ops, heads)],
        _BY_HAND: [
            (encoder.Encoder, "forward", autograd_encoder.encode),
            (layers.Dense, "forward", autograd_encoder.dense),
            (layers.Dense, "product", autograd_encoder.product),
        ],
        _GRAPHS: [],
    }


def _engine(steps: WordSteps, packing: dict[str, Any], made: int, backend: Backend) -> Runner:
    """The engine with only its first `made` changes."""
    undone = dict(list(_changes(_stock_attention(packing, backend)).items())[made:])
    if _GRAPHS not in undone and not backend.on_gpu:
        raise RuntimeError("needs a GPU")
    for owner, name, replacement in (each for listed in undone.values() for each in listed):
        setattr(owner, name, replacement)  # For the life of this contender's process.
    dtype = torch.float32 if _COPIES in undone else backend.dtype
    phase = ours.phase_of(steps.flags, replace(backend, dtype=dtype, graphs=_GRAPHS not in undone))
    optimizer = stock.adamw(phase.model) if _FLAT_ADAMW in undone else None
    loop = None if optimizer else Loop(phase)
    evidence, loss = ours.evidence(phase, WATCHED), phase.loss
    if _COPIES in undone:
        phase.loss = stock.autocast(backend)(loss)
    batches = [phase.batch(step) for step in range(len(steps.data.timed))]  # As stock gets them.

    def work() -> None:
        for batch in batches:
            if loop and _BY_HAND not in undone:
                loop.update(batch, 0)
                continue
            phase.train(batch)
            if loop:
                loop.optimizer.step(phase.lr(0), 1)
            elif optimizer:
                stock.update(optimizer)

    return Runner(work, sum(batch.tokens for batch in batches), evidence)


def _case(load: Workload, preset: str, name: str) -> Case:
    steps = WordSteps(load, preset, next(iter(load.texts.values())), *sentence_sizes(load, preset))
    tuner = Tuner(load, steps.make, steps.data)
    packing = tuner.packed()
    attention = packing["attention"]
    rungs: dict[str, Build] = {"padded stock": tuner.build({})}
    if attention != "sdpa":
        rungs[f"+ {attention} attention in place of SDPA"] = tuner.build({"attention": attention})
    rungs["+ packed rows"] = tuner.build(packing)
    joined = Tuner(load, partial(_joined, steps.make, attention), steps.data)
    rungs["+ one product for q, k and v"] = joined.build(packing | {"remark": ""})
    for made, change in enumerate(["our model: rows for attention only", *_changes()]):
        rungs[f"+ {change}"] = partial(_engine, steps, packing, made)
    return Case(name, "tokens", rungs, steps.flops)


def plan(load: Workload) -> Plan:
    preset = load.presets[0]
    yield f"{preset}, {next(iter(load.texts))}", partial(_case, load, preset)
