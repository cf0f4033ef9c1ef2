"""Runs the GPU path on the meta device, where a host read or a stray CPU tensor raises."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sentiwsp_kernels import _backend

_LAUNCH = _backend.launch
_PRODUCTS = {"matmul", "mm", "addmm", "bmm", "baddbmm"}
_NO_WORK = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh"}
_ONLY_WRITE = {"copy", "zero", "fill", "zeros_like", "ones_like", "new_zeros", "new_ones"}


class Launch(NamedTuple):
    """A Triton kernel, with what it was given."""

    kernel: Any
    args: tuple[Any, ...]
    options: dict[str, Any]


class Work(NamedTuple):
    """One Triton kernel or PyTorch operator that the GPU would run."""

    name: str
    moved: int  # The bytes that it reads and writes, or 0 for a matrix product.


@contextmanager
def launches_sent_to(function: Callable[..., None]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("sentiwsp_kernels.") and vars(module).get("launch") is _LAUNCH:
                stack.enter_context(mock.patch.object(module, "launch", function))
        yield


def run_implementation(op: Any, args: Any) -> Any:
    """The CPU key holds a registered op's real implementation, whatever the device."""
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)


def _bytes(*trees: Any) -> int:
    tensors = [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]
    return sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)


def _moved(name: str, args: Any, result: Any) -> int:
    """Each tensor counts once as it is read and once as it is written, and a table by the rows used."""
    if name in _PRODUCTS:
        return 0
    if name in ("index_select", "index"):
        return 2 * _bytes(result)
    if name in ("index_add", "index_copy"):
        return 3 * _bytes(args[3])
    return _bytes(args[name in _ONLY_WRITE :], args[0] if result is None else result)


class TritonOnMeta(TorchDispatchMode):
    """Sends each op to its Triton implementation, and records kernels instead of running them."""

    def __init__(self, architecture: int = 90) -> None:
        super().__init__()
        self._architecture = architecture

    def __enter__(self) -> TritonOnMeta:
        self.launches: list[Launch] = []
        self.calls: list[tuple[Any, Any]] = []  # PyTorch's operators, with their arguments.
        self.work: list[Work] = []
        self._patches = ExitStack()
        self._patches.enter_context(mock.patch.dict(os.environ, SENTIWSP_KERNELS="triton"))
        self._patches.enter_context(
            mock.patch.multiple(_backend, INTERPRETED=True, STAND_IN=self._architecture)
        )
        self._patches.enter_context(launches_sent_to(self._record))
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._patches.close()
        super().__exit__(*error)

    def _record(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        assert all(a.is_meta and a.is_contiguous() for a in args if torch.is_tensor(a))
        assert grid[0] < 2**31 and all(size <= 65_535 for size in grid[1:]), "past CUDA's limits"
        self.launches.append(Launch(kernel, args, options))
        name = kernel_name(kernel)
        if name == "embedding._kernel":
            args = (args[3],) * 3
        elif name == "_mlm_rows._row_kernel":  # It overwrites its logits.
            args = (args[0], *args)
        self.work.append(Work(name, _bytes(args)))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "sentiwsp":
            with reentered(self):
                return run_implementation(op, args)
        self.calls.append((op, args))
        name = op.overloadpacket.__name__.removesuffix("_")
        if op is torch.ops.aten.baddbmm.dtype_out:  # Only CUDA has it, so its checks are here.
            total, a, b = args[:3]
            assert torch.bmm(a, b).shape == total.shape and total.dtype == args[3]
            result = kwargs["out"]
        else:
            result = op(*args, **(kwargs or {}))
        on_device = any(getattr(leaf, "is_meta", False) for leaf in tree_leaves((args, result)))
        if on_device and not (op.is_view or name in _NO_WORK or op.namespace == "profiler"):
            self.work.append(Work(name, _moved(name, args, result)))
        return result


@contextmanager
def reentered(mode: TorchDispatchMode) -> Iterator[None]:
    """A mode is off while it handles a call. This lets it see what that call does in turn."""
    TorchDispatchMode.__enter__(mode)
    try:
        yield
    finally:
        TorchDispatchMode.__exit__(mode, None, None, None)


def kernel_name(kernel: Any) -> str:
    return f"{kernel.fn.__module__.split('.')[-1]}.{kernel.fn.__name__}"
