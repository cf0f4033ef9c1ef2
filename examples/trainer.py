"""An ordinary `Trainer` script, with one more line: python examples/trainer.py MODEL [STEPS]

It trains the same model twice on the bundled MR, and prints the time and the loss of each run.
"""

import sys
import tempfile
from importlib.resources import files

import torch
import transformers as hf

import engine

name, steps = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 30
tokenizer = hf.AutoTokenizer.from_pretrained(name)
lines = (files("engine") / "assets/mr/valid.tsv").read_text("utf-8").splitlines()[1:]
rows = [
    {**tokenizer(text, truncation=True, max_length=128), "label": int(label == "positive")}
    for label, text in (line.split("\t") for line in lines)
]
results = {}
for way in ("accelerated", "stock"):
    hf.set_seed(0)
    model = hf.AutoModelForSequenceClassification.from_pretrained(name)
    if way == "accelerated":
        model = engine.accelerate(model)  # This is the line.
    with tempfile.TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=32,
            bf16=torch.cuda.is_available(),
            save_strategy="no",
        )
        trainer = hf.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
        results[way] = trainer.train().metrics
for way, metrics in results.items():
    print(f"{way}: {metrics['train_loss']:.4f} mean loss in {metrics['train_runtime']:.1f} s")
