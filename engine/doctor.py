"""`python -m engine.doctor`"""

from __future__ import annotations

import argparse
import platform
from collections.abc import Sequence
from importlib.metadata import distributions

from .arguments import RUNNING, add_flags, given_settings
from .errors import UserError, first_line, run_command
from .settings import Settings

_PACKAGES = (
    "sentiwsp", "torch", "triton", "transformers", "tokenizers", "datasets", "nltk",
    "faiss-cpu", "faiss-gpu", "faiss-gpu-cuvs", "apex", "tensorboard", "wandb",
)  # fmt: skip


def installed_versions() -> dict[str, str]:
    return {each.name.lower().replace("_", "-"): each.version for each in distributions()}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m engine.doctor",
        description="Say which path each part will take here, and check it against plain PyTorch.",
    )
    add_flags(parser, RUNNING)
    settings = Settings(**given_settings(parser.parse_args(argv)))
    from .checks import Skipped, checks
    from .mining import Refresher
    from .runtime.backend import Backend

    found = installed_versions()
    print(
        f"python {platform.python_version()}",
        *(f"{n} {found[n]}" for n in _PACKAGES if n in found),
        sep=", ",
    )
    print("not installed:", ", ".join(name for name in _PACKAGES if name not in found))
    backend = Backend.for_command(settings)
    print(backend.describe())
    print(Refresher(8, 8, device=backend.device).describe())
    failed = []
    for name, (check, tolerance) in checks(backend).items():
        try:
            error = check()
            passed, detail = error <= tolerance, f"error {error:.1e}, allowed {tolerance:.0e}"
        except Skipped as reason:
            print(f"skipped  {name}: {reason}")
            continue
        except Exception as error:  # A kernel that does not build is a finding too.
            passed, detail = False, first_line(error)
        print(f"{'ok' if passed else 'FAILED':<9}{name}: {detail}", flush=True)
        failed += [] if passed else [name]
    if failed:
        raise UserError(
            f"{', '.join(failed)} did not match. --kernels reference, --no-cuda-graphs and "
            "--search torch each train without one of these parts."
        )


if __name__ == "__main__":
    run_command(main)
