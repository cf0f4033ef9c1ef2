"""`python -m sentiwsp_kernels.cpu` builds every CPU kernel now, so that no first call has to."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path

from .._backend import HAS_NUMBA


def main() -> None:
    if not HAS_NUMBA:
        print("The Numba kernels do not run here, so ops on a CPU will use plain PyTorch.")
        return
    from .launching import compiled

    files = sorted(Path(__file__).parent.glob("[a-z]*.py"))
    modules = [vars(import_module(f"{__package__}.{file.stem}")) for file in files]
    built = [compiled(each[name]) for each in modules for name in each if name.endswith("_kernel")]
    print(f"{len(built)} CPU kernels are built.")


if __name__ == "__main__":
    main()
