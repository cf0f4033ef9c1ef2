"""The hardware and versions behind a result, and how fast this device multiplies matrices."""

from __future__ import annotations

import platform
import re
from datetime import date
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from engine.config.topics import Compute
from engine.doctor import installed_versions
from engine.runtime.backend import Backend
from sentiwsp_kernels import form_for
from sentiwsp_kernels.products import linear

from .measure import Case, Runner, measure

_PACKAGES = ("sentiwsp", "torch", "triton", "numba", "transformers", "faiss-cpu", "faiss-gpu")


def _product(side: int, ours: bool, backend: Backend) -> Runner:
    a, b, out = torch.randn(3, side, side, dtype=backend.dtype, device=backend.device)
    return Runner(lambda: linear(a, b) if ours else torch.mm(a, b.T, out=out), 2 * side**3)


def matrix_rate(backend: Backend, compute: Compute) -> float:
    """FLOP/s: the best of several square products, in the precision that training uses.

    In fp32 it tries the engine's choice of library too.
    """
    sides = (4096, 8192) if backend.on_gpu else (1024, 2048, 4096)
    ways = product(sides, (False, True) if backend.dtype == torch.float32 else (False,))
    case = Case("matrix rate", "FLOP", {str(way): partial(_product, *way) for way in ways})
    return max(result.get("high", 0) for result in measure(case, compute, 3).values())


def describe(backend: Backend) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text() if info.is_file() else "")
    hardware = f"{named[1] if named else platform.machine()}, {torch.get_num_threads()} threads"
    installed = installed_versions()
    return {
        "date": date.today().isoformat(),
        "hardware": torch.cuda.get_device_name(backend.device) if backend.on_gpu else hardware,
        "precision": "fp32" if backend.dtype == torch.float32 else "bf16",
        "kernels": form_for(backend.device),
        "versions": {"python": platform.python_version()}
        | {name: installed[name] for name in _PACKAGES if name in installed},
    }
