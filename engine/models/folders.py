"""A model's files: finding or downloading those that `transformers` would read, and writing them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..atomic import write_json, write_text
from ..data import tokenizer as tokenizer_files
from ..data.tokenizer import Tokenizer
from ..errors import UserError, check_format, first_line
from ..tensor_files import Damaged, read_tensors, write_tensors
from .inputs import HUB_ID, is_export, json_object
from .pooling import Pooling

FORMAT = 1
DETECTION_HEAD = "detection_head.safetensors"
# `transformers` takes the first of these that exists, and no other file.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")
_BESIDE_WEIGHTS = [
    DETECTION_HEAD,
    *_VOCABULARIES,
    "tokenizer*.json",
    "merges.txt",
    "bpe.codes",
    "special_tokens_map.json",
    "added_tokens.json",
]
# The Hub's client warns when no file matches, which config.json prevents.
_POOLING = ["config.json", "modules.json", "*Pooling/config.json", "sentence_bert_config.json"]


def _download_error(name: str, revision: str | None, error: BaseException) -> UserError:
    from huggingface_hub.errors import (
        GatedRepoError,
        RepositoryNotFoundError,
        RevisionNotFoundError,
    )

    causes = [error, error.__cause__]
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return UserError(
            f"{name} is a gated model. Accept its terms on its page on the Hub, then run "
            "`hf auth login` or set HF_TOKEN."
        )
    if any(isinstance(cause, RevisionNotFoundError) for cause in causes):
        return UserError(f"{name} has no revision {revision}. Check --revision.")
    if any(isinstance(cause, RepositoryNotFoundError) for cause in causes):
        return UserError(
            f"{name} is no folder here and no model on the Hub. Check the name. If the model is "
            "private, run `hf auth login` or set HF_TOKEN."
        )
    suspects = (
        "the name and the network" if revision is None else "the name, --revision and the network"
    )
    return UserError(
        f"{name} is no folder here and can't be downloaded ({first_line(error)}). Check "
        f"{suspects}, download it elsewhere and pass its folder, or train with --from-scratch."
    )


def _fetch(name: str, revision: str | None, patterns: list[str], all_needed: bool = False) -> Path:
    """The model's folder, with those of its files that match. Offline, some may be absent."""
    path = Path(name)
    if path.is_dir():
        if revision is not None:
            raise UserError(f"{name} is a folder, and --revision is for a model on the Hub.")
        return path
    if path.exists() or not HUB_ID.fullmatch(name) or (path.parent.name and path.parent.is_dir()):
        raise UserError(f"{name} is not a folder. Name a model's folder or a Hugging Face id.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # The Hub's client passes on its HTTP library's errors.
        # The cache may hold just the files that `transformers` took, and those are enough.
        if hasattr(error, "snapshot_path") and not all_needed:
            return Path(error.snapshot_path)
        raise _download_error(name, revision, error) from None


def read_config(name: str, revision: str | None = None) -> dict[str, Any]:
    folder = _fetch(name, revision, ["config.json", "adapter_config.json"])
    if is_export(name):
        raise UserError(
            f"{name} is an ONNX export, which can only predict. Pass the model that it was made from."
        )
    if (folder / "adapter_config.json").is_file():
        raise UserError(
            f"{name} holds a PEFT adapter, which would be left out. Merge it into its model with "
            "merge_and_unload(), and save that in a folder of its own."
        )
    if not (folder / "config.json").is_file():
        hint = f" Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
        raise UserError(f"{name} has no config.json, so it is not a model.{hint}")
    config = json_object(folder / "config.json")
    if not isinstance(ours := config.get("sentiwsp", {}), dict):
        raise UserError(f'The config.json of {name} can\'t be read: "sentiwsp" is not an object.')
    check_format(name, ours.get("format", FORMAT), FORMAT)
    return config


def _shard_names(index: Path) -> list[str]:
    try:
        return sorted(map(str, set(json.loads(index.read_bytes())["weight_map"].values())))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(f"{index} is damaged: {first_line(error)}") from None


def weight_files(name: str, config: dict[str, Any], revision: str | None = None) -> list[Path]:
    named = config.get("transformers_weights")
    for first in [str(named)] if named else _WEIGHTS:
        folder = _fetch(name, revision, [first, *_BESIDE_WEIGHTS])
        if (folder / first).is_file():
            names = _shard_names(folder / first) if first.endswith(".index.json") else [first]
            if names != [first]:
                _fetch(name, revision, names)
            for each in names:
                if Path(each).name != each or not (folder / each).is_file():
                    raise UserError(f"{name} has no file {each}, which should hold its weights.")
            return [folder / each for each in names] + list(folder.glob(DETECTION_HEAD))
    lacks = (
        f"its config.json names {named}"
        if named
        else "neither model.safetensors nor pytorch_model.bin"
    )
    raise UserError(f"{name} has no weights: {lacks}.")


def read_pooling(name: str, revision: str | None) -> Pooling | None:
    """Only `embed` needs it, so a model whose pooling can't be downloaded still trains."""
    try:
        folder = _fetch(name, revision, _POOLING, all_needed=True)
    except UserError:
        return Pooling(unknown=("pooling files that can't be downloaded now",))
    return Pooling.read(folder)


def read_weights(files: list[Path]) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for file in files:
        try:
            # `weights_only` refuses a pickle that would run code.
            weights |= (
                torch.load(file, "cpu", weights_only=True)
                if file.suffix == ".bin"
                else read_tensors(file)
            )
        except Damaged as error:
            raise UserError(
                f"{str(error).rstrip('.')}. Copy or download it again. If a run of yours wrote it, "
                "repeat that run's command without --overwrite to export it again."
            ) from None
        except PermissionError:
            raise
        except Exception as error:
            raise UserError(
                f"{file} is damaged, or holds more than tensors ({type(error).__name__})."
            ) from None
    return {name: value for name, value in weights.items() if isinstance(value, Tensor)}


def read_tokenizer(folder: Path, config: dict[str, Any], embeddings: int) -> Tokenizer:
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        raise UserError(f"{folder} has no tokenizer. Save one there with save_pretrained.")
    # Older versions of `transformers` keep part of a tokenizer in two more files when they save it.
    resaved = any(
        (folder / name).exists() for name in ("special_tokens_map.json", "added_tokens.json")
    )
    ours = "sentiwsp" in config and all((folder / name).is_file() for name in tokenizer_files.FILES)
    as_written = ours and (not resaved or config["model_type"].startswith("sentiwsp"))
    tokenizer = Tokenizer.read(folder) if as_written else Tokenizer.convert(folder)
    if (tokens := tokenizer.size) > embeddings:
        raise UserError(
            f"{folder} has a tokenizer of {tokens:,} tokens but {embeddings:,} embeddings."
        )
    return tokenizer


def write_model(
    folder: Path,
    config: dict[str, Any],
    weights: dict[str, Tensor],
    tokenizer: Tokenizer,
    max_length: int,
    token_types: bool,
) -> None:
    folder.mkdir(exist_ok=True)
    write_tensors(folder / "model.safetensors", weights, {"format": "pt"})
    write_text(folder / "tokenizer.json", tokenizer.build().to_str())
    write_json(
        folder / "tokenizer_config.json",
        tokenizer.portable_config(token_types) | {"model_max_length": max_length},
    )
    outdated = ("_name_or_path", "auto_map", "torch_dtype", "transformers_weights")
    config = {key: value for key, value in config.items() if key not in outdated}
    write_json(
        folder / "config.json",
        config | {"dtype": "float32", "sentiwsp": config.get("sentiwsp", {}) | {"format": FORMAT}},
    )
