"""Builds the refresher's CUDA extension with nvcc. `setup.py` calls this when it installs.

In a checkout that is not installed, run `python csrc/build.py`. It needs nothing but nvcc.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().with_name("refresher.cu")
NVCC = shutil.which("nvcc") or shutil.which(
    Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/nvcc")
)
_TARGETS = ["arch=compute_80,code=sm_80", "arch=compute_90,code=[sm_90,compute_90]"]


def command(output: Path) -> list[str]:
    options = ["-O3", "-std=c++17", "--shared", "-Xcompiler=-fPIC", "-Xlinker=--exclude-libs=ALL"]
    options += [f"--generate-code={target}" for target in _TARGETS]
    return [str(NVCC), *options, str(SOURCE), "-o", str(output)]


if __name__ == "__main__":
    if NVCC is None:
        sys.exit("error: There is no nvcc on PATH or under CUDA_HOME.")
    sys.exit(subprocess.call(command(SOURCE.parents[1] / "engine/mining/librefresher.so")))
