"""Chooses among an op's implementations, registers it with PyTorch and launches its kernels."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

HAS_TRITON = find_spec("triton") is not None
# The CPU kernels use the OpenMP runtime of PyTorch's Linux builds, x86's vectors, and LLVM 20's bf16.
HAS_NUMBA = (
    find_spec("numba") is not None
    and tuple(map(int, version("numba").split(".")[:2])) >= (0, 62)
    and os.environ.get("NUMBA_DISABLE_JIT", "0") == "0"
    and sys.platform == "linux"
    and torch.backends.openmp.is_available()
    and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
)
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
STAND_IN = 90  # The GPU that Triton's interpreter and the meta device stand for.

if HAS_TRITON:
    import triton.language as tl
    from triton import jit
else:  # Kernels stay plain functions that nothing calls.
    tl = None

    def jit(function: Any) -> Any:
        return function


_LIBRARY = torch.library.Library("sentiwsp", "DEF")


def form_for(device: torch.device) -> str:
    """The implementation that ops take on `device`: "triton", "numba" or "reference"."""
    choice, kind = os.environ.get("SENTIWSP_KERNELS") or "auto", device.type
    if choice == "auto":
        if kind == "cpu":
            return "numba" if HAS_NUMBA else "reference"
        return "triton" if HAS_TRITON and kind == "cuda" else "reference"
    if choice not in ("triton", "numba", "reference"):
        raise ValueError(
            f"SENTIWSP_KERNELS is {choice!r}. Set it to auto, triton, numba or reference."
        )
    if choice == "triton" and not HAS_TRITON:
        raise ValueError("The Triton kernels were asked for, but triton is not installed.")
    if choice == "triton" and kind != "cuda" and not INTERPRETED:
        raise ValueError("The Triton kernels need a CUDA device, or TRITON_INTERPRET=1.")
    if choice == "numba" and not (HAS_NUMBA and kind == "cpu"):
        raise ValueError(
            "The Numba kernels need numba 0.62 or later, and an x86 CPU with AVX2 under Linux."
        )
    return choice


class Kernel:
    """One computation in each implementation. The device of its first argument chooses among them.

    It takes contiguous tensors, checks nothing, and is unknown to autograd. The ops are built on
    these, and so is the trainer's encoder.
    """

    def __init__(self, *, triton: Callable[..., Any], numba: str | None, reference: Any) -> None:
        """`numba` names a function in the package `cpu`, which is imported when it is first used."""
        self.triton, self._in_cpu, self.reference = triton, numba, reference

    @cached_property
    def numba(self) -> Callable[..., Any]:
        if self._in_cpu is None:
            return self.reference
        module, name = self._in_cpu.split(".")
        return getattr(import_module(f"{__package__}.cpu.{module}"), name)

    def __call__(self, *args: Any) -> Any:
        return getattr(self, form_for(args[0].device))(*args)


def define(schema: str, implementation: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers `torch.ops.sentiwsp.<name>`. The implementation gets contiguous tensors and no autocast."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))

    def run(*args: Any) -> Any:
        with without_autocast(args[0].device):
            return implementation(*[a.contiguous() if isinstance(a, Tensor) else a for a in args])

    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sentiwsp::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.sentiwsp, name).default


def refuse_second_derivative(name: str) -> None:
    """Autograd can't see into an op's backward pass, and would take its gradient for a constant."""
    if torch.is_grad_enabled():  # In a backward pass, that means create_graph=True.
        raise RuntimeError(
            f"{name} has no second derivative, so it can't be differentiated with create_graph=True"
        )


def differentiable(op: Any, save: Callable[..., None], gradient: Callable[..., Any]) -> Any:
    """Registers the op's gradient, and returns what to call it through.

    The registered wrapper reads the schema on every call, which takes longer than a small op does.
    Eager calls go through a plain `autograd.Function` with the same two halves.
    """
    name = op.name().partition("::")[2]

    def backward(ctx: Any, *upstream: Any) -> Any:
        refuse_second_derivative(name)
        return gradient(ctx, *upstream)

    torch.library.register_autograd(op, backward, setup_context=save)

    def forward(ctx: Any, *args: Any) -> Any:
        save(ctx, args, output := op(*args))
        return output

    halves = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    eager: Any = type(name, (torch.autograd.Function,), halves)

    def call(*args: Any) -> Any:
        direct = torch.compiler.is_compiling() or not torch.is_grad_enabled()
        return op(*args) if direct else eager.apply(*args)

    return call


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def without_autocast(device: torch.device) -> Any:
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else nullcontext()


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Runs `kernel` on the device of its first argument; Triton would take the current one."""
    if 0 in grid:
        return
    device = args[0].device
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel[grid](*args, **options, enable_fp_fusion=True)


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def row_tile(width: int, elements: int) -> dict[str, int]:
    """A tile of whole rows with about `elements` values, at most 16 of them to a thread."""
    columns = power_of_two(width)
    rows = max(elements // columns, 1)
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": min(max(rows * columns // 512, 4), 16)}


def architecture(device: torch.device) -> int:
    """A GPU's compute capability, such as 80 for an A100."""
    if device.type != "cuda":
        return STAND_IN
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return {80: 108, 90: 132}[STAND_IN]
    return torch.cuda.get_device_properties(device).multi_processor_count
