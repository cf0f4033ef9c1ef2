"""`engine.fit`: the training command as a function."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from .errors import FitError, Interrupted, UserError

if TYPE_CHECKING:
    from .config.settings import Settings
    from .inference.model import Model

Location = str | PathLike[str]
Data = Location | Iterable[Any]
Phase = Literal["word", "sentence", "polarity", "finetune", "all"]
SCRATCH_PREFIX = "sentiwsp-fit-"  # Of the temporary folder for data that is given in memory.
_DATA = ("train", "valid", "test", "data")


def fit(
    train: Data | None = None,
    *,
    valid: Data | None = None,
    test: Data | None = None,
    data: Data | None = None,
    model: Location | None = None,
    output: Location | None = None,
    phase: Phase | Sequence[Phase] | None = None,
    config: Location | Mapping[str, Any] | None = None,
    overwrite: bool | None = None,
    seed: int | None = None,
    preset: Literal["tiny", "mini", "small", "base", "large"] | None = None,
    revision: str | None = None,
    from_scratch: bool | None = None,
    folds: int | None = None,
    task: Literal["sst5", "mr", "imdb", "yelp2", "yelp5", "lap14", "res14"] | None = None,
    task_folder: Location | None = None,
    problem: Literal["auto", "single-label", "multi-label", "regression"] | None = None,
    text_column: str | int | None = None,
    label_column: str | int | Sequence[str] | None = None,
    aspect_column: str | int | None = None,
    no_header: bool | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    sheet: str | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    warmup: float | None = None,
    weight_decay: float | None = None,
    dropout: float | None = None,
    max_length: int | None = None,
    optimizer: Literal["adamw", "apex"] | None = None,
    device: str | None = None,
    precision: Literal["auto", "bf16", "fp32"] | None = None,
    kernels: Literal["auto", "triton", "numba", "reference"] | None = None,
    micro_batch_size: int | None = None,
    activation_checkpointing: bool | None = None,
    no_cuda_graphs: bool | None = None,
    self_check: Literal["auto", "on", "off"] | None = None,
    log_every: int | None = None,
    save_every: int | None = None,
    report_to: Literal["tensorboard", "wandb"]
    | Sequence[Literal["tensorboard", "wandb"]]
    | None = None,
    profile: bool | None = None,
    lexicon: Location | Sequence[Location] | None = None,
    no_split: bool | None = None,
    pack: bool | None = None,
    max_sentences: int | None = None,
    generator: Location | None = None,
    generator_layers: int | None = None,
    mask_share: float | None = None,
    p_w: float | None = None,
    rtd_weight: float | None = None,
    head_steps: int | None = None,
    inbatch_steps: int | None = None,
    refresh_every: int | None = None,
    top_k: int | None = None,
    negatives: int | None = None,
    sentiment_share: Sequence[float] | None = None,
    p_s: float | None = None,
    loss: Literal["nll", "triplet", "pairwise"] | None = None,
    similarity: Literal["cosine", "dot"] | None = None,
    temperature: float | None = None,
    margin: float | None = None,
    search: Literal["auto", "faiss", "torch"] | None = None,
    index: str | None = None,
    nprobe: int | None = None,
    no_overlap: bool | None = None,
    rating_column: str | int | None = None,
    teacher: Location | None = None,
    polarity_mask: float | None = None,
    epochs: int | None = None,
    class_weights: Literal["auto", "balanced", "none"] | None = None,
    select_by: Literal["accuracy", "macro_f1", "micro_f1", "mae", "rmse", "spearman"] | None = None,
    layer_decay: float | None = None,
    no_comparison: bool | None = None,
    no_calibration: bool | None = None,
) -> Model:
    """Trains as `python -m engine.train` does, and returns the model with its `summary`.

    `train`, `valid`, `test` and `data` each take a path, a DataFrame, a `datasets` object or a list.
    It fine-tunes on `train`, and pre-trains first if it is given unlabelled `data`. Every other
    keyword is the flag of that name, which `python -m engine.train --help` explains, and None is its
    default. `config` is a TOML file or a dict like one, such as `{"finetune": {"lr": 1e-4}}`.

    Without `output`, the run gets a new folder under `runs/`. Bad arguments and bad data raise an
    `engine.UserError`, which is a `ValueError` here, before any training.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX) as scratch:
        try:
            return _train(_requests(given, Path(scratch)), Path(scratch))
        except UserError as error:
            kind = Interrupted if isinstance(error, Interrupted) else FitError
            raise kind(_in_keywords(str(error), Path(scratch))) from None


