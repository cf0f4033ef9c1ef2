"""The doctor's checks. Each runs one part on this device and returns its error."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import sentiwsp_kernels as ops
from sentiwsp_kernels.adamw import adamw_step

from .data.draws import dropout_keys
from .data.ragged import Ragged
from .mining import forms, search
from .models.encoder import Encoder
from .models.layers import initialise
from .models.shape import Shape, electra_config
from .runtime.backend import Backend
from .runtime.graphs import Graphs

_ROWS, _WIDTH = 48, 128


class Skipped(Exception):
    """The part is not in use here."""


def _error(actual: list[Tensor], expected: list[Tensor]) -> float:
    pairs = [(a.cpu().double(), e.cpu().double()) for a, e in zip(actual, expected, strict=True)]
    return float(torch.stack([(a - e).norm() / e.norm() for a, e in pairs]).max())


def _run_op(name: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    draws = torch.Generator().manual_seed(0)
    x, y, table = torch.randn(3, _ROWS, _WIDTH, generator=draws).bfloat16().to(device, dtype)
    ids, vector = torch.arange(_ROWS, device=device), y[0].float()
    noise: dict[str, Any] = {
        "dropout": 0.1,
        "keys": torch.from_numpy(dropout_keys(0, 0, _ROWS)).to(device),
    }
    if name == "adamw_step":
        state, copy = (vector, x[0].float(), y[1].float(), y[2].float().abs()), y[3]
        adamw_step(state, copy, vector.new_tensor([0.1, 3, 2, 0]), lr_scale=1, decay=0.01, eps=1e-6)
        return [state[0], *state[2:], copy]
    x = x.clone().requires_grad_()
    calls: dict[str, Callable[[], Tensor]] = {
        "rtd_loss": lambda: ops.rtd_loss(x, vector[None] / 8, vector[:1], ids % 3 == 0),
        "mlm_loss_and_sample": lambda: ops.mlm_loss_and_sample(x, table / 8, vector[:_ROWS], ids)[
            0
        ],
        "info_nce": lambda: ops.info_nce(x, y, table[:, None]),
        "bias_gelu": lambda: ops.bias_gelu(x, vector),
        "dropout_add_layer_norm": lambda: ops.dropout_add_layer_norm(x, y, vector, vector, **noise),
        "varlen_attention": lambda: ops.varlen_attention(
            torch.stack([x, x + y, x - table], 1).unflatten(2, (2, -1)), ids[[0, 7, 45]], **noise
        ).flatten(1),
    }
    out = calls[name]()
    return [out.detach(), *torch.autograd.grad(out, x, table if out.dim() else None)]


def _op(name: str, backend: Backend) -> float:
    actual = _run_op(name, backend.device, backend.dtype)
    with mock.patch.dict(os.environ, SENTIWSP_KERNELS="reference"):
        return _error(actual, _run_op(name, torch.device("cpu"), torch.float32))


def _graph_replay(backend: Backend) -> float:
    if not backend.graphs:
        raise Skipped("no CUDA graphs here")
    model = Encoder(Shape.of("", electra_config(100, _WIDTH, 2, _WIDTH)))
    initialise(model, 0)
    model.to(backend.device)

    def embed(batch: dict[str, Tensor]) -> Tensor:
        return model.embed(batch, backend.dtype).float()

    def results(graphs: Graphs) -> list[Tensor]:
        """The first batch is captured, and the others have its shape."""
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)
        outputs = []
        for step, lengths in enumerate(([9, 40], [60, 3], [20, 21])):
            texts = Ragged.of(ids=[range(step, step + n) for n in lengths])
            texts.columns["keys"] = dropout_keys(0, step, texts.tokens)
            output, backward = graphs.forward(embed, texts.packed(backend.round_tokens))
            backward(output.sin())
            outputs.append(output)
        return [
            *outputs,
            torch.cat([w.grad.flatten() for w in model.parameters() if w.grad is not None]),
        ]

    return _error(results(Graphs(backend)), results(Graphs(replace(backend, graphs=False))))


def _extension(device: torch.device) -> float:
    if not forms.LIBRARY.is_file() or (
        device.type == "cuda" and type(forms.choose_form(device)[0]) is forms.TorchForm
    ):
        raise Skipped("the PyTorch form is in use")
    vectors, found = (
        torch.randn(_ROWS, 100, device=device),
        torch.rand(_ROWS, 64).argsort().to(device) - 1,
    )
    results = []
    for form in (forms.Extension(), forms.TorchForm()):
        bank, drawn = (
            torch.empty_like(vectors, dtype=torch.float16),
            found.new_empty(_ROWS, 7).int(),
        )
        form.write_bank(vectors, bank, True)
        form.draw(found, found[:, 3], 50, 12345, 10, drawn)
        results.append((bank, drawn))
    return _error([results[0][0]], [results[1][0]]) + int((results[0][1] != results[1][1]).sum())


def _search(choice: str, index: str | None, device: torch.device) -> float:
    """How far the scores of what it finds fall short of brute force."""
    if choice == "faiss" and not search.has_faiss(device):
        raise Skipped("FAISS is not installed for this device")
    bank = F.normalize(torch.randn(3000, 64, device=device))
    bank = bank.half() if device.type == "cuda" else bank
    searcher = search.choose_search(choice, device, len(bank), 64, index, 4)
    searcher.build(bank)
    scores = bank[:_ROWS].double() @ bank.double().T
    return _error([scores.gather(1, searcher(bank[:_ROWS], 101))], [scores.topk(101).values])


def checks(backend: Backend) -> dict[str, tuple[Callable[[], float], float]]:
    """Each check by name, with the error that it is allowed."""
    device, tolerance = backend.device, 1e-4 if backend.dtype == torch.float32 else 3e-2
    names = (
        "rtd_loss", "mlm_loss_and_sample", "info_nce", "bias_gelu", "dropout_add_layer_norm",
        "varlen_attention", "adamw_step",
    )  # fmt: skip
    return {
        **{name: (partial(_op, name, backend), tolerance) for name in names},
        "graph replay": (partial(_graph_replay, backend), 1e-3),
        "extension" + " (on the host)" * (not backend.on_gpu): (partial(_extension, device), 1e-3),
        "exact search": (partial(_search, "torch", None, device), 1e-3),
        "FAISS search": (partial(_search, "faiss", None, device), 1e-3),
        "FAISS index": (partial(_search, "faiss", "IVF4,Flat", device), 1e-3),
    }
