"""Attention on long sequences and within a window."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sentiwsp_kernels as ops
from engine.checks.cases import CASES, evaluate, place
from sentiwsp_kernels import _attention_reference

from .cases import assert_matches

CASE = CASES["varlen_attention"]


def sequences(lengths, filler=0):
    tokens, offsets = sum(lengths) + filler, torch.tensor([0, *lengths]).cumsum(0)
    keys = torch.randint(2**31 - 1, (tokens,), dtype=torch.int32)
    return {"qkv": torch.randn(tokens, 3, 2, 8), "offsets": offsets, "keys": keys}


@pytest.mark.parametrize(("window", "dropout"), [(0, 0), (1, 0.3), (17, 0), (40, 0.3), (500, 0)])
def test_a_window_across_tiles(window, dropout, device):
    assert_matches(
        CASE, place(sequences([70, 0, 3, 33], 2), device), window=window, dropout=dropout
    )


@given(
    lengths=st.lists(st.integers(0, 150), min_size=1, max_size=5),
    window=st.none() | st.integers(0, 60),
    dropout=st.sampled_from([0, 0.3]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
@pytest.mark.parametrize("form", ["reference", "numba"], indirect=True)
def test_the_tiles_on_a_cpu(form, lengths, window, dropout, dtype):
    torch.manual_seed(sum(lengths))
    with pytest.MonkeyPatch.context() as patch:  # So that these lengths count as long.
        patch.setattr(_attention_reference, "_TILE", 16)
        patch.setattr(_attention_reference, "_LONG", 100)
        tensors = place(sequences(lengths, 3), "cpu", dtype)
        tolerance = 3e-5 if dtype == torch.float32 else 3e-2
        assert_matches(CASE, tensors, tolerance, window=window, dropout=dropout)


def test_tiles_outside_the_window_are_never_read(form, device):
    """A tile that was only masked would still multiply its NaN by zero."""
    tensors = place(sequences([520]), device)
    tensors["qkv"][400:] = torch.nan
    results = evaluate(ops.varlen_attention, tensors, window=8)
    assert all(each[:200].isfinite().all() for each in results.values())


def test_a_long_sequence_keeps_no_square_of_probabilities():
    tensors, saved = sequences([2048]), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()), lambda _: None
    ):
        ops.varlen_attention(tensors["qkv"].requires_grad_(), tensors["offsets"])
    assert sum(saved) < 2 * tensors["qkv"].numel()


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda qkv: ops.varlen_attention(qkv, torch.tensor([0, 4]), window=-1), "window"),
        (lambda qkv: ops.rotary_embedding(qkv, torch.ones(4, 2, 3)), "angles"),
        (lambda qkv: ops.rotary_embedding(qkv, torch.ones(4, 2, 4, requires_grad=True)), "angles"),
        (lambda qkv: ops.rotary_embedding(qkv[..., :7], torch.ones(4, 2, 3)), "qkv"),
        (lambda qkv: ops.geglu(qkv[..., :7]), "x has shape"),
    ],
)
def test_errors_name_the_argument(call, name):
    with pytest.raises(ValueError, match=name):
        call(torch.ones(4, 3, 2, 8))
