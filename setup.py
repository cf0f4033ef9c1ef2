"""Builds the refresher's CUDA extension where nvcc is found. The rest is in pyproject.toml."""

import runpy
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

BUILD = runpy.run_path(str(Path(__file__).with_name("csrc") / "build.py"))


class BuildWithNvcc(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + ".so"  # A plain C library, tied to no Python.

    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        self.spawn(BUILD["command"](output))


# Optional: an nvcc that fails leaves the PyTorch implementation, and a run says which implementation it uses.
REFRESHER = Extension(
    "engine.mining.librefresher",
    ["csrc/refresher.cu"],
    depends=["csrc/refresher.cuh"],
    optional=True,
)
setup(
    ext_modules=[REFRESHER] if BUILD["NVCC"] and sys.platform == "linux" else [],
    cmdclass={"build_ext": BuildWithNvcc},
)
