"""Each fused op as plain PyTorch, taking the same arguments."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def sample(logits: Tensor, uniform: Tensor | None = None) -> Tensor:
    """One id from each row's softmax, by a running sum and a search. `torch.multinomial` is slower."""
    running = logits.detach().softmax(1).cumsum_(1)
    draws = torch.rand_like(running[:, 0]) if uniform is None else uniform
    found = torch.searchsorted(running, (draws * running[:, -1])[:, None], right=True)
    return found[:, 0].clamp_max(logits.shape[1] - 1)


def rtd_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    replaced: Tensor,
    *,
    mask: Tensor,
    reduction: str = "mean",
    return_logits: bool = False,
) -> Any:
    logits = F.linear(hidden, weight.to(hidden.dtype), bias.to(hidden.dtype))[:, 0].float()
    loss = F.binary_cross_entropy_with_logits(logits, replaced.float(), mask, reduction="sum")
    loss = loss / mask.sum() if reduction == "mean" else loss
    return (loss, logits) if return_logits else loss


def mlm_loss_and_sample(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    labels: Tensor,
    *,
    reduction: str = "mean",
    uniform: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    logits = F.linear(hidden, weight, bias.to(hidden.dtype)).float()
    return F.cross_entropy(logits, labels.long(), reduction=reduction), sample(logits, uniform)


def info_nce(queries: Tensor, positives: Tensor) -> Tensor:
    scores = F.normalize(queries) @ F.normalize(positives).T
    return F.cross_entropy(scores.float() / 0.05, torch.arange(len(scores), device=scores.device))


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias.to(x.dtype))


def geglu(x: Tensor) -> Tensor:
    z, gate = x.chunk(2, 1)
    return F.gelu(z) * gate


def rotary_embedding(qkv: Tensor, angles: Tensor) -> Tensor:
    cos, sin = (torch.cat([each, each], 1)[:, None, None] for each in angles.unbind(1))
    first, second = (pairs := qkv[:, :2].float()).chunk(2, 3)
    turned = pairs * cos + torch.cat([-second, first], 3) * sin
    return torch.cat([turned.to(qkv.dtype), qkv[:, 2:]], 1)


def dropout_add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    x_bias: Tensor | None = None,
    eps: float = 1e-12,
    dropout: float = 0.0,
    **_: Any,
) -> Tensor:
    total = residual + F.dropout(x if x_bias is None else x + x_bias.to(x.dtype), dropout)
    return F.layer_norm(total.float(), weight.shape, weight, bias, eps).to(total.dtype)


def packed_attention(
    qkv: Tensor,
    tokens: Tensor,
    mask: Tensor,
    places: Tensor,
    dropout: float = 0.0,
    sdpa: bool = True,
) -> Tensor:
    """Attention on the sequences packed into rows. The three tensors are those of `layouts.pack`."""
    q, k, v = (
        qkv.index_select(0, tokens.flatten()).unflatten(0, tokens.shape).permute(2, 0, 3, 1, 4)
    )
    if sdpa:
        out = F.scaled_dot_product_attention(q, k, v, mask, dropout)
    else:
        scores = (q @ k.mT * q.shape[3] ** -0.5).masked_fill(~mask, -torch.inf)
        out = F.dropout(scores.softmax(3), dropout) @ v
    return out.transpose(1, 2).flatten(0, 1).index_select(0, places)


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    longest: int,
    dropout: float,
    window: int | None = None,
) -> Tensor:
    """PyTorch's variable-length flash attention on [tokens, heads, dim], for a GPU and 16 bits.

    `torch.nn.attention.varlen.varlen_attn` calls this operator too, but always without dropout.
    """
    return torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        offsets,
        offsets,
        longest,
        longest,
        dropout,
        False,
        False,
        window_size_left=window,
        window_size_right=window,
    )[0]
