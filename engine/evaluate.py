"""`python -m engine.evaluate`"""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from .errors import run_command
from .serving import model_parser, note, open_classifier


def main(argv: Sequence[str] | None = None) -> None:
    parser = model_parser("evaluate", "Score a classifier on labelled data, and print JSON.")
    parser.add_argument("--test", metavar="F", required=True, help="a labelled file or folder")
    arguments = parser.parse_args(argv)
    model, reading = open_classifier(arguments)

    import numpy as np

    from .data.labelled import held_out_tables, need_examples, read_examples
    from .reporting.scores import score

    tables = held_out_tables(Path(arguments.test), "test", reading)
    data = need_examples(read_examples(arguments.test, tables))
    labels = list(dict.fromkeys(model.labels))  # A config may give two outputs one name.
    examples, number = data.spelled_as(labels), {label: n for n, label in enumerate(labels)}
    aspects = [e.aspect for e in examples if e.aspect is not None]
    best = model.scores([e.text for e in examples], aspects or None).argmax(1)
    predicted = np.array([number[label] for label in model.labels])[best]
    result = score(np.array([number[e.label] for e in examples]), predicted, labels)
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
