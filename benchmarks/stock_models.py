"""Each phase's loss as one would write it on `transformers`, for a batch in any of the layouts."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    ElectraForMaskedLM,
    ElectraForPreTraining,
)

from .plain import flash_attention, sample

Batch = dict[str, Tensor]
FLASH = "pytorch_varlen"
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def _flash(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, dim], as are the next two
    key: Tensor,
    value: Tensor,
    mask: None,
    dropout: float,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    sliding_window: int | None = None,  # It counts the token itself.
    **_: Any,
) -> tuple[Tensor, None]:
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    window = sliding_window and sliding_window - 1
    return flash_attention(q, k, v, cu_seq_lens_q, max_length_q, dropout, window)[None], None


transformers.AttentionInterface.register(FLASH, _flash)


def over_grids(batch: Batch, encode: Callable[[Tensor, Tensor, Any], Tensor]) -> Tensor:
    """Calls `encode` with each grid's tokens, positions and mask, and joins the results' rows."""
    count = sum(name.startswith("tokens") for name in batch)

    def mask(n: int) -> Any:
        if f"mask_local{n}" in batch:
            return {
                "full_attention": batch[f"mask{n}"],
                "sliding_attention": batch[f"mask_local{n}"],
            }
        return batch.get(f"mask{n}")

    parts = [encode(batch[f"tokens{n}"], batch[f"positions{n}"], mask(n)) for n in range(count)]
    return torch.cat(parts) if count > 1 else parts[0]


def states(encoder: Any, ids: Tensor, batch: Batch) -> Tensor:
    """The last layer's state in every cell. `batch["places"]` finds a token's among them."""
    lengths = {}
    if "offsets" in batch:
        lengths = {"cu_seq_lens_q": batch["offsets"], "max_length_q": batch["longest"].shape[0]}

    def encode(tokens: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        output = encoder(ids[tokens], mask, position_ids=positions, **lengths)
        return output.last_hidden_state.flatten(0, 1)

    return over_grids(batch, encode)


def first_states(encoder: Any, batch: Batch) -> Tensor:
    return states(encoder, batch["ids"], batch).index_select(0, batch["places"][batch["first"]])


class Word(nn.Module):
    watched = "discriminator.electra.embeddings.LayerNorm.weight"

    def __init__(self, folder: Path, authors: bool = False) -> None:
        """The `authors` compute logits for every position, and sample with `torch.multinomial`."""
        super().__init__()
        self.generator = ElectraForMaskedLM.from_pretrained(folder / "generator")
        self.discriminator = ElectraForPreTraining.from_pretrained(folder / "model")
        self.discriminator.electra.embeddings = self.generator.electra.embeddings
        self.authors = authors

    def _generate(self, batch: Batch) -> tuple[Tensor, Tensor]:
        generator, chosen = self.generator, batch["places"][batch["rows"]]
        hidden = states(generator.electra, batch["ids"], batch)
        hidden = hidden if self.authors else hidden.index_select(0, chosen)
        logits = generator.generator_lm_head(generator.generator_predictions(hidden))
        logits = (logits[chosen] if self.authors else logits).float()
        if not self.training:  # Contenders are compared with every sample the first id.
            samples = torch.zeros_like(chosen)
        elif self.authors:
            samples = torch.multinomial(logits.detach().softmax(1), 1)[:, 0]
        else:
            samples = sample(logits)
        corrupted = torch.where(batch["chosen"], samples[batch["slot"]], batch["original"])
        return F.cross_entropy(logits, batch["labels"]), corrupted

    def forward(self, batch: Batch) -> Tensor:
        generator_loss, corrupted = self._generate(batch)
        hidden = states(self.discriminator.electra, corrupted, batch).index_select(
            0, batch["places"]
        )
        logits = self.discriminator.discriminator_predictions(hidden).float()
        replaced, real = (corrupted != batch["original"]).float(), batch["real"].float()
        detection_loss = F.binary_cross_entropy_with_logits(logits, replaced, real, reduction="sum")
        return generator_loss + 50 * detection_loss / real.sum()


class Sentence(nn.Module):
    """Queries, positives and negatives go through together."""

    watched = "encoder.embeddings.LayerNorm.weight"

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(folder)

    def forward(self, batch: Batch) -> Tensor:
        vectors, ids = F.normalize(first_states(self.encoder, batch).float()), batch["sentences"]
        size = len(vectors) - len(ids)
        own = torch.arange(size, device=ids.device)
        repeats = (ids[:size, None] == ids) & (
            own[:, None] != torch.arange(len(ids), device=ids.device)
        )
        scores = (vectors[:size] @ vectors[size:].T / 0.05).masked_fill(repeats, -torch.inf)
        return F.cross_entropy(scores, own)


class Classifier(nn.Module):
    """Each family's head is spelled out, since it must run on the rows that a layout leaves."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        model = self.model = AutoModelForSequenceClassification.from_pretrained(folder)
        modern = model.config.model_type == "modernbert"
        norm = "norm" if modern else "LayerNorm"
        self.watched = f"model.{model.base_model_prefix}.embeddings.{norm}.weight"
        self.window = model.config.sliding_window if modern else None

    def _logits(self, batch: Batch) -> Tensor:
        model, kind = self.model, self.model.config.model_type
        if kind == "modernbert":
            tokens = states(model.model, batch["ids"], batch).index_select(0, batch["places"])
            sums = tokens.new_zeros(len(batch["first"]), tokens.shape[1])
            means = sums.index_add(0, batch["owner"], tokens * batch["share"][:, None])
            return model.classifier(model.drop(model.head(means)))
        first = first_states(model.base_model, batch)
        if kind == "distilbert":
            return model.classifier(model.dropout(model.pre_classifier(first).relu()))
        return model.classifier(first[:, None])

    def forward(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self._logits(batch), batch["labels"])
