"""The Numba kernels work on raw memory, so these tests look at what lies around their tensors too."""

import os
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.on_meta import reentered, run_implementation
from engine.checks.cases import CASES, evaluate, place
from sentiwsp_kernels import products, sums
from sentiwsp_kernels._backend import HAS_NUMBA

from ..support import assert_close, python
from .cases import assert_matches

pytestmark = pytest.mark.skipif(not HAS_NUMBA, reason="the Numba kernels do not run here")
MARGIN = 512  # Bytes.


class Fenced(TorchDispatchMode):
    """Puts each empty tensor inside a larger buffer, all of whose values are NaN or -1."""

    def __init__(self):
        super().__init__()
        self.buffers = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "sentiwsp":
            with reentered(self):
                return run_implementation(op, args)
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ not in ("empty", "empty_like", "new_empty"):
            return result
        self.buffers.append(torch.full((result.nbytes + 2 * MARGIN,), 255, dtype=torch.uint8))
        start = MARGIN // result.element_size()
        return result.set_(self.buffers[-1].untyped_storage(), start, result.shape, result.stride())

    def __exit__(self, *error):
        super().__exit__(*error)
        assert self.buffers
        for buffer in self.buffers:
            assert (buffer[:MARGIN] == 255).all() and (buffer[-MARGIN:] == 255).all()


@pytest.mark.parametrize("name", CASES)
@given(rows=st.sampled_from([1, 3, 31, 33, 64, 65, 130]), width=st.integers(3, 70))
def test_no_kernel_writes_outside_its_memory_or_reads_what_it_has_not_written(name, rows, width):
    torch.manual_seed(rows + width)
    tensors, options = CASES[name].make(rows, width), {}
    if CASES[name].drops:
        tensors["keys"] = torch.randint(2**31 - 1, (rows,), dtype=torch.int32)
        options["dropout"] = 0.2
    with Fenced():
        assert_matches(CASES[name], tensors, 2e-4, **options)


@given(
    rows=st.sampled_from([1, 33, 300]),
    inputs=st.integers(1, 70),
    outputs=st.integers(1, 70),
    overwrite=st.booleans(),
    avx512=st.booleans(),
)
def test_the_fp32_products_of_onednn(rows, inputs, outputs, overwrite, avx512):
    x, d_out = torch.randn(rows, inputs), torch.randn(rows, outputs)
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
    with pytest.MonkeyPatch.context() as patch, Fenced():
        patch.setattr(products, "_SMALL", 0)
        patch.setattr("sentiwsp_kernels.cpu.products._HAS_AVX512", avx512)
        total = torch.empty_like(weight).copy_(weight)
        products.add_outer_sum(total, d_out, x, overwrite)
        assert_close(total, d_out.double().T @ x.double() + weight * (not overwrite))
        assert_close(products.linear(x, weight, bias), x.double() @ weight.double().T + bias)
        assert_close(products.plus_linear(x.clone(), d_out, weight.T), x + d_out @ weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("outputs", "inputs"), [(64, 64), (192, 128), (128, 320), (96, 128)])
def test_products_with_packed_weights_and_with_rows_in_halves(outputs, inputs, dtype):
    x, d_out, *weights = (
        torch.randn(shape).to(dtype)
        for shape in [(520, inputs), (520, outputs), *[(outputs, inputs)] * 2]
    )
    tolerance = 1e-5 if dtype == torch.float32 else 6e-3
    for weight in weights:  # They share one buffer.
        assert_close(products.linear(x, weight), x.double() @ weight.double().T, tolerance)
        expected = x + d_out.double() @ weight.double()
        assert_close(products.plus_linear(x.clone(), d_out, weight.T), expected, tolerance)
    for total in (torch.ones(outputs, inputs), torch.ones(outputs, inputs, dtype=dtype)):
        products.add_outer_sum(total, d_out, x)
        assert_close(total, 1 + d_out.double().T @ x.double(), tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_values_are_rounded_as_pytorch_rounds_them(dtype):
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, torch.inf, -torch.inf, 3.4e38, 0])
    odd_nan = torch.tensor([2**31 - 1], dtype=torch.int32).view(torch.float32)
    values = torch.cat([torch.randn(1000) * 100, ties, odd_nan])
    sums.accumulate(rounded := torch.empty_like(values, dtype=dtype), values, None, True)
    torch.testing.assert_close(rounded, values.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_gelu_has_the_precision_of_fp32():
    x = torch.linspace(-12, 12, 20_000).view(-1, 100)
    tensors, ones = {"x": x, "bias": torch.zeros(100)}, torch.ones_like(x)
    ours = evaluate(CASES["bias_gelu"].run, tensors, ones)
    exact = evaluate(CASES["bias_gelu"].formula, place(tensors, "cpu", torch.float64), ones)
    for name in ("out", "x"):
        torch.testing.assert_close(ours[name].double(), exact[name], rtol=3e-7, atol=6e-7)


@pytest.mark.parametrize("name", ["varlen_attention", "dropout_add_layer_norm", "rtd_loss"])
def test_the_bits_depend_on_no_thread_count_and_no_other_caller(name):
    case, results, before = CASES[name], [], torch.get_num_threads()
    tensors = case.make(700, 64)

    def run(threads):
        torch.set_num_threads(threads)
        results.append(evaluate(case.run, tensors))

    callers = [threading.Thread(target=run, args=(threads,)) for threads in (1, 3, 5)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    torch.set_num_threads(before)
    assert len(results) == 3
    assert all(torch.equal(results[0][key], each[key]) for each in results for key in each)


@pytest.mark.slow
def test_the_kernels_for_a_cpu_with_avx2_only():
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    chosen = "tests/ops", "-k", "numba or test_cpu_kernels"
    assert " passed" in python("-m", "pytest", *chosen, env=os.environ | haswell).stdout


def test_a_kernel_runs_where_no_build_can_be_stored(monkeypatch):
    from numba.core import caching

    from sentiwsp_kernels.cpu import launching

    def refuse(_):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    monkeypatch.setattr(launching, "compiled", launching.compiled.__wrapped__)
    assert sums.sums_of_squares(torch.full((1024,), 3.0)).sum() == 9 * 1024


def test_every_kernel_can_be_built_beforehand(capsys):
    from sentiwsp_kernels.cpu import __main__ as command

    command.main()
    sources = "".join(file.read_text() for file in Path(command.__file__).parent.glob("*.py"))
    assert capsys.readouterr().out.startswith(f"{sources.count('_kernel(')} CPU kernels")