def _in_keywords(message: str, scratch: Path) -> str:
    """The command's message, with keywords for its flags, and with no trace of the scratch files."""
    from .config.arguments import SPECS

    def keyword(found: re.Match[str]) -> str:
        name, word = found[1].replace("-", "_"), found[2] or ""
        if name not in (*SPECS, "config"):
            return found[0]
        if name in SPECS and SPECS[name].kind is bool:
            return f"{name}=True{word}"
        if name in SPECS and word.strip() in SPECS[name].choices:
            return f'{name}="{word.strip()}"'
        return f"{name}={word.strip()}" if word.strip().isdecimal() else f"`{name}`{word}"

    message = re.sub(rf"{re.escape(str(scratch))}.(\w+)(\.jsonl|\.parquet)?", r"`\1`", message)
    return re.sub(r"(?<![\w-])--([a-z][a-z-]*)( [\w-]+)?", keyword, message)


def _plain(value: Any) -> Any:
    """The value as a config file would hold it."""
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, PathLike):
        return fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _new_folder() -> str:
    return str(next(path for n in count(1) if not (path := Path("runs", f"fit-{n}")).exists()))


def _requests(given: dict[str, Any], scratch: Path) -> list[Settings]:
    from .config.arguments import SPECS, checked_tables, read_config, requests_for
    from .data.files.in_memory import as_path
    from .data.labelled.columns import joined_names

    data = {name: given.pop(name) for name in _DATA if name in given}
    given = _plain(given)
    config = given.pop("config", {})
    if not isinstance(config, str | dict):
        raise UserError("--config must be the path of a TOML file, or a dict like one.")
    tables = read_config(config) if isinstance(config, str) else checked_tables(config, "--config")
    if isinstance(columns := given.get("label_column"), list) and columns:
        given["label_column"] = joined_names(list(map(str, columns)))
    flags = {name: SPECS[name].checked(value, f"`{name}`") for name, value in given.items()}
    flags |= {name: fspath(as_path(name, each, scratch)) for name, each in data.items()}
    named = tables[""] | flags
    if "phase" not in named:
        if not named.keys() & {"train", "task"}:
            raise UserError(
                "--train is missing. Pass labelled data, or to pre-train only, name a --phase."
            )
        flags["phase"] = (
            "all" if named.keys() & {"data", "teacher", "rating_column"} else "finetune",
        )
    flags["output"] = named.get("output") or _new_folder()
    again = f"the same call, with output={flags['output']!r} and without overwrite"
    return requests_for(flags, tables, again)


def _train(requests: list[Settings], scratch: Path) -> Model:
    import signal

    from .inference.opening import open_model
    from .runtime import process, tracking
    from .runtime.backend import Backend
    from .runtime.run_folder import RunFolder
    from .training import train

    compute = requests[-1].compute
    with process.borrowed(Backend.choose(compute.device, compute.precision).on_gpu):
        try:
            train(requests, lambda line: tracking.say(_in_keywords(line, scratch)))
        except SystemExit as stop:  # The loop has saved, and ends as the command would.
            raise KeyboardInterrupt if stop.code == 128 + signal.SIGINT else stop from None
        folder = RunFolder(requests[-1].run.output)
        model = open_model(str(folder.path / "model"), compute)
    model.summary = folder.summary() or {}
    return model
