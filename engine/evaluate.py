"""`python -m engine.evaluate`"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from .errors import UserError, run_command
from .serving import model_parser, note, open_classifier


def main(argv: Sequence[str] | None = None) -> None:
    parser = model_parser("evaluate", "Score a classifier on labelled data, and print JSON.")
    parser.add_argument("--test", metavar="F", required=True, help="a labelled file or folder")
    arguments = parser.parse_args(argv)
    model, reading = open_classifier(arguments)

    import numpy as np

    from .data.labelled import labelled_tables, read_examples, with_known_labels
    from .reporting.scores import score

    left_out: Counter[str] = Counter()
    examples = read_examples(
        arguments.test, labelled_tables(Path(arguments.test), reading), left_out
    )
    examples = with_known_labels(arguments.test, examples, model.labels)
    aspects = [e.aspect for e in examples if e.aspect is not None]
    if 0 < len(aspects) < len(examples):
        raise UserError(f"Only some files in {arguments.test} have aspects.")
    predicted = model.scores([e.text for e in examples], aspects or None).argmax(1)
    number = {label: index for index, label in enumerate(model.labels)}
    result = score(np.array([number[e.label] for e in examples]), predicted, model.labels)
    if result["one_class"]:
        note("warning: the model predicts one class for every text")
    print(json.dumps(result | {"left_out": left_out}, ensure_ascii=False))


if __name__ == "__main__":
    run_command(main)
