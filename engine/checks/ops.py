"""Each op on this device against its formula in float64. Every check returns a relative error."""

from __future__ import annotations

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sentiwsp_kernels as ops
from sentiwsp_kernels.embedding import add_rows

from ..data.draws import dropout_keys
from ..models.copies import Bf16Copies
from ..models.groups import Group
from ..runtime.backend import Backend
from ..runtime.optimizer import CLIP, FlatAdamW
from ..runtime.ranks import Ranks
from .cases import CASES, evaluate, place
from .compare import relative_error

_ROWS, _WIDTH, _DROPOUT = 48, 64, 0.1


def _matrices(count: int) -> Tensor:
    """Random values that bf16 holds exactly, so that both sides start from the same ones."""
    draws = torch.Generator().manual_seed(0)
    return torch.randn(count, _ROWS, _WIDTH, generator=draws).bfloat16()


def _ids(like: Tensor) -> Tensor:
    return torch.arange(_ROWS, device=like.device)


def op_error(name: str, backend: Backend) -> float:
    """The largest error in the op's result or in the gradient of any input."""
    case = CASES[name]
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        tensors = place(case.make(_ROWS, _WIDTH), "cpu", torch.bfloat16)
    options = {"dropout": _DROPOUT} if case.drops else {}
    if case.drops:
        tensors["keys"] = torch.from_numpy(dropout_keys(0, 0, _ROWS))
    actual = evaluate(case.run, place(tensors, backend.device, backend.dtype), None, **options)
    expected = evaluate(case.formula, place(tensors, "cpu", torch.float64), None, **options)
    return relative_error(list(actual.values()), list(expected.values()))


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
    copies = Bf16Copies(ours, {"weight": Group(0.01, 1.0, True)}, backend.dtype)
    optimizer = kind(copies, replace(backend, ranks=Ranks()))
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
        [weight.detach().cpu() - start, getattr(weight, "bf16_copy", weight.detach())],
        [expected.detach() - start, weight.detach().to(backend.dtype)],
    )
