"""`python -m engine.doctor`"""

from __future__ import annotations

import argparse
import platform
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import distributions
from typing import TYPE_CHECKING

from .config.arguments import RUNNING, add_flags, given_settings, parse
from .config.spec import with_values
from .config.topics import Compute
from .errors import UserError, first_line, run_command

if TYPE_CHECKING:
    from .runtime.backend import Backend

_PACKAGES = (
    "sentiwsp",
    "torch",
    "triton",
    "numba",
    "transformers",
    "tokenizers",
    "datasets",
    "nltk",
    "faiss-cpu",
    "faiss-gpu",
    "faiss-gpu-cuvs",
    "apex",
    "tensorboard",
    "wandb",
)
_STEPS = {
    "word step": "--phase=word --from-scratch",
    "sentence step": "--phase=sentence --from-scratch --steps=0",
    "polarity step": "--phase=polarity --from-scratch",
    "fine-tuning step": "--phase=finetune --from-scratch",
    "Bi-LSTM step": "--phase=finetune --model=bilstm-attention",
}


def installed_versions() -> dict[str, str]:
    return {each.name.lower().replace("_", "-"): each.version for each in distributions()}


def _within(error: Callable[[], float], allowed: float) -> str:
    found = error()
    detail = f"error {found:.1e}, allowed {allowed:.0e}"
    if not found <= allowed:
        raise UserError(detail)
    return detail


def _whole_step(flags: str, backend: Backend) -> str:
    """The check that a run starts with, on a tiny model and the bundled sample."""
    from .checks.compare import Skipped
    from .checks.step import check_run, is_plain
    from .runtime.loop import Loop
    from .training import build_phase

    if is_plain(backend):
        raise Skipped("steps take the plain path already")
    (request,) = parse([*flags.split(), "--batch-size=4", "--max-length=16"])
    return check_run(Loop(build_phase(request, backend)))


def _checks(backend: Backend, steps: dict[str, str]) -> dict[str, Callable[[], str]]:
    """Each check returns what it found, and raises if that is wrong."""
    from .checks import mining, ops
    from .checks.cases import CASES
    from .checks.compare import op_tolerance

    device = backend.device
    of_ops = {name: partial(ops.op_error, name, backend) for name in CASES} | {
        "sampler": partial(ops.sampler_error, backend),
        "embedding gradient": partial(ops.embedding_error, backend),
        "AdamW update": partial(ops.update_error, backend),
    }
    of_mining = {
        "extension" if backend.on_gpu else "extension, on the host": partial(
            mining.extension_error, device
        ),
        "exact search": partial(mining.search_error, "torch", None, device),
        "FAISS search": partial(mining.search_error, "faiss", None, device),
        "FAISS index": partial(mining.search_error, "faiss", "IVF4,Flat", device),
    }
    return {
        **{name: partial(_within, e, op_tolerance(backend.dtype)) for name, e in of_ops.items()},
        **{name: partial(_within, e, mining.TOLERANCE) for name, e in of_mining.items()},
        **{name: partial(_whole_step, flags, backend) for name, flags in steps.items()},
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m engine.doctor",
        description="Say which path each part will take here, and check it against plain PyTorch.",
    )
    add_flags(parser, (*RUNNING, "no_cuda_graphs"))
    parser.add_argument(
        "--no-steps", action="store_true", help="leave out the whole training steps"
    )
    arguments = parser.parse_args(argv)
    compute = with_values(Compute(), given_settings(arguments))
    from .checks.compare import Skipped
    from .mining import Refresher
    from .runtime.backend import Backend

    found = installed_versions()
    print(
        f"python {platform.python_version()}",
        *(f"{n} {found[n]}" for n in _PACKAGES if n in found),
        sep=", ",
    )
    print("not installed:", ", ".join(name for name in _PACKAGES if name not in found))
    backend = Backend.for_command(compute)
    print(backend.describe())
    print(Refresher(8, 8, device=backend.device).describe())
    failed = []
    for name, check in _checks(backend, {} if arguments.no_steps else _STEPS).items():
        try:
            passed, detail = True, check()
        except Skipped as reason:
            print(f"skipped  {name}: {reason}")
            continue
        except Exception as error:  # A kernel that does not build is a finding too.
            passed, detail = False, first_line(error)
        print(f"{'ok' if passed else 'FAILED':<9}{name}: {detail}", flush=True)
        failed += [] if passed else [name]
    if failed:
        raise UserError(
            f"{', '.join(failed)} did not match. --kernels reference, --no-cuda-graphs, "
            "--precision fp32 and --search torch each train without one of these parts."
        )


if __name__ == "__main__":
    run_command(main)
