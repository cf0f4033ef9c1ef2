"""The CUDA extension against the PyTorch implementation. On CPU tensors its functions run on the host."""

import runpy
import subprocess

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine.mining import operations

from ..support import ROOT

on_each_device = pytest.mark.parametrize(
    "where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@pytest.fixture(scope="module")
def nvcc():
    return runpy.run_path(str(ROOT / "csrc/build.py"))["NVCC"] or pytest.skip("no nvcc")


@pytest.fixture(scope="module")
def both(nvcc):
    return operations.Extension(), operations.TorchOperations()


def test_the_build_holds_both_architectures(nvcc):
    triton = pytest.importorskip("triton")
    command = [triton.knobs.nvidia.cuobjdump.path, "--list-elf", operations.LIBRARY]
    listed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "sm_80" in listed and "sm_90" in listed


@on_each_device
@given(
    width=st.integers(1, 200),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    normalise=st.booleans(),
)
def test_write_bank(both, where, width, dtype, normalise):
    vectors = (
        torch.randn(9, width, device=where)
        .to(dtype)
        .index_fill(0, torch.tensor(2, device=where), 0)
    )
    banks = torch.empty(2, 9, width, dtype=torch.float16, device=where)
    for chosen, bank in zip(both, banks, strict=True):
        chosen.write_bank(vectors, bank, normalise)
    torch.testing.assert_close(*banks)


@on_each_device
@given(
    hits=st.integers(8, 150),
    count=st.integers(1, 7),
    key=st.integers(0, 2**32 - 1),
    missing=st.floats(0, 1),
)
def test_draw(both, where, hits, count, key, missing):
    found = torch.rand(20, 200).argsort()[:, :hits].masked_fill(torch.rand(20, hits) < missing, -1)
    positives, drawn = (
        torch.randint(200, (20,)),
        torch.empty(2, 20, count, dtype=torch.int32, device=where),
    )
    for chosen, out in zip(both, drawn, strict=True):
        chosen.draw(found.to(where), positives.to(where), hits - 1, key, 5, out)
    assert torch.equal(*drawn)


def test_a_gpu_without_the_extension_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(operations, "LIBRARY", tmp_path / "absent.so")
    chosen, said = operations.choose_operations(torch.device("cuda", 0))
    assert type(chosen) is operations.TorchOperations and "not built" in said
