"""Each fused op as plain PyTorch, taking the same arguments."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .stock import multinomial


def rtd_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor, replaced: Tensor, *, mask: Tensor,
    reduction: str = "mean", return_logits: bool = False,
) -> Any:  # fmt: skip
    logits = F.linear(hidden, weight.to(hidden.dtype), bias.to(hidden.dtype))[:, 0].float()
    loss = F.binary_cross_entropy_with_logits(logits, replaced.float(), mask, reduction="sum")
    loss = loss / mask.sum() if reduction == "mean" else loss
    return (loss, logits) if return_logits else loss


def mlm_loss_and_sample(
    hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, *, reduction: str = "mean",
    uniform: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    logits = F.linear(hidden, weight, bias.to(hidden.dtype)).float()
    return F.cross_entropy(logits, labels.long(), reduction=reduction), multinomial(logits)


def info_nce(queries: Tensor, positives: Tensor) -> Tensor:
    scores = F.normalize(queries) @ F.normalize(positives).T
    return F.cross_entropy(scores.float() / 0.05, torch.arange(len(scores), device=scores.device))


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias.to(x.dtype))


def dropout_add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, *, x_bias: Tensor | None = None,
    eps: float = 1e-12, dropout: float = 0.0, **_: Any,
) -> Tensor:  # fmt: skip
    total = residual + F.dropout(x if x_bias is None else x + x_bias.to(x.dtype), dropout)
    return F.layer_norm(total.float(), weight.shape, weight, bias, eps).to(x.dtype)


def padded_attention(qkv: Tensor, places: Tensor, real: Tensor, dropout: float = 0.0) -> Tensor:
    """SDPA on the sequences padded to the longest. `places` are the real ones' rows there."""
    padded = qkv.new_zeros(real.numel(), *qkv.shape[1:]).index_copy(0, places, qkv)
    q, k, v = padded.unflatten(0, real.shape).permute(2, 0, 3, 1, 4)
    out = F.scaled_dot_product_attention(q, k, v, real[:, None, None], dropout)
    return out.transpose(1, 2).flatten(0, 1).index_select(0, places)
