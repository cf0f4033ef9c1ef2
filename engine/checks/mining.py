"""The refresher's parts on this device, against plain PyTorch. Every check returns an error."""

from __future__ import annotations

import platform

import torch
import torch.nn.functional as F

from ..mining import operations, search
from .compare import Skipped, relative_error

TOLERANCE = 1e-3
_QUERIES = 48


def extension_error(device: torch.device) -> float:
    if not operations.LIBRARY.is_file() or (
        device.type == "cuda"
        and type(operations.choose_operations(device)[0]) is operations.TorchOperations
    ):
        raise Skipped("the PyTorch implementation is in use")
    vectors = torch.randn(_QUERIES, 100, device=device)
    found = torch.rand(_QUERIES, 64).argsort().to(device) - 1
    banks = vectors.new_empty(2, *vectors.shape, dtype=torch.float16)
    drawn = found.new_empty(2, _QUERIES, 7, dtype=torch.int32)
    for chosen, bank, out in zip(
        (operations.Extension(), operations.TorchOperations()), banks, drawn, strict=True
    ):
        chosen.write_bank(vectors, bank, True)
        chosen.draw(found, found[:, 3], 50, 12345, 10, out)
    return relative_error([banks[0]], [banks[1]]) + int((drawn[0] != drawn[1]).sum())


def search_error(choice: str, index: str | None, device: torch.device) -> float:
    """How far the scores of what it finds fall short of brute force."""
    if choice == "faiss" and platform.system() == "Darwin":
        raise Skipped("on macOS a run uses FAISS only when it is asked to")
    if choice == "faiss" and not search.has_faiss(device):
        raise Skipped("FAISS is not installed for this device")
    bank = F.normalize(torch.randn(3000, 64, generator=torch.Generator().manual_seed(0)))
    bank = bank.to(device, torch.float16) if device.type == "cuda" else bank
    searcher = search.choose_search(choice, device, len(bank), 64, index, 4)
    searcher.build(bank)
    scores = bank[:_QUERIES].double() @ bank.double().T
    found = searcher(bank[:_QUERIES], 101)
    return relative_error([scores.gather(1, found)], [scores.topk(101).values])
