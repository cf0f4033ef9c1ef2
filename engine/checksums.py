"""Checksums that show whether stored bytes have changed by accident.

They are CRC-32 over pieces, taken on every core. That is several times as fast as a disk, so it
adds little to a save or a start. It is no defence against someone who means to change a file.
"""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

_PIECE = 2**24  # bytes. A stored checksum depends on this number.
_THREADS = 8


def sha256_of(pieces: Iterable[bytes]) -> str:
    """The hash of the pieces end to end. It tells whether a run's input is still the same."""
    hashed = hashlib.sha256()
    for piece in pieces:
        hashed.update(piece)
    return hashed.hexdigest()


def digest(value: object) -> str:
    """A hash of anything that JSON can hold."""
    return sha256_of([json.dumps(value, sort_keys=True).encode()])[:32]


def blocks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(2**20):
            yield block


def _of_piece(path: Path, start: int) -> int:
    crc = 0
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        for _ in range(_PIECE >> 20):  # A mebibyte stays in the cache between reading and summing.
            if not (block := file.read(2**20)):
                break
            crc = zlib.crc32(block, crc)
    return crc


def of_files(paths: Iterable[Path]) -> str:
    sizes = [(path, path.stat().st_size) for path in paths]
    pieces = [(path, start) for path, size in sizes for start in range(0, size, _PIECE)]
    if sum(size for _, size in sizes) < len(pieces) * 2**20:  # Threads would slow small files down.
        crcs = [_of_piece(*piece) for piece in pieces]
    else:
        with ThreadPoolExecutor(_THREADS) as pool:
            crcs = list(pool.map(lambda piece: _of_piece(*piece), pieces))
    return digest([[size for _, size in sizes], crcs])


def of_tensors(tensors: Mapping[str, Tensor], facts: Any) -> str:
    """Covers the names, shapes and values of contiguous tensors on the host, and `facts`."""
    import torch

    names = sorted(tensors)
    raw = [tensors[name].reshape(-1).view(torch.uint8).numpy() for name in names]
    pieces = [each[start : start + _PIECE] for each in raw for start in range(0, len(each), _PIECE)]
    with ThreadPoolExecutor(_THREADS) as pool:
        crcs = list(pool.map(zlib.crc32, pieces))
    layout = [[name, str(tensors[name].dtype), list(tensors[name].shape)] for name in names]
    return digest([layout, crcs, facts])
