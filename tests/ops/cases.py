"""Each public op beside its formula in plain PyTorch, which the tests evaluate in float64."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import sentiwsp_kernels as ops


@dataclass
class Case:
    make: Callable  # (rows, width) -> keyword tensors
    run: Callable
    formula: Callable
    loss: bool = False


def reduce(losses, reduction, count):
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / max(count, 1)}[reduction]


def rtd_formula(hidden, weight, bias, replaced, mask, reduction="mean"):
    z = F.linear(hidden, weight, bias)[..., 0]
    losses = F.binary_cross_entropy_with_logits(z, replaced.to(z.dtype), reduction="none")
    return reduce(losses * mask, reduction, mask.sum())


def mlm_formula(hidden, weight, bias, labels, reduction="mean"):
    logits = F.linear(hidden, weight, bias).reshape(-1, len(weight))
    losses = F.cross_entropy(logits, labels.reshape(-1), reduction="none").view(labels.shape)
    return reduce(losses, reduction, (labels != -100).sum())


def info_nce_formula(
    queries, positives, negatives=None, temperature=0.05, reduction="mean", similarity="cosine",
    symmetric=False, positive_ids=None, negative_ids=None,
):  # fmt: skip
    shape, width = queries.shape[:-1], queries.shape[-1]
    q, p = queries.reshape(-1, width), positives.reshape(-1, width)
    pool = p if negatives is None else torch.cat([p, negatives.reshape(-1, width)])

    def direction(a, b, others):
        if similarity == "cosine":
            a, b = F.normalize(a, dim=1), F.normalize(b, dim=1)
        scores, own = a @ b.T / temperature, torch.arange(len(a), device=a.device)
        if positive_ids is not None:
            ids = torch.cat([i.flatten() for i in (positive_ids, others) if i is not None])
            repeats = ids[: len(a), None] == ids
            repeats[own, own] = False
            scores = scores.masked_fill(repeats, -torch.inf)
        return F.cross_entropy(scores, own, reduction="none")

    losses = direction(q, pool, negative_ids)
    if symmetric:
        losses = (losses + direction(p, q, None)) / 2
    return reduce(losses.view(shape), reduction, len(q))


def attention_formula(qkv, offsets):
    parts = [qkv[:0, 0]]
    for start, end in itertools.pairwise(offsets.tolist()):
        q, k, v = qkv[start:end].permute(1, 2, 0, 3)
        parts.append(((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(0, 1))
    return torch.cat([*parts, qkv[offsets[-1] :, 0] * 0])


def make_mlm(rows, width, vocabulary=301):
    labels = torch.randint(vocabulary, (rows,))
    labels[1::4] = -100
    return {
        "hidden": torch.randn(rows, width),
        "weight": torch.randn(vocabulary, width) / width**0.5,
        "bias": torch.randn(vocabulary),
        "labels": labels,
    }


def make_attention(rows, width):
    cuts = torch.randint(rows + 1, (3,)).sort().values
    return {"qkv": torch.randn(rows, 3, 2, width), "offsets": F.pad(cuts, (1, 0)).int()}


def normal(**shapes):
    return {name: torch.randn(shape) for name, shape in shapes.items()}


CASES = {
    "rtd_loss": Case(
        lambda n, w: (
            normal(hidden=(n, w), bias=1)
            | {"weight": torch.randn(1, w) / w**0.5}
            | {"replaced": torch.rand(n) < 0.3, "mask": torch.arange(n) % 5 != 3}
        ),
        ops.rtd_loss,
        rtd_formula,
        loss=True,
    ),
    "mlm_loss_and_sample": Case(
        make_mlm, lambda **k: ops.mlm_loss_and_sample(**k)[0], mlm_formula, loss=True
    ),
    "info_nce": Case(
        lambda n, w: (
            normal(queries=(n, w), positives=(n, w), negatives=(n, 2, w))
            | {"temperature": torch.tensor(0.25)}
        ),
        ops.info_nce,
        info_nce_formula,
        loss=True,
    ),
    "bias_gelu": Case(
        lambda n, w: normal(x=(n, w), bias=w), ops.bias_gelu, lambda x, bias: F.gelu(x + bias)
    ),
    "dropout_add_layer_norm": Case(
        lambda n, w: normal(x=(n, w), residual=(n, w), weight=w, bias=w, x_bias=w),
        ops.dropout_add_layer_norm,
        lambda x, residual, weight, bias, x_bias: F.layer_norm(
            residual + x + x_bias, weight.shape, weight, bias, 1e-12
        ),
    ),
    "varlen_attention": Case(make_attention, ops.varlen_attention, attention_formula),
}
LOSSES = [name for name, case in CASES.items() if case.loss]
TOLERANCE = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def place(tensors, device, dtype=torch.float32):
    return {
        k: t.to(device, dtype if t.is_floating_point() else t.dtype) for k, t in tensors.items()
    }


def evaluate(function, tensors, upstream=None, **options):
    """The result, and the gradient of each float argument."""
    leaves = {k: t.detach().requires_grad_(t.is_floating_point()) for k, t in tensors.items()}
    out = function(**leaves, **options)
    if upstream is None:
        upstream = torch.arange(1.0, out.numel() + 1).sin().view(out.shape).bfloat16()
    floats = {k: t for k, t in leaves.items() if t.requires_grad}
    grads = torch.autograd.grad(out, list(floats.values()), upstream.to(out))
    return {"out": out.detach()} | dict(zip(floats, grads, strict=True))


def error(actual, expected):
    expected = expected.cpu().double()
    return ((actual.cpu().double() - expected).norm() / expected.norm().clamp_min(0.05)).item()


def assert_matches(case, tensors, tolerance=3e-5, upstream=None, **options):
    actual = evaluate(case.run, tensors, upstream, **options)
    expected = evaluate(case.formula, place(tensors, "cpu", torch.float64), upstream, **options)
    for name, value in expected.items():
        assert actual[name].shape == value.shape, name
        assert error(actual[name], value) < tolerance, name
