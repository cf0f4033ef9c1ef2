"""A linear layer's products on a CPU, through oneDNN. `products.py` one level up has their formulas.

PyTorch would give fp32 products to MKL, which runs at half of oneDNN's speed on AMD's recent cores.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .packing import packed
from .sums import accumulate, add_halves
from .transposing import transposed

_ROWS_TO_PACK, _ROWS_TO_HALVE = 256, 512  # With fewer, neither pays.
# With AVX2 alone, oneDNN takes up to twice as long as MKL for a weight's gradient.
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _kept_packed(weight: Any) -> Tensor:
    if weight.packed is None:
        weight.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _ROWS_TO_PACK)
    return weight.packed


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if out is not None and bias is None and x.dtype == torch.bfloat16:
        return torch.mm(x, weight.T, out=out)  # That is oneDNN too, and needs no copy.
    if hasattr(weight, "packed"):
        weight = _kept_packed(weight)
    elif x.shape[0] >= _ROWS_TO_PACK:
        weight = packed(weight)
    result = _product(x, weight, bias)
    return result if out is None else out.copy_(result)


def plus_linear(total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    accumulate(total, linear(x, weight, None, None), None, False)  # oneDNN's own sum is slower.
    return total


def add_outer_sum(total: Tensor, a: Tensor, b: Tensor, overwrite: bool) -> None:
    rows, width = a.shape
    in_fp32 = a.dtype == torch.float32
    if in_fp32 and _HAS_AVX512:
        # oneDNN needs the first factor's rows in one piece, so the narrower one is turned.
        if width <= b.shape[1]:
            accumulate(total, _product(transposed(a), b.T), None, overwrite)
        else:
            transposed(_product(transposed(b), a.T), total, adds=not overwrite)
    elif not in_fp32 and rows >= max(_ROWS_TO_HALVE, width // 8) and rows % 2 == 0:
        # Both factors have to be packed. Given each half of the rows apart, threads share that work.
        halves = torch.bmm(a.view(2, rows // 2, -1).mT, b.view(2, rows // 2, -1))
        add_halves(total, halves, overwrite)
    elif total.dtype == a.dtype:
        total.addmm_(a.T, b, beta=int(not overwrite))
    else:
        accumulate(total, a.T @ b, None, overwrite)
