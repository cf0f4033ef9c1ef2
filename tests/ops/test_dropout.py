"""Keyed dropout, in the two ops that apply it."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from engine.checks.cases import CASES, Case, place
from sentiwsp_kernels import dropout_add_layer_norm, varlen_attention
from sentiwsp_kernels.dropout import keyed_dropout

from .cases import TOLERANCE, assert_matches


def random_keys(count):
    return torch.randint(-(2**31), 2**31 - 1, (count,), dtype=torch.int32)


def scaled_mask(keys, columns, site, p=0.3):
    return keyed_dropout(torch.ones(len(keys), columns, dtype=torch.float64), p, keys, site)


def test_masks_have_the_right_rate_and_are_independent():
    keys = random_keys(4000)
    masks = [
        scaled_mask(k, 64, s, 0.1) > 0 for k, s in ((keys, 0), (keys, 1), (random_keys(4000), 0))
    ]
    together = torch.cat(masks, 1).double()
    assert together.mean() == pytest.approx(0.9, abs=2e-3)
    assert (together.T.corrcoef() - torch.eye(192)).abs().max() < 0.09
    per_row = together.sum(1)
    assert per_row.var() == pytest.approx(192 * 0.09, rel=0.15)


def test_layer_norm_applies_one_mask_forward_and_backward(device):
    def formula(x, residual, weight, bias, x_bias, keys, dropout, site):
        total = residual + (x + x_bias) * scaled_mask(keys, x.shape[1], site)
        return F.layer_norm(total, weight.shape, weight, bias, 1e-12)

    tensors = CASES["dropout_add_layer_norm"].make(70, 40) | {"keys": random_keys(70)}
    case = Case(None, dropout_add_layer_norm, formula)
    assert_matches(case, place(tensors, device), dropout=0.3, site=5)


@pytest.mark.parametrize("lengths", [[3, 0, 33, 1, 17], [130, 64, 100]])
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_attention_applies_one_mask_forward_and_backward(lengths, dtype, form, device):
    if form == "triton" and device.type == "cpu" and dtype != torch.float32 and lengths[0] > 3:
        pytest.skip("slow in the interpreter")
    if form == "triton" and device.type == "cpu" and dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter gets bf16 wrong")

    def formula(qkv, offsets, keys, dropout, site):
        parts = []
        for start, end in itertools.pairwise(offsets.tolist()):
            q, k, v = qkv[start:end].permute(1, 2, 0, 3)
            n = end - start
            mask = scaled_mask(keys[start:end], n * 2, site).view(n, n, 2).permute(2, 0, 1)
            parts.append(((q @ k.mT / 4).softmax(-1) * mask @ v).transpose(0, 1))
        return torch.cat([*parts, qkv[-5:, 0] * 0])

    tokens = sum(lengths) + 5
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    tensors = {
        "qkv": torch.randn(tokens, 3, 2, 16),
        "offsets": offsets,
        "keys": random_keys(tokens),
    }
    case = Case(None, varlen_attention, formula)
    assert_matches(case, place(tensors, device, dtype), TOLERANCE[dtype], dropout=0.3, site=7)


@pytest.mark.parametrize("name", ["dropout_add_layer_norm", "varlen_attention"])
def test_without_keys_masks_follow_the_seed(name, device):
    tensors, runs = place(CASES[name].make(30, 8), device), []
    for seed in (1, 1, None):
        if seed:
            torch.manual_seed(seed)
        runs.append(CASES[name].run(**tensors, dropout=0.5))
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[1], runs[2])
