"""Failures that the user can mend, and how a command reports them."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from importlib.util import find_spec


class UserError(Exception):
    """The message names the input, the cause and the way out."""


class FitError(UserError, ValueError):
    """Bad arguments or bad data, as `engine.fit` raises it."""


class Interrupted(UserError):
    """A failure after which the run can be resumed from its checkpoint."""


def discard_output() -> None:
    """Sends standard output nowhere once its reader has gone, so that later writes do not fail."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def run_command(main: Callable[[], object]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        main()
    except BrokenPipeError:  # The reader, such as `head`, has all it wants.
        discard_output()
        sys.exit(141)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:  # Some are imported only by the input that needs them.
        package = (error.name or "").partition(".")[0]
        if not package or find_spec(package):
            raise
        way_out = (
            "Install this package with its [onnx] extra, or run `make setup`."
            if package.startswith("onnx")
            else "Run `make setup`, or install the packages in requirements.txt."
        )
        sys.exit(f"error: This needs the module {package}, which is not installed. {way_out}")
    except KeyboardInterrupt:
        sys.exit(130)


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def ran_out_of_memory(error: BaseException) -> bool:
    """PyTorch's CPU allocator raises a plain RuntimeError, and its CUDA one a class of its own."""
    said = str(error)
    return (
        isinstance(error, MemoryError) or "can't allocate memory" in said or "out of memory" in said
    )


def check_format(what: object, version: object, known: int) -> None:
    if not isinstance(version, int) or version > known:
        raise UserError(
            f"{what} has format version {version}, and this release reads up to {known}. "
            "Upgrade sentiwsp."
        )
