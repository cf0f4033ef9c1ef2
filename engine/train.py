"""`python -m engine.train`"""

from __future__ import annotations

from collections.abc import Sequence

from .config.arguments import parse
from .errors import run_command


def main(argv: Sequence[str] | None = None) -> None:
    runs = parse(argv)
    from .training import train  # Loads torch, which --help and a bad flag need not wait for.

    train(runs)


if __name__ == "__main__":
    run_command(main)
