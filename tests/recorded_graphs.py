"""CUDA graphs without a GPU: operator calls are recorded once and replayed on the same buffers.

As in a real graph, a capture changes no existing tensor, its results hold nothing until a replay,
and no Python runs in a replay. So a value that came from the host stays as it was when captured.
"""

import gc
import math
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.on_meta import launches_sent_to, run_implementation
from engine.runtime.backend import Backend
from sentiwsp_kernels import _backend, form_for, products

HOST_READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2"}


class GpuShaped(Backend):
    """Runs on the CPU, with the batch shapes of a GPU."""

    on_gpu = True


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def buffers(tree):
    """The same memory, unknown to autograd, and with shapes that no later call can change."""
    return tree_map_only(
        torch.Tensor,
        lambda t: torch.empty(0, dtype=t.dtype).set_(
            t.untyped_storage(), t.storage_offset(), t.shape, t.stride()
        ),
        tree,
    )


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.made, self.before = [], {}, {}

    def _keep_values(self, written):
        for tensor in written:
            if address(tensor) not in self.made and address(tensor) not in self.before:
                storage = tensor.untyped_storage()
                self.before[address(tensor)] = storage, storage.clone()

    def _record(self, function, args, kwargs, results):
        self.calls.append((function, *buffers((args, kwargs, results)), torch.is_grad_enabled()))

    def launch(self, real, kernel, grid, *args, **options):
        with _disable_current_modes():
            self._keep_values(tensors(args))
            self._record(partial(real, kernel, grid), args, options, [])
            real(kernel, grid, *args, **options)  # Later calls may index with what it writes.

    def run_kernel(self, real, kernel, *args):
        """The CPU's implementations read their lengths on the host, so each is replayed whole."""
        if form_for(args[0].device) == "triton" or _get_current_dispatch_mode() is not self:
            return real(kernel, *args)
        with _disable_current_modes():
            self._keep_values(tensors(args))
            result = real(kernel, *args)
            self._record(partial(real, kernel), args, {}, self._new(result, args))
        return result

    def _new(self, result, arguments):
        inputs = {address(each) for each in tensors(arguments)}
        new = [(n, t) for n, t in enumerate(tensors(result)) if address(t) not in inputs]
        self.made |= {address(tensor): buffers(tensor) for _, tensor in new}
        return new

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.overloadpacket.__name__ in HOST_READS:
            raise RuntimeError(f"{op} reads from the device, which a capture does not permit")
        if op.namespace == "sentiwsp" and form_for(args[0].device) == "triton":
            with self:  # Its launcher is Python too, so what it launches is recorded instead.
                return run_implementation(op, args)
        schema = op._schema.arguments
        given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
        written = tensors([given.get(each.name) for each in schema if each.is_write])
        self._keep_values(written)
        result = op(*args, **kwargs)
        new = self._new(result, (args, kwargs))
        if new or (written and torch.Tag.inplace_view not in op.tags):
            self._record(op, args, kwargs, new)
        return result

    @contextmanager
    def capturing(self):
        assert not gc.isenabled(), "the collector could free another graph during this capture"
        try:
            real = _backend.Kernel.__call__
            whole = mock.patch.object(
                _backend.Kernel, "__call__", lambda *a: self.run_kernel(real, *a)
            )
            with launches_sent_to(partial(self.launch, _backend.launch)), whole, self:
                yield
        finally:
            for storage, values in self.before.values():
                storage.copy_(values)
        for tensor in self.made.values():
            if tensor.is_floating_point():
                tensor.untyped_storage().fill_(255)  # NaN, in every floating-point type.

    def replay(self):
        for function, args, kwargs, results, learning in self.calls:
            with torch.set_grad_enabled(learning):  # The CPU's LSTM kernel looks at this.
                fresh = tensors(function(*args, **kwargs))
            for number, buffer in results:
                buffer.copy_(fresh[number])


@contextmanager
def recorded_graphs():
    """Puts `RecordedGraph` in the place of CUDA's graphs."""
    with ExitStack() as stack:
        stack.enter_context(
            mock.patch.multiple(
                torch.cuda,
                CUDAGraph=RecordedGraph,
                graph=lambda graph, *_: graph.capturing(),
                graph_pool_handle=object,
                current_stream=object,
            )
        )
        # A batch is copied on its way to a GPU, so a graph's inputs are never the host's arrays.
        stack.enter_context(
            mock.patch.object(Backend, "staged", lambda _, a: torch.as_tensor(a).clone())
        )
        stack.enter_context(mock.patch.object(products, "_SMALL", math.inf))  # A GPU has no oneDNN.
        yield
