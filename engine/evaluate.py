"""`python -m engine.evaluate`"""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from .errors import run_command
from .inference.commands import model_parser, note, open_classifier


def main(argv: Sequence[str] | None = None) -> None:
    parser = model_parser("evaluate", "Score a classifier on labelled data, and print JSON.")
    parser.add_argument("--test", metavar="F", required=True, help="a labelled file or folder")
    arguments = parser.parse_args(argv)
    model, reading = open_classifier(arguments)

    from .data.labelled.examples import held_out_tables, need_examples, read_examples
    from .data.labelled.problems import spelled_out

    tables = held_out_tables(Path(arguments.test), "test", reading)
    data = need_examples(read_examples(arguments.test, tables))
    _, task = model.classifier()
    examples = spelled_out(data, task.problem, list(dict.fromkeys(task.labels)))
    aspects = [e.aspect for e in examples if e.aspect is not None]
    scores = model.scores([e.text for e in examples], aspects or None)
    result = task.metrics(task.targets([e.label for e in examples]), scores)
    for remark in model.remarks():
        note(remark)
    if result["one_class"]:
        note("warning: the model predicts one class for every text")
    print(
        json.dumps(
            result | {"left_out": data.left_out, "cut": model.tally["cut"]}, ensure_ascii=False
        )
    )


if __name__ == "__main__":
    run_command(main)
