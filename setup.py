"""Builds the refresher's CUDA extension where nvcc is found. The rest is in pyproject.toml."""

import os
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NVCC = shutil.which("nvcc") or shutil.which(
    Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/nvcc")
)
TARGETS = ["arch=compute_80,code=sm_80", "arch=compute_90,code=[sm_90,compute_90]"]


class BuildWithNvcc(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + ".so"  # A plain C library, tied to no Python.

    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        options = [
            "-O3",
            "-std=c++17",
            "--shared",
            "-Xcompiler=-fPIC",
            "-Xlinker=--exclude-libs=ALL",
        ]
        options += [f"--generate-code={target}" for target in TARGETS]
        self.spawn([str(NVCC), *options, *ext.sources, "-o", str(output)])


# Optional: an nvcc that fails leaves the PyTorch form, and a run says which form it uses.
REFRESHER = Extension(
    "engine.mining.librefresher",
    ["csrc/refresher.cu"],
    depends=["csrc/refresher.cuh"],
    optional=True,
)
setup(
    ext_modules=[REFRESHER] if NVCC and sys.platform == "linux" else [],
    cmdclass={"build_ext": BuildWithNvcc},
)
