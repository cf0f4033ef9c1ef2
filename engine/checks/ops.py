"""Each op on this device against its formula in float64. Every check returns a relative error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sentiwsp_kernels as ops
from sentiwsp_kernels.dropout import keyed_dropout
from sentiwsp_kernels.embedding import add_rows

from ..data.draws import dropout_keys
from ..runtime.backend import Backend
from ..runtime.optimizer import CLIP, FlatAdamW, Group
from ..runtime.ranks import Ranks
from .compare import relative_error

_ROWS, _WIDTH, _HEADS, _DROPOUT = 48, 128, 2, 0.1
_OFFSETS = [0, 7, _ROWS]


def _matrices(count: int) -> Tensor:
    """Random values that bf16 holds exactly, so that both sides start from the same ones."""
    draws = torch.Generator().manual_seed(0)
    return torch.randn(count, _ROWS, _WIDTH, generator=draws).bfloat16()


def _ids(like: Tensor) -> Tensor:
    return torch.arange(_ROWS, device=like.device)


def _keys(like: Tensor) -> Tensor:
    return torch.from_numpy(dropout_keys(0, 0, _ROWS)).to(like.device)


# Each function below computes one thing from three matrices and a vector: by the op if `fused`, and
# otherwise by its formula.
def _rtd(fused: bool, x: Tensor, y: Tensor, z: Tensor, vector: Tensor) -> Tensor:
    weight, bias, replaced = vector[None] / 8, vector[:1], _ids(x) % 3 == 0
    if fused:
        return ops.rtd_loss(x, weight, bias, replaced)
    return F.binary_cross_entropy_with_logits(F.linear(x, weight, bias)[:, 0], replaced.double())


def _mlm(fused: bool, x: Tensor, y: Tensor, z: Tensor, vector: Tensor) -> Tensor:
    if fused:
        return ops.mlm_loss_and_sample(x, y / 8, vector[:_ROWS], _ids(x))[0]
    return F.cross_entropy(F.linear(x, y / 8, vector[:_ROWS]), _ids(x))


def _info_nce(fused: bool, x: Tensor, y: Tensor, z: Tensor, vector: Tensor) -> Tensor:
    if fused:
        return ops.info_nce(x, y, z[:, None], temperature=0.05)
    return F.cross_entropy(F.normalize(x) @ F.normalize(torch.cat([y, z])).T / 0.05, _ids(x))


def _gelu(fused: bool, x: Tensor, y: Tensor, z: Tensor, vector: Tensor) -> Tensor:
    return ops.bias_gelu(x, vector) if fused else F.gelu(x + vector)


def _layer_norm(fused: bool, x: Tensor, y: Tensor, z: Tensor, vector: Tensor) -> Tensor:
    if fused:
        return ops.dropout_add_layer_norm(x, y, vector, -vector, dropout=_DROPOUT, keys=_keys(x))
    total = keyed_dropout(x, _DROPOUT, _keys(x), 0) + y
    return F.layer_norm(total, (_WIDTH,), vector, -vector, 1e-12)


def _attention(fused: bool, x: Tensor, y: Tensor, z: Tensor, vector: Tensor) -> Tensor:
    qkv = torch.stack([x, y, z], 1).unflatten(2, (_HEADS, -1))
    if fused:
        offsets = torch.tensor(_OFFSETS, device=x.device)
        return ops.varlen_attention(qkv, offsets, dropout=_DROPOUT, keys=_keys(x)).flatten(1)
    outputs = []
    for start, end in pairwise(_OFFSETS):
        q, k, v = qkv[start:end].unbind(1)
        weights = (torch.einsum("ihd,jhd->ijh", q, k) / q.shape[2] ** 0.5).softmax(1)
        kept = keyed_dropout(weights.flatten(1), _DROPOUT, _keys(x)[start:end], 0)
        outputs.append(torch.einsum("ijh,jhd->ihd", kept.view_as(weights), v).flatten(1))
    return torch.cat(outputs)


OPS: dict[str, Callable[..., Tensor]] = {
    "rtd_loss": _rtd,
    "mlm_loss_and_sample": _mlm,
    "info_nce": _info_nce,
    "bias_gelu": _gelu,
    "dropout_add_layer_norm": _layer_norm,
    "varlen_attention": _attention,
}


def op_error(name: str, backend: Backend) -> float:
    """Over the result and the gradient of every input."""

    def results(fused: bool, matrices: Tensor) -> list[Tensor]:
        *inputs, upstream = matrices.unbind()
        inputs.append(upstream[0].float() if fused else upstream[0])
        inputs = [each.clone().requires_grad_() for each in inputs]
        out = OPS[name](fused, *inputs)
        grads = torch.autograd.grad(out, inputs, upstream if out.dim() else None, allow_unused=True)
        return [out.detach(), *(grad for grad in grads if grad is not None)]

    matrices = _matrices(4)
    actual = results(True, matrices.to(backend.device, backend.dtype))
    return relative_error(actual, results(False, matrices.double()))


def sampler_error(backend: Backend) -> float:
    """How far a draw lies outside the part of the running sum that its sample owns."""
    hidden, table = _matrices(2)
    uniform = torch.linspace(0.01, 0.99, _ROWS)
    moved = [each.to(backend.device, backend.dtype) for each in (hidden, table / 8)]
    _, samples = ops.mlm_loss_and_sample(
        moved[0], moved[1], None, _ids(moved[0]), uniform=uniform.to(backend.device)
    )
    running = F.pad((hidden.double() @ table.double().T / 8).softmax(1).cumsum(1), (1, 0))
    below, above = running.gather(1, samples.cpu()[:, None] + torch.arange(2)).unbind(1)
    return float(torch.maximum(below - uniform, uniform - above).clamp_min(0).max())


def embedding_error(backend: Backend) -> float:
    table, rows = _matrices(2).float()
    ids = _ids(table) ** 2 % 5
    expected = table.double() + F.one_hot(ids, _ROWS).double().T @ rows.double()
    table = table.to(backend.device)
    add_rows(table, ids.to(backend.device), rows.to(backend.device))
    return relative_error([table], [expected])


def update_error(backend: Backend, kind: type[FlatAdamW] = FlatAdamW) -> float:
    """Three clipped updates of a small matrix against `torch.optim.AdamW`, and its 16-bit copy."""
    start, *gradients = _matrices(4).float()
    ours = nn.ParameterDict({"weight": start.clone().to(backend.device)})
    optimizer = kind(ours, {"weight": Group(0.01, 1.0, True)}, replace(backend, ranks=Ranks()))
    weight, expected = ours["weight"], start.double().requires_grad_()
    plain = torch.optim.AdamW([expected], eps=1e-6, weight_decay=0.01)
    for number, gradient in enumerate(gradients, 1):
        lr = plain.param_groups[0]["lr"] = 0.1 * number
        weight.grad.add_(gradient.to(backend.device))
        optimizer.step(lr, number)
        expected.grad = gradient.double()
        nn.utils.clip_grad_norm_(expected, CLIP)
        plain.step()
    return relative_error(
        [weight.detach().cpu() - start, getattr(weight, "shadow", weight.detach())],
        [expected.detach() - start, weight.detach().to(backend.dtype)],
    )
