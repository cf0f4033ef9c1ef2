"""Names the parts of a step, for Nsight Systems and for `--profile`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.profiler import record_function

RANGES = ("data", "forward", "backward", "optimizer", "refresh", "evaluation")


@contextmanager
def nvtx_range(name: str) -> Iterator[None]:
    with ExitStack() as stack:
        if torch.cuda.is_initialized():
            stack.enter_context(torch.cuda.nvtx.range(name))
        if torch.autograd._profiler_enabled():
            stack.enter_context(record_function(name))
        yield
