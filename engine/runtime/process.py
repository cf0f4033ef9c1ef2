"""What training sets for the whole process, and how a caller gets its own settings back."""

from __future__ import annotations

import csv
import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # The numbers of glibc's settings.
_LARGEST_BLOCK = (
    2**25
)  # glibc's own thresholds rise to this and to twice this, as blocks are freed.
_KERNELS = "SENTIWSP_KERNELS"


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, so every step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, _LARGEST_BLOCK)


def release_freed_memory() -> None:
    """For memory whose pieces are too small to serve what is allocated next."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _restore_allocator() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_BLOCK)
    release_freed_memory()


def _restore_kernels(choice: str | None) -> None:
    os.environ.pop(_KERNELS, None)
    os.environ.update({} if choice is None else {_KERNELS: choice})


@contextmanager
def borrowed(on_gpu: bool) -> Iterator[None]:
    """The block gets PyTorch's usual state, whatever the caller's is, and leaves the caller's as it was."""
    with ExitStack() as stack:
        stack.callback(_restore_allocator)
        stack.callback(_restore_kernels, os.environ.get(_KERNELS))
        stack.callback(csv.field_size_limit, csv.field_size_limit())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        gpus = range(torch.cuda.device_count() if on_gpu else 0)
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cuda" if on_gpu else "cpu", enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if on_gpu:
            # Setting a stream also makes its device the current one, so that is restored last.
            stack.callback(torch.cuda.set_device, torch.cuda.current_device())
            for gpu in gpus:
                stack.callback(torch.cuda.set_stream, torch.cuda.current_stream(gpu))
            stack.callback(torch.cuda.synchronize)
        yield
