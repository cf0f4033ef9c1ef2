"""Each op's forward and backward pass. The memory includes the inputs and their gradients."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import sentiwsp_kernels
from engine.runtime.backend import Backend

from .. import layouts, plain
from ..measure import ENGINE, Build, Case, Runner
from ..workload import Plan, Workload

_VOCABULARY = 30_522
Call = tuple[list[Tensor], dict[str, Any]]


def _arguments(op: str, rows: int, width: int, function: Any, backend: Backend) -> Call:
    def floats(*shape: int, scale: float = 1, dtype: torch.dtype = backend.dtype) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=backend.device).mul_(scale).requires_grad_()

    def whole(high: int) -> Tensor:
        return torch.randint(high, (rows,), device=backend.device)

    vector = partial(floats, dtype=torch.float32)
    if op == "rtd_loss":
        head = [vector(1, width, scale=0.02), vector(1)]
        return [floats(rows, width), *head, whole(5) == 0], {"mask": whole(20) > 0}
    if op == "mlm_loss_and_sample":
        head = [floats(_VOCABULARY, width, scale=0.02), floats(_VOCABULARY, scale=0)]
        return [floats(rows, width), *head, whole(_VOCABULARY)], {}
    if op == "info_nce":
        return [floats(rows, width), floats(rows, width)], {}
    if op == "bias_gelu":
        return [floats(rows, width), vector(width)], {}
    if op == "geglu":
        return [floats(rows, width)], {}
    if op == "rotary_embedding":
        return [
            floats(rows, 3, width // 64, 64),
            sentiwsp_kernels.rotary_angles(whole(512), 64),
        ], {}
    if op == "dropout_add_layer_norm":
        tensors = [floats(rows, width), floats(rows, width), vector(width), vector(width)]
        return tensors, {"x_bias": vector(width), "dropout": 0.1}
    # Sentences of about Wikipedia's lengths, cut off at `rows` tokens.
    qkv, ends = floats(rows, 3, width // 64, 64), torch.empty(rows).log_normal_(3.2, 0.5)
    offsets = F.pad(ends.clamp(4, 128).int().cumsum(0), (1, 0)).clamp_max(rows).unique()
    if function is None:
        return [qkv, offsets.to(backend.device)], {"dropout": 0.1}
    if function is _flash:
        options = {"longest": int(offsets.diff().max()), "dropout": 0.1}
        return [qkv, offsets.to(backend.device, torch.int32)], options
    packed = backend.put(layouts.pack(offsets.diff().numpy(), 64))
    return [qkv, packed["tokens0"], packed["mask0"], packed["places"]], {"dropout": 0.1}


def _flash(qkv: Tensor, offsets: Tensor, longest: int, dropout: float) -> Tensor:
    q, k, v = qkv.unbind(1)
    return plain.flash_attention(q, k, v, offsets, longest, dropout)


def _linear_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
    """PyTorch's own fused loss. It runs unchunked on a CPU, where that is faster."""
    options = None if hidden.is_cpu else torch.nn.LinearCrossEntropyOptions()
    return F.linear_cross_entropy(hidden, weight, labels, linear_bias=bias, options=options)


def _liger(hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
    loss = import_module("liger_kernel.transformers").LigerFusedLinearCrossEntropyLoss()
    return loss(weight, hidden, labels, bias)


def _cut(hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
    """Cut cross-entropy takes no bias. Ours is zero here, so the results still agree."""
    return import_module("cut_cross_entropy").linear_cross_entropy(hidden, weight, labels)


def _inf_cl(queries: Tensor, positives: Tensor) -> Tensor:
    loss = import_module("inf_cl").cal_flash_loss
    return loss(F.normalize(queries), F.normalize(positives), scale=20.0).mean()


_PEERS: dict[str, dict[str, Callable[..., Tensor]]] = {
    "mlm_loss_and_sample": {
        "F.linear_cross_entropy, no sample": _linear_cross_entropy,
        "liger-kernel, no sample": _liger,
        "cut-cross-entropy, no bias or sample": _cut,
    },
    "info_nce": {"inf-cl": _inf_cl},
    "varlen_attention": {
        "eager, without SDPA": partial(plain.packed_attention, sdpa=False),
        "flash attention": _flash,
    },
}


def _runner(
    op: str, rows: int, width: int, function: Any, compiled: bool, backend: Backend
) -> Runner:
    if function in (_liger, _cut, _inf_cl, _flash) and not backend.on_gpu:
        raise RuntimeError("needs a GPU")
    tensors, options = _arguments(op, rows, width, function, backend)
    function = function or getattr(sentiwsp_kernels, op)
    leaves = [t for t in (*tensors, *options.values()) if getattr(t, "requires_grad", False)]
    upstream: list[Tensor] = []

    def run(function: Any, **changed: float) -> list[Tensor]:
        out = function(*tensors, **options | changed)
        out = out[0] if isinstance(out, tuple) else out
        if not upstream:
            ramp = torch.arange(1.0, (*out.shape, 1)[out.dim() - 1] + 1, device=out.device).sin()
            upstream.append(
                (ramp if out.dim() else ramp[0]).expand_as(out).to(out.dtype).contiguous()
            )
        return [out.detach(), torch.autograd.grad(out, leaves, upstream, allow_unused=True)[0]]

    exact = {"dropout": 0.0} if "dropout" in options else {}
    evidence = [x.flatten()[:65_536].clone() for x in run(function, **exact)]
    timed = torch.compile(function) if compiled else function
    return Runner(lambda: run(timed), rows, evidence, warm=not (compiled or exact))


def _case(load: Workload, op: str, rows: int, width: int, name: str) -> Case:
    runner, eager = partial(_runner, op, rows, width), getattr(plain, op, plain.packed_attention)
    contenders: dict[str, Build] = {ENGINE: partial(runner, None, False)}
    contenders["eager"] = partial(runner, eager, False)
    if load.compiles and (
        load.on_gpu or rows < 32_768 or op == "rtd_loss"
    ):  # Else a CPU takes minutes.
        contenders["torch.compile"] = partial(runner, eager, True)
    contenders |= {peer: partial(runner, call, False) for peer, call in _PEERS.get(op, {}).items()}
    others = {"mlm_loss_and_sample": _VOCABULARY, "info_nce": rows}.get(op, 0)
    return Case(name, "rows", contenders, 6 * others * width, 5e-2)


def plan(load: Workload) -> Plan:
    sizes = {
        "rtd_loss": [(4096, 768), (65_536, 768)],
        "mlm_loss_and_sample": [(512, 128), (512, 768), (4096, 768), (65_536, 128)],
        "info_nce": [(32, 768), (512, 768), (4096, 768), (32_768, 768), (65_536, 128)],
        "varlen_attention": [(4096, 768)],
        "dropout_add_layer_norm": [(4096, 768)],
        "bias_gelu": [(4096, 3072)],
        "geglu": [(4096, 2304)],
        "rotary_embedding": [(4096, 768)],
    }
    for op, shapes in sizes.items():
        for rows, width in shapes[:2] if load.options.quick else shapes:
            # The largest sizes are narrowed for a CPU, where they would take minutes a round.
            width = 768 if load.on_gpu and rows == 65_536 else width
            yield f"{op}, {rows:,} × {width:,}", partial(_case, load, op, rows, width)
