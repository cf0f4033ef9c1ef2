"""safetensors files that carry a checksum in their metadata, which other readers pass over."""

from __future__ import annotations

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from . import checksums
from .atomic import replacing
from .errors import UserError, first_line

CHECKSUM = "sentiwsp_checksum"
_METADATA_AT = 8 + len('{"__metadata__":')  # The header follows its own length.


class Damaged(UserError):
    """A file's bytes are not those that were written."""


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = metadata | {CHECKSUM: checksums.of_tensors(tensors, metadata)}
    with replacing(path) as partial:
        try:
            save_file(tensors, partial, metadata)
        except SafetensorError as error:
            raise OSError(f"{path} can't be written: {error}") from None
        # safetensors writes metadata in a random order, and equal weights should be equal files.
        ordered = json.dumps(metadata, separators=(",", ":"), sort_keys=True).encode()
        with partial.open("rb+") as file:
            file.seek(_METADATA_AT)
            if sorted(file.read(len(ordered))) == sorted(ordered):
                file.seek(_METADATA_AT)
                file.write(ordered)


def read_metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "pt") as file:
            return dict(file.metadata() or {})
    except SafetensorError as error:
        raise Damaged(f"{path} is damaged: {first_line(error)}") from None


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Files of other programs, and of the first release, have no checksum to check."""
    metadata = read_metadata(path)
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    stored = metadata.pop(CHECKSUM, None)
    if stored is not None and stored != checksums.of_tensors(tensors, metadata):
        raise Damaged(f"{path} is damaged: its checksum does not match its content.")
    return tensors
