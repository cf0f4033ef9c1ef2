"""`python -m engine.export`"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from .errors import run_command
from .inference.commands import model_parser, reading_for


def main(argv: Sequence[str] | None = None) -> None:
    description = "Write a classifier as an ONNX folder, and check it against the original."
    parser = model_parser("export", description, running=False)
    parser.add_argument("--output", type=Path, metavar="DIR", required=True, help="a new folder")
    parser.add_argument(
        "--int8", action="store_true", help="quantise it, but for any layers that are too sensitive"
    )
    texts = parser.add_mutually_exclusive_group()
    texts.add_argument(
        "--valid",
        metavar="F",
        help="labelled texts to check it on (the run's validation data, or else bundled reviews)",
    )
    texts.add_argument("--data", metavar="F", help="texts to check it on, without labels")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    arguments = parser.parse_args(argv)

    from .exporting.folder import check_output, export
    from .exporting.sample import sample_for
    from .inference.torch_model import TorchModel
    from .models.pretrained import Pretrained
    from .runtime.backend import Backend

    check_output(arguments.output, arguments.overwrite)
    source = Pretrained.open(arguments.model, getattr(arguments, "revision", None))
    model = TorchModel(source, Backend.choose("cpu", "fp32"))
    sample = sample_for(model, arguments.valid, arguments.data, reading_for(model, arguments))
    export(source, model, sample, arguments.output, arguments.int8, print)


if __name__ == "__main__":
    run_command(main)
