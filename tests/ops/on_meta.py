"""Runs the Triton launchers on the meta device, where a host read or a stray CPU tensor raises."""

import os
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sentiwsp_kernels import _backend


@contextmanager
def launches_sent_to(function):
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("sentiwsp_kernels.") and hasattr(module, "launch"):
                stack.enter_context(mock.patch.object(module, "launch", function))
        yield


def run_implementation(op, args):
    """The CPU key holds a registered op's real implementation, whatever the device."""
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)


class TritonOnMeta(TorchDispatchMode):
    """Sends each registered op to its Triton form, and records kernels instead of running them."""

    def __enter__(self):
        self.launches, self.calls, self.patches = [], [], ExitStack()
        self.patches.enter_context(mock.patch.dict(os.environ, SENTIWSP_KERNELS="triton"))
        self.patches.enter_context(mock.patch.object(_backend, "INTERPRETED", True))
        self.patches.enter_context(launches_sent_to(self.record))
        return super().__enter__()

    def __exit__(self, *error):
        self.patches.close()
        return super().__exit__(*error)

    def record(self, kernel, grid, *args, **options):
        assert all(a.is_meta and a.is_contiguous() for a in args if torch.is_tensor(a))
        assert grid[0] < 2**31 and all(size <= 65_535 for size in grid[1:]), "past CUDA's limits"
        self.launches.append((kernel, args, options))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "sentiwsp":
            return run_implementation(op, args)
        self.calls.append((op, args))
        return op(*args, **(kwargs or {}))
