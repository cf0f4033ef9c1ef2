"""Every setting, once: its flag and config key, its range, its phases and its help."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

PHASES = ("word", "sentence", "finetune")
PRETRAINING = ("word", "sentence")
LSTMS = ("bilstm", "bilstm-attention")
TASKS = ("sst5", "mr", "imdb", "yelp2", "yelp5", "lap14", "res14")
READING = (
    "text_column",
    "label_column",
    "aspect_column",
    "no_header",
    "encoding",
    "delimiter",
    "sheet",
)
DATA_RULES = 2  # Raise it when the same files would give a run other data, and keep the old rules.
AUTO: Any = None  # Filled in from the preset, the model and the data before the run starts.


@dataclass(frozen=True)
class Spec:
    kind: type
    help: str
    phases: tuple[str, ...] = PHASES
    choices: tuple[str, ...] = ()
    low: float = 0
    high: float = 2**31
    count: int | str | None = None  # argparse's nargs
    positive: bool = False
    free: bool = False  # Leaves the maths alone, so it may change when a run resumes.
    source: bool = False  # Names an input, which a resume compares by content and not by name.
    per_phase: bool = False  # Means something else in each phase.


def _setting(default: Any, kind: type, help: str, *phases: str, **spec: Any) -> Any:
    return field(default=default, metadata={"spec": Spec(kind, help, phases or PHASES, **spec)})


def _switch(help: str, *phases: str, **spec: Any) -> Any:
    return _setting(False, bool, help, *phases, **spec)


# fmt: off
@dataclass
class Settings:
    phase: str = _setting("word", str, "what to train", choices=(*PHASES, "all"))
    preset: str = _setting(AUTO, str, "model and defaults; follows --model, or is base for your own data on a GPU and otherwise tiny", choices=("tiny", "small", "base", "large"))
    model: str = _setting(AUTO, str, "an ELECTRA, BERT or RoBERTa id or folder; to fine-tune, also bilstm or bilstm-attention", source=True)
    revision: str | None = _setting(None, str, "a branch, tag or commit of --model on the Hub (main)", source=True)
    generator: str = _setting(AUTO, str, "a masked language model with the same vocabulary", "word", source=True)
    from_scratch: bool = _switch("start from random weights of the preset's shape; needs no network")
    output: str = _setting(AUTO, str, "the run's folder (runs/PHASE); a stopped run in it is resumed", free=True)
    overwrite: bool = _switch("start again, removing what an earlier run wrote to --output", free=True)
    seed: int = _setting(0, int, "keys every random draw", high=2**63 - 1)

    data: str | None = _setting(None, str, "a file, a folder, or a Hugging Face dataset as ID or ID:CONFIG (the training text of --train or --task, or else the bundled sample)", *PRETRAINING, source=True)
    lexicon: list[str] | None = _setting(None, str, "your own lists of sentiment words", *PRETRAINING, count="+", source=True)
    no_split: bool = _switch("a row is a sentence", *PRETRAINING)
    pack: bool = _switch("join a document's sentences into blocks of --max-length", *PRETRAINING)
    max_sentences: int = _setting(AUTO, int, "train on a seeded sample of this many (word: all; sentence: 500,000)", *PRETRAINING, low=1)
    train: str | None = _setting(None, str, "labelled training data: a file, a folder of splits, or a folder with one folder a class", source=True)
    valid: str | None = _setting(None, str, "labelled validation data (a tenth of the training data)", source=True)
    test: str | None = _setting(None, str, "labelled test data, scored once", source=True)
    task: str | None = _setting(None, str, "one of the paper's tasks (mr, the bundled sample)", choices=TASKS)
    task_folder: str | None = _setting(None, str, "where your SemEval files for lap14 and res14 are", source=True)
    text_column: str | None = _setting(None, str, "a name, or a number from 0", source=True)
    label_column: str | None = _setting(None, str, "a name, or a number from 0", source=True)
    aspect_column: str | None = _setting(None, str, "a name, a number from 0, or none", source=True)
    no_header: bool = _switch("the first row is data", source=True)
    encoding: str = _setting("utf-8", str, "the character encoding of text files", source=True)
    delimiter: str | None = _setting(None, str, "the character between cells, or tab, or none (found from the content)", source=True)
    sheet: str | None = _setting(None, str, "the sheet to read in an Excel workbook (the visible one with a table)", source=True)

    steps: int = _setting(AUTO, int, "updates; in the sentence phase, those with hard negatives (0 for none)", per_phase=True)
    batch_size: int = _setting(AUTO, int, "sentences or queries in an update, over all ranks", low=1, high=2**20, per_phase=True)
    lr: float = _setting(AUTO, float, "peak learning rate", positive=True, high=1e38, per_phase=True)
    warmup: float = _setting(AUTO, float, "share of the steps over which the lr rises", high=1, per_phase=True)
    weight_decay: float = _setting(AUTO, float, "not on biases and LayerNorm (0.01; Bi-LSTM: 0)", high=1)
    dropout: float | None = _setting(None, float, "in place of the model's own rates", high=0.9)
    max_length: int = _setting(AUTO, int, "tokens in a sequence (128; to fine-tune, the model's own; Bi-LSTM: follows the data)", low=4, high=8192, per_phase=True)
    optimizer: str = _setting("adamw", str, "our fused AdamW, or FusedAdam from NVIDIA's apex", choices=("adamw", "apex"), free=True)

    mask_share: float = _setting(0.15, float, "share of all words chosen at random", "word", high=1)
    p_w: float = _setting(0.5, float, "share of sentiment words that the choice is topped up to", "word", high=1)
    rtd_weight: float = _setting(50.0, float, "weight of the detection loss", "word")
    head_steps: int = _setting(AUTO, int, "first steps in which the detection loss trains only its head (0)", "word")

    inbatch_steps: int = _setting(AUTO, int, "warm-up updates with in-batch negatives", "sentence")
    refresh_every: int = _setting(AUTO, int, "steps in a window of hard negatives", "sentence", low=1)
    top_k: int = _setting(100, int, "neighbours that negatives are drawn from", "sentence", low=1, high=2047)
    negatives: int = _setting(7, int, "hard negatives for each query", "sentence", low=1, high=2047)
    sentiment_share: list[float] | tuple[float, ...] = _setting((0.2, 1.0), float, "lowest and highest share of sentiment words in a sentence", "sentence", high=1, count=2)
    p_s: float = _setting(0.7, float, "share of sentiment words masked in a query", "sentence", high=1)
    loss: str = _setting("nll", str, "with hard negatives; pairwise is the paper's Eq. 5", "sentence", choices=("nll", "triplet", "pairwise"))
    similarity: str = _setting("cosine", str, "between embeddings", "sentence", choices=("cosine", "dot"))
    temperature: float = _setting(AUTO, float, "of the nll loss (0.05; dot product: 1)", "sentence", positive=True)
    margin: float = _setting(0.2, float, "of the triplet loss", "sentence")
    search: str = _setting("auto", str, "FAISS where it is installed for the device, or exact PyTorch", "sentence", choices=("auto", "faiss", "torch"), free=True)
    index: str | None = _setting(None, str, "a FAISS factory string such as IVF4096,Flat (exact search)", "sentence")
    nprobe: int = _setting(32, int, "lists that an IVF index searches", "sentence", low=1, high=2048)
    no_overlap: bool = _switch("stop training while the negatives are refreshed", "sentence", free=True)

    epochs: int = _setting(AUTO, int, "passes over the training data (4; aspects: 8; Bi-LSTM: 10)", "finetune", low=1)
    problem: str = _setting("auto", str, "what the labels are; only single-label can be trained so far", "finetune", choices=("auto", "single-label", "multi-label", "regression"), free=True)
    layer_decay: float = _setting(1.0, float, "each layer's lr as a share of the next one's", "finetune", positive=True, high=1)

    device: str = _setting("auto", str, "auto, cpu, cuda or cuda:N", free=True)
    precision: str = _setting("auto", str, "bf16 where the device has it", choices=("auto", "bf16", "fp32"))
    kernels: str = _setting("auto", str, "Triton on a GPU, and otherwise PyTorch", choices=("auto", "triton", "reference"), free=True)
    micro_batch_size: int | None = _setting(None, int, "sequences in one pass on one device; saves memory", low=1, free=True)
    activation_checkpointing: bool = _switch("recompute each layer in the backward pass; saves memory", free=True)
    no_cuda_graphs: bool = _switch("launch every kernel from Python", free=True)
    self_check: str = _setting("auto", str, "compare one step with plain PyTorch before training; auto does so on a GPU", choices=("auto", "on", "off"), free=True)
    log_every: int | None = _setting(None, int, "steps between log lines (a fiftieth of the run, at most 100)", low=1, free=True)
    save_every: int | None = _setting(None, int, "steps between checkpoints (by the clock: a minute or more)", low=1, free=True)
    report_to: list[str] | None = _setting(None, str, "also log there", choices=("tensorboard", "wandb"), count="+", free=True)
    profile: bool = _switch("write trace.json and print where the time went", free=True)

    # These follow from the command and the run's folder. They have no flags.
    data_rules: int = DATA_RULES  # The rules for reading data that the run began with.
    finetuning: Settings | None = None  # The later phase whose held-out texts this one must not see.
    resume_command: str = "the same command without --overwrite"

    def fill(self, **defaults: Any) -> None:
        """Sets those of the named settings that the user left open."""
        for name, value in defaults.items():
            if getattr(self, name) is None:
                setattr(self, name, value)

    def in_force(self) -> dict[str, Any]:
        """The settings of this phase that have a value, as JSON and TOML hold them."""
        values = {n: getattr(self, n) for n, spec in SPECS.items() if self.phase in spec.phases}
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
            if value is not None and name != "overwrite"
        }


# fmt: on

SPECS: dict[str, Spec] = {f.name: f.metadata["spec"] for f in fields(Settings) if f.metadata}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
