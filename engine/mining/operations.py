"""The refresher's three device operations, in PyTorch and in the CUDA extension (`csrc/`)."""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_int64, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

LIBRARY = Path(__file__).with_name("librefresher.so")
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_WRITE = [c_void_p, c_int, c_int64, c_int, c_int, c_void_p]
_DRAW = [c_void_p, c_void_p, c_int64, c_int, c_int, c_int, c_uint32, c_int64, c_void_p]
_SIGNATURES: dict[str, list[Any]] = {
    "check": [c_int],
    "hand_over": [c_int, c_void_p, c_void_p],
    "write_bank": [*_WRITE, c_int, c_void_p],
    "draw": [*_DRAW, c_int, c_void_p],
    "write_bank_on_host": _WRITE,
    "draw_on_host": _DRAW,
}


def _mix(x: Tensor) -> Tensor:
    """A one-to-one scramble of 32 bits; `mix` in the extension."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x46CA68B5)):
        x = (x ^ x >> shift) * factor & 0xFFFFFFFF
    return x ^ x >> 16


class TorchOperations:
    name = "PyTorch"

    def hand_over(self, source: torch.cuda.Stream, target: torch.cuda.Stream) -> None:
        """`target` goes on only when `source` has done all that is queued on it now."""
        target.wait_stream(source)

    def write_bank(self, vectors: Tensor, bank: Tensor, normalise: bool) -> None:
        bank.copy_(F.normalize(vectors.float()) if normalise else vectors)

    def draw(
        self, found: Tensor, positives: Tensor, top_k: int, key: int, first: int, out: Tensor
    ) -> None:
        """Fills `out` [queries, t] from each query's first `top_k` hits that are not -1 or itself.

        A hit's turn is a hash of its id and the query's number, so the draw does not depend on how
        a search orders near ties. A row with too few hits ends in -1.
        """
        usable = (found >= 0) & (found != positives[:, None])
        usable &= usable.cumsum(1) <= top_k
        queries = torch.arange(first, first + len(found), device=found.device)
        turns = _mix((found ^ _mix(queries ^ key)[:, None]) & 0xFFFFFFFF).masked_fill_(
            ~usable, 2**32
        )
        turns, places = turns.topk(out.shape[1], largest=False)
        out.copy_(found.gather(1, places).masked_fill_(turns == 2**32, -1))


class Extension(TorchOperations):
    """On CPU tensors it runs the kernels' own functions on the host, for tests."""

    name = "CUDA extension"

    def __init__(self) -> None:
        self._library = ctypes.CDLL(str(LIBRARY))
        for name, arguments in _SIGNATURES.items():
            function = getattr(self._library, f"sentiwsp_{name}")
            function.argtypes, function.restype = arguments, ctypes.c_char_p

    def call(self, name: str, *arguments: object) -> None:
        if error := getattr(self._library, f"sentiwsp_{name}")(*arguments):
            raise RuntimeError(f"the CUDA extension's {name} failed: {error.decode()}")

    def _launch(self, name: str, device: torch.device, *arguments: object) -> None:
        raw = [a.data_ptr() if isinstance(a, Tensor) else a for a in arguments]
        if device.type == "cpu":
            self.call(f"{name}_on_host", *raw)
        else:
            self.call(name, *raw, device.index, torch.cuda.current_stream(device).cuda_stream)

    def hand_over(self, source: torch.cuda.Stream, target: torch.cuda.Stream) -> None:
        self.call("hand_over", source.device.index, source.cuda_stream, target.cuda_stream)

    def write_bank(self, vectors: Tensor, bank: Tensor, normalise: bool) -> None:
        assert bank.dtype == torch.float16 and bank.is_contiguous() and bank.shape == vectors.shape
        vectors = (vectors if vectors.dtype in _DTYPES else vectors.float()).contiguous()
        self._launch(
            "write_bank", bank.device, vectors, _DTYPES[vectors.dtype], *bank.shape, normalise, bank
        )

    def draw(
        self, found: Tensor, positives: Tensor, top_k: int, key: int, first: int, out: Tensor
    ) -> None:
        assert (
            found.dtype == positives.dtype == torch.int64
            and out.dtype == torch.int32
            and out.is_contiguous()
        )
        self._launch(
            "draw",
            out.device,
            found.contiguous(),
            positives.contiguous(),
            *found.shape,
            top_k,
            out.shape[1],
            key,
            first,
            out,
        )


def choose_operations(device: torch.device) -> tuple[TorchOperations, str]:
    """The operations to use, and what a run says about them."""
    reason = (
        "no GPU"
        if device.type != "cuda"
        else "the CUDA extension was not built: no nvcc at install"
    )
    if device.type == "cuda" and LIBRARY.is_file():
        try:
            extension = Extension()
            extension.call("check", device.index)
            return extension, extension.name
        except (OSError, RuntimeError) as error:  # Such as a driver older than the build's CUDA.
            reason = str(error)
    return TorchOperations(), f"PyTorch implementation ({reason})"
