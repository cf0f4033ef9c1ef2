"""The settings that phases share, by topic. The rest of the engine takes a topic as a plain value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from .spec import AUTO, setting

LSTMS = ("bilstm", "bilstm-attention")
LONGEST = 8192  # tokens
FEW_LABELS = 1000  # A tenth of so few rows is too small to validate on, and too large to spare.


@dataclass(frozen=True)
class Run:
    output: str = setting(
        AUTO, "the run's folder, in which a stopped run is resumed (runs/PHASE)", free=True
    )
    overwrite: bool = setting(
        False, "start again, removing what an earlier run wrote to --output", free=True
    )
    seed: int = setting(0, "the number that every random draw follows from", high=2**63 - 1)


@dataclass(frozen=True)
class Start:
    """The model that a phase starts from."""

    preset: Literal["tiny", "mini", "small", "base", "large"] = setting(
        AUTO,
        "the model and the defaults to use (follows --model; without one, your own data gets base "
        "on a GPU, and on a CPU the best model that takes about ten minutes)",
    )
    model: str = setting(
        AUTO,
        "the Hugging Face id or the folder of a text encoder; to fine-tune, also bilstm or "
        "bilstm-attention",
        source=True,
    )
    revision: str | None = setting(
        None, "a branch, tag or commit of --model on the Hub (main)", source=True
    )
    from_scratch: bool = setting(
        False, "start from random weights of the preset's shape, which needs no network"
    )


@dataclass(frozen=True)
class CorpusOptions:
    """The text to pre-train on."""

    data: str | None = setting(
        None,
        "the text to pre-train on: a file, a folder, or a Hugging Face dataset as ID or ID:CONFIG "
        "(the training text of --train or --task, or else the bundled sample)",
        source=True,
    )
    lexicon: tuple[str, ...] | None = setting(
        None,
        "your own lists of sentiment words; the polarity phase needs their scores",
        source=True,
    )
    no_split: bool = setting(False, "take each row as one sentence")
    pack: bool = setting(False, "join a document's sentences into blocks of --max-length")
    max_sentences: int = setting(
        AUTO,
        "train on a seeded sample of this many (all; sentence: 500,000; with ratings or a "
        "teacher: 200,000)",
        low=1,
    )


@dataclass(frozen=True)
class LabelledData:
    train: str | None = setting(
        None,
        "labelled training data: a file, a folder of splits, or a folder with one folder a class",
        source=True,
    )
    valid: str | None = setting(
        None,
        "labelled validation data (a tenth of the training data, but see --folds)",
        source=True,
    )
    folds: int = setting(
        3,
        f"with no --valid and at most {FEW_LABELS:,} rows, train on all of them, and validate by "
        "this many folds; 1 skips validation, and 0 sets a tenth aside instead",
        high=20,
    )
    test: str | None = setting(None, "labelled test data, which is scored once", source=True)
    task: Literal["sst5", "mr", "imdb", "yelp2", "yelp5", "lap14", "res14"] | None = setting(
        None, "one of the paper's tasks (mr, the bundled sample)"
    )
    task_folder: str | None = setting(
        None, "the folder of your SemEval files, for lap14 and res14", source=True
    )
    problem: Literal["auto", "single-label", "multi-label", "regression"] = setting(
        "auto",
        "what the labels are; auto takes stars and other short scales for classes",
        free=True,  # The data's digest covers it.
    )


@dataclass(frozen=True)
class FileOptions:
    """How to read a file. What is left open is found from its content."""

    text_column: str | None = setting(
        None, "the column of texts, by name or by number from 0", source=True, or_number=True
    )
    label_column: str | None = setting(
        None,
        "the column of labels, by name or by number from 0; or one for each label, as A,B,C",
        source=True,
        or_number=True,
    )
    aspect_column: str | None = setting(
        None,
        "the column of aspects, by name or by number from 0, or none",
        source=True,
        or_number=True,
    )
    no_header: bool = setting(False, "take the first row as data", source=True)
    encoding: str = setting("utf-8", "the character encoding that text files are in", source=True)
    delimiter: str | None = setting(
        None, "the character between cells, or tab, or none (found from the content)", source=True
    )
    sheet: str | None = setting(
        None, "the sheet to read in an Excel workbook (the visible one with a table)", source=True
    )


@dataclass(frozen=True)
class Training:
    steps: int = setting(
        AUTO,
        "the number of updates; in the sentence phase, of those with hard negatives (0 for none)",
        per_phase=True,
    )
    batch_size: int = setting(
        AUTO, "sentences or queries in an update, over all ranks", low=1, high=2**20, per_phase=True
    )
    lr: float = setting(AUTO, "the peak learning rate", positive=True, high=1e38, per_phase=True)
    warmup: float = setting(
        AUTO, "the share of the steps over which the learning rate rises", high=1, per_phase=True
    )
    weight_decay: float = setting(
        AUTO, "the decay of all weights but biases and LayerNorm (0.01; Bi-LSTM: 0)", high=1
    )
    dropout: float | None = setting(
        None, "a dropout rate to use in place of the model's own", high=0.9
    )
    max_length: int = setting(
        AUTO,
        "the most tokens in a sequence (128; polarity: 512; to fine-tune, the model's own; Bi-LSTM: "
        "follows the data)",
        low=4,
        high=LONGEST,
        per_phase=True,
    )
    optimizer: Literal["adamw", "apex"] = setting(
        "adamw", "our fused AdamW, or FusedAdam from NVIDIA's apex", free=True
    )


@dataclass(frozen=True)
class Compute:
    device: str = setting("auto", "where to run: auto, cpu, cuda or cuda:N", free=True)
    precision: Literal["auto", "bf16", "fp32"] = setting(
        "auto", "the type of matrix products; auto takes bf16 where the device has it"
    )
    kernels: Literal["auto", "triton", "numba", "reference"] = setting(
        "auto",
        "the ops' implementation; auto takes Triton on a GPU, Numba on an x86 CPU, and else PyTorch",
        free=True,
    )
    micro_batch_size: int | None = setting(
        None, "the most sequences in one pass on one device, to save memory", low=1, free=True
    )
    activation_checkpointing: bool = setting(
        False, "recompute each layer in the backward pass, to save memory", free=True
    )
    no_cuda_graphs: bool = setting(False, "launch every kernel from Python", free=True)
    self_check: Literal["auto", "on", "off"] = setting(
        "auto",
        "compare one step with plain PyTorch before training; auto does so on a GPU",
        free=True,
    )


@dataclass(frozen=True)
class Logs:
    log_every: int | None = setting(
        None, "steps between log lines (a fiftieth of the run, at most 100)", low=1, free=True
    )
    save_every: int | None = setting(
        None, "steps between checkpoints (by the clock: a minute or more)", low=1, free=True
    )
    report_to: tuple[Literal["tensorboard", "wandb"], ...] | None = setting(
        None, "send the log to these trackers too", free=True
    )
    profile: bool = setting(False, "write trace.json and print where the time went", free=True)
