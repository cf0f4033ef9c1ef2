"""The inputs behind `tests/stored/data-v1.json`. A scenario that is stored there must not change."""

import json
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import tokenizers

from engine.data.tokenizer import Tokenizer

_VALID = {"phase": "finetune", "valid": "table.txt"}
_NUMBERED = {"text_column": "0", "label_column": "1"}


def _on_itself(name, **settings):
    return {"phase": "finetune", "train": name, "valid": name} | settings


SCENARIOS = {
    "missing labels": _VALID | {"train": "na-labels.csv"},
    "stray quotes": _VALID | {"train": "stray-quotes.csv"},
    "decimal commas": _on_itself("decimal-comma.csv"),
    "a second header": _on_itself("repeated-header.csv"),
    "a term that is no aspect": _on_itself("term-column.csv"),
    "a class that is no label": _on_itself("class-column.csv"),
    "numbers as text": _on_itself("review-is-a-number.csv"),
    "no header": _on_itself("headerless.csv", **_NUMBERED),
    "an unquoted comma": _on_itself("unquoted-comma.csv"),
    "a hidden sheet": _on_itself("hidden-sheet.xlsx"),
    "class numbers": _on_itself("classes.parquet"),
    "a folder of splits": {"phase": "finetune", "train": "train-and-test"},
    "a tenth set aside": {"phase": "finetune", "train": "emoji-only.csv", "test": "emoji-only.csv"},
    "the bundled task": {"phase": "finetune"},
    "a corpus of splits": {"data": "train-and-test"},
    "a corpus with a README": {"data": "corpus-with-readme"},
    "a table as lines": {"data": "table.txt"},
    "one column": {"data": "one-column.csv", "no_header": True, "text_column": "0"},
    "an escaped CR": {"data": "carriage-return.xlsx"},
    "held-out text": {"data": "emoji-only.csv", "train": "emoji-only.csv"},
    "the training text": {"train": "emoji-only.csv", "pack": True, "no_split": True},
    "white space and added tokens": {"data": "spaces.txt", "lexicon": ["words.txt"]},
    "packed lines": {"data": "spaces.txt", "pack": True},
    "lexicons": {"data": "spaces.txt", "lexicon": ["lexicon-indexed.csv", "lexicon.json"]},
}


def write_inputs(folder):
    folder = shutil.copytree(Path(__file__).parents[1] / "cases", folder / "inputs")
    lines = ["Good  tea,\t<user> in new york :) Bad.", "", "茶很好喝。椅子不好。 好", "x" * 2500]
    (folder / "spaces.txt").write_text("\n".join(lines), "utf-8")
    (folder / "words.txt").write_text("word\n好\n:)\ngood, bad\n", "utf-8")
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["no", "yes"]}}}}
    table = pyarrow.table({"text": ["Bad", "Good", "Hm"], "label": [0, 1, -1]})
    table = table.replace_schema_metadata({"huggingface": json.dumps(features)})
    pyarrow.parquet.write_table(table, folder / "classes.parquet")
    return folder


def byte_level_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    built = tokenizers.ByteLevelBPETokenizer({c: n for n, c in enumerate(alphabet)}, [])
    roles = {f"{role}_token": f"<{role}>" for role in ("cls", "sep", "mask", "pad", "unk")}
    built.add_special_tokens([*roles.values(), "<user>"])
    built.add_tokens(["new york"])
    return Tokenizer(built.to_str(), json.dumps(roles))
