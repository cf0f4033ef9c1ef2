"""`python -m benchmarks.parity` fine-tunes a model with the engine and with `Trainer`, and compares.

Both get the same examples and settings, and keep the epoch that is best on the validation data.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine.atomic import write_json
from engine.config.arguments import parse
from engine.config.topics import LabelledData
from engine.data.files.opening import Reading
from engine.data.labelled.examples import Example
from engine.data.labelled.splits import Splits, load_splits
from engine.errors import run_command
from engine.training import quiet, train

from . import tables
from .runs import shown
from .tasks import sample, write_examples

_BATCH, _LENGTH, _WARMUP, _DECAY = 32, 128, 0.1, 0.01


def _engine(options: argparse.Namespace, splits: Splits, seed: int, folder: Path) -> float:
    flags = [f"--{name}={getattr(options, name)}" for name in ("model", "epochs", "lr")]
    flags += [f"--batch-size={_BATCH}", f"--max-length={_LENGTH}", f"--seed={seed}"]
    flags += [f"--warmup={_WARMUP}", f"--weight-decay={_DECAY}", "--save-every=1000000"]
    for split in splits.counts():
        path = write_examples(folder / f"{split}.csv", getattr(splits, split))
        flags.append(f"--{split}={path}")
    summary = train(parse(["--phase=finetune", *flags, f"--output={folder / 'run'}"]), quiet)
    return float(summary["test"]["accuracy"])


def _trainer(options: argparse.Namespace, splits: Splits, seed: int, folder: Path) -> float:
    import torch
    import transformers as hf

    from engine.runtime.backend import Backend

    hf.logging.set_verbosity_error()
    hf.set_seed(seed)
    tokenizer, backend = hf.AutoTokenizer.from_pretrained(options.model), Backend.choose()
    model = hf.AutoModelForSequenceClassification.from_pretrained(
        options.model, num_labels=len(splits.labels)
    )

    def rows(examples: list[Example]) -> list[dict[str, Any]]:
        return [
            {
                **tokenizer(e.text, truncation=True, max_length=_LENGTH),
                "label": splits.labels.index(e.label),
            }
            for e in examples
        ]

    arguments = hf.TrainingArguments(
        str(folder),
        num_train_epochs=options.epochs,
        learning_rate=options.lr,
        per_device_train_batch_size=_BATCH,
        per_device_eval_batch_size=_BATCH,
        warmup_steps=_WARMUP,
        weight_decay=_DECAY,
        adam_epsilon=1e-6,
        bf16=backend.dtype == torch.bfloat16,
        use_cpu=not backend.on_gpu,
        eval_strategy="epoch",
        save_strategy="best",
        save_only_model=True,
        load_best_model_at_end=True,
        metric_for_best_model="accuracy",
        disable_tqdm=True,
        report_to="none",
        seed=seed,
    )
    trainer = hf.Trainer(
        model,
        arguments,
        train_dataset=rows(splits.train),
        eval_dataset=rows(splits.valid),
        processing_class=tokenizer,
        compute_metrics=lambda out: {
            "accuracy": (out.predictions.argmax(1) == out.label_ids).mean()
        },
    )
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    return float(trainer.predict(rows(splits.test)).metrics["test_accuracy"])


def rows(results: list[dict[str, Any]]) -> list[list[str]]:
    def cell(accuracies: list[float]) -> str:
        return shown([100 * accuracy for accuracy in accuracies])

    table = [["model", "data", "settings", "engine", "`Trainer`"]]
    for each in results:
        data = "{data}, {train:,} to train and {test:,} to test".format_map(each)
        settings = f"{each['epochs']} epochs, lr {each['lr']:g}, {len(each['engine'])} seeds"
        table.append([each["model"], data, settings, cell(each["engine"]), cell(each["Trainer"])])
    return table


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.parity", description=__doc__)
    add = parser.add_argument
    add("--model", required=True, metavar="ID_OR_DIR")
    add("--train", metavar="F", help="labelled data (the bundled MR)")
    add("--test", metavar="F", help="labelled test data, if --train is not a folder of splits")
    add("--rows", type=int, default=1000, metavar="N", help="the most examples to train on (1000)")
    add("--epochs", type=int, default=2, metavar="N")
    add("--lr", type=float, default=5e-5, metavar="X")
    add("--seeds", type=int, default=3, metavar="N")
    add("--json", type=Path, metavar="F", help="add the result to the list in this file")
    options = parser.parse_args(argv)
    splits = load_splits(
        LabelledData(options.train, test=options.test, folds=0), Reading(note=quiet)
    )
    if not splits.test or splits.has_aspects:
        parser.error("it needs test data, and texts without aspects")
    splits.train, splits.valid = (
        sample(splits.train, options.rows),
        sample(splits.valid, options.rows // 5),
    )
    result: dict[str, Any] = {
        name: getattr(options, name) for name in ("model", "epochs", "lr")
    } | splits.counts()
    result["data"] = Path(options.train).stem.removesuffix("-train") if options.train else "MR"
    for seed in range(options.seeds):
        for name, finetune in (("engine", _engine), ("Trainer", _trainer)):
            with tempfile.TemporaryDirectory() as folder:
                accuracy = finetune(options, splits, seed, Path(folder))
            result.setdefault(name, []).append(accuracy)
            print(f"{name}, seed {seed}: {accuracy:.4f}", flush=True)
    if options.json:
        earlier = json.loads(options.json.read_bytes())["parity"] if options.json.is_file() else []
        write_json(options.json, {"format": 1, "parity": [*earlier, result]})
    print(tables.markdown(rows([result])))


if __name__ == "__main__":
    run_command(main)
