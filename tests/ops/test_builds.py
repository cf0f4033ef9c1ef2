"""What can be known of the GPU kernels without a GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import sentiwsp_kernels
from sentiwsp_kernels._backend import launch

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}


def python(*arguments):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    root = Path(__file__).parents[2]
    environment["PYTHONPATH"] = str(root / "kernels")  # For a checkout that is not installed.
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
@pytest.mark.parametrize(
    "dtype",
    ["bfloat16", *(pytest.param(d, marks=pytest.mark.slow) for d in ("float16", "float32"))],
)
def test_every_kernel_builds_fits_and_does_not_spill(architecture, dtype):
    pytest.importorskip("triton")
    lines = python("-m", "tests.ops.build_kernels", str(architecture), dtype).splitlines()
    builds = [json.loads(line) for line in lines]
    written = {
        f"{file.stem}.{name}"
        for file in Path(sentiwsp_kernels.__file__).parent.glob("*.py")
        for name in re.findall(r"def (\w*_kernel)\(", file.read_text())
    }
    assert {build["kernel"] for build in builds} == written
    for build in builds:
        assert build["shared"] <= SHARED_MEMORY[architecture], build
        assert build["spilled"] == 0, build
        assert build["tensor_cores"] or not build["multiplies"], build
        assert not {"atom.", "red."} & set(build["memory"]), build
        if build["kernel"] == "adamw._kernel":  # It overwrites all that it reads.
            order = "".join(access[0] for access in build["memory"])
            assert re.fullmatch("l+b[bs]*s", order), order


def test_a_launch_enters_the_tensors_device():
    seen = mock.MagicMock()
    with mock.patch("torch.cuda.device", seen.device):
        launch({(1,): seen.kernel}, (1,), mock.Mock(device=torch.device("cuda", 3)))
    assert [call[0] for call in seen.mock_calls] == [
        "device",
        "device().__enter__",
        "kernel",
        "device().__exit__",
    ]
    seen.device.assert_called_with(torch.device("cuda", 3))


def test_the_package_is_light_and_needs_no_triton():
    code = """
import sys
sys.modules["triton"] = None
import torch, sentiwsp_kernels as ops
x = torch.eye(4, requires_grad=True)
ops.info_nce(x, x).backward()
print(ops.form_for(torch.device("cuda")), {"engine", "transformers", "faiss"} & set(sys.modules))
"""
    assert python("-c", code).split() == ["reference", "set()"]
