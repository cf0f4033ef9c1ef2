"""`python -m engine.evaluate`"""

from __future__ import annotations

import json
from collections.abc import Sequence

from .errors import run_command
from .inference.commands import labelled_for, model_parser, note, open_classifier


def main(argv: Sequence[str] | None = None) -> None:
    parser = model_parser("evaluate", "Score a classifier on labelled data, and print JSON.")
    parser.add_argument("--test", metavar="F", required=True, help="a labelled file or folder")
    arguments = parser.parse_args(argv)
    model, reading = open_classifier(arguments)
    task, (examples, left_out) = model.task, labelled_for(model, arguments.test, "test", reading)
    aspects = [e.aspect for e in examples if e.aspect is not None]
    scores = model.scores([e.text for e in examples], aspects or None)
    result = task.metrics(task.targets([e.label for e in examples]), scores)
    for remark in model.remarks():
        note(remark)
    if result["one_class"]:
        note("warning: the model predicts one class for every text")
    print(
        json.dumps(result | {"left_out": left_out, "cut": model.tally["cut"]}, ensure_ascii=False)
    )


if __name__ == "__main__":
    run_command(main)
