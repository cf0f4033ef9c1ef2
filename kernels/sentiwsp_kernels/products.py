"""The matrix products of a linear layer, each by the fastest call that the device has.

None of these functions is known to autograd.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ._backend import form_for
from .sums import accumulate

_SMALL = 2**21  # Multiplications. Below this, calling oneDNN takes longer than they do.


@cache
def _onednn_for(dtype: torch.dtype) -> Any:
    usable = torch.backends.mkldnn.is_available() and (
        dtype == torch.float32
        or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )
    return import_module(f"{__package__}.cpu.products") if usable else None


def _onednn(x: Tensor, columns: int) -> Any:
    """The module `cpu.products`, if it is the one to multiply `x` by that many columns."""
    suits = x.is_cpu and x.numel() * columns >= _SMALL and form_for(x.device) == "numba"
    return _onednn_for(x.dtype) if suits else None


def keep_packed(weight: Any) -> None:
    """For a weight that will not change again. On a CPU, `linear` then packs it only once."""
    weight.packed = None


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """`x @ weight.T + bias`."""
    if onednn := _onednn(x, weight.shape[0]):
        return onednn.linear(x, weight, bias, out)
    if bias is None:
        return torch.mm(x, weight.T, out=out)
    return torch.addmm(bias, x, weight.T, out=out)


def plus_linear(total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """`total + x @ weight.T`, in the memory of `total`. A GPU's product adds as it writes."""
    if onednn := _onednn(x, weight.shape[0]):
        return onednn.plus_linear(total, x, weight)
    return total.addmm_(x, weight.T)


def add_outer_sum(total: Tensor, a: Tensor, b: Tensor, overwrite: bool = False) -> None:
    """Adds `a.mT @ b` to `total`, or puts it there. All three may have a batch axis.

    That is a weight's gradient if `a` is the output's and `b` is the input. `total` is fp32, or has
    the dtype of the other two.
    """
    if total.dim() == 2 and (onednn := _onednn(a, b.shape[1])):
        onednn.add_outer_sum(total, a, b, overwrite)
    elif a.dtype == total.dtype:
        add = total.addmm_ if total.dim() == 2 else total.baddbmm_
        add(a.mT, b, beta=int(not overwrite))
    elif a.is_cpu:  # A CPU has no product with a wider result.
        accumulate(total, a.mT @ b, None, overwrite)
    else:
        # Some versions of torch refuse an fp32 total in `addmm`, but none does in `baddbmm`.
        total, a, b = (each if each.dim() == 3 else each[None] for each in (total, a, b))
        torch.baddbmm(total, a.mT, b, out_dtype=torch.float32, beta=int(not overwrite), out=total)
