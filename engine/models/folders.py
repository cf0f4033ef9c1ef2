"""A model's files: finding or downloading them, reading them safely, and writing them."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from ..atomic import write_json, write_tensors, write_text
from ..data import tokenizer as tokenizer_files
from ..data.tokenizer import Tokenizer
from ..errors import UserError, check_format, first_line

FORMAT = 1
DETECTION_HEAD = "detection_head.safetensors"
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_TOKENIZER = [
    "tokenizer*.json",
    "vocab.*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
]


def _fetch(name: str, patterns: list[str]) -> Path:
    path = Path(name)
    if path.is_dir():
        return path
    if (
        path.exists()
        or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
        or (path.parent.name and path.parent.is_dir())
    ):
        raise UserError(f"{name} is not a folder. Name a model's folder or a Hugging Face id.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The Hub's client passes on its HTTP library's errors.
        raise UserError(
            f"{name} is no folder here and can't be downloaded ({first_line(error)}). Check the "
            "name and the network, download it elsewhere and pass its folder, or train with "
            "--from-scratch."
        ) from None


def read_config(name: str) -> dict[str, Any]:
    folder = _fetch(name, ["config.json"])
    if not (folder / "config.json").is_file():
        hint = f" Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
        raise UserError(f"{name} has no config.json, so it is not a model.{hint}")
    try:
        config = dict(json.loads((folder / "config.json").read_bytes()))
        version = config.get("sentiwsp", {}).get("format", FORMAT)
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"The config.json of {name} can't be read: {first_line(error)}") from None
    check_format(name, version, FORMAT)
    return config


def weight_files(name: str) -> list[Path]:
    for pattern in _WEIGHTS:
        folder = _fetch(name, [pattern, DETECTION_HEAD, *_TOKENIZER])
        if files := sorted(folder.glob(pattern)):
            return files + list(folder.glob(DETECTION_HEAD))
    raise UserError(f"{name} has no weights: neither model.safetensors nor pytorch_model.bin.")


def read_weights(files: list[Path]) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for file in files:
        try:
            # `weights_only` refuses a pickle that would run code.
            weights |= (
                torch.load(file, "cpu", weights_only=True)
                if file.suffix == ".bin"
                else load_file(file)
            )
        except Exception as error:
            raise UserError(
                f"{file} is damaged, or holds more than tensors ({type(error).__name__})."
            ) from None
    return {name: value for name, value in weights.items() if isinstance(value, Tensor)}


def read_tokenizer(folder: Path, config: dict[str, Any]) -> Tokenizer:
    if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.txt", "vocab.json")):
        raise UserError(f"{folder} has no tokenizer. Save one there with save_pretrained.")
    ours = "sentiwsp" in config and all((folder / name).is_file() for name in tokenizer_files.FILES)
    tokenizer = Tokenizer.read(folder) if ours else Tokenizer.convert(folder)
    if (tokens := tokenizer.size) > config["vocab_size"]:
        raise UserError(
            f"{folder} has a tokenizer of {tokens:,} tokens but {config['vocab_size']:,} embeddings."
        )
    return tokenizer


def files_digest(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()[:16]


def write_model(
    folder: Path,
    config: dict[str, Any],
    weights: dict[str, Tensor],
    tokenizer: Tokenizer,
    max_length: int,
) -> None:
    """The config goes last, so a folder that has one is whole."""
    folder.mkdir(exist_ok=True)
    write_tensors(folder / "model.safetensors", weights, {"format": "pt"})
    write_text(folder / "tokenizer.json", tokenizer.build().to_str())
    kept = {
        k: v
        for k, v in json.loads(tokenizer.config).items()
        if k not in ("is_local", "local_files_only", "name_or_path")
    }
    write_json(folder / "tokenizer_config.json", kept | {"model_max_length": max_length})
    config = {
        key: value for key, value in config.items() if key not in ("_name_or_path", "torch_dtype")
    }
    write_json(
        folder / "config.json",
        config | {"dtype": "float32", "sentiwsp": config.get("sentiwsp", {}) | {"format": FORMAT}},
    )
