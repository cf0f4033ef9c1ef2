"""The encoder's backward pass, against autograd on the block's formula in float64."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.on_meta import TritonOnMeta
from engine.checks.cases import attention_formula
from engine.models.copies import Bf16Copies
from engine.models.encoder import Encoder
from engine.models.groups import parameter_groups
from engine.models.shape import Attention, DropoutRates, Shape
from engine.runtime.backend import Backend
from engine.runtime.optimizer import FlatAdamW
from sentiwsp_kernels import rotary_angles
from sentiwsp_kernels.dropout import keyed_dropout

from ..support import assert_close

BERT = Shape(20, 16, 3, 2, 24, 80, 8, 2, 0, 1e-5, DropoutRates(0.1, 0.2, 0.3, 0, 0.15), 2)
MODERN = replace(
    BERT,
    embedding=16,
    types=0,
    dropout=DropoutRates(0.1, 0.2, 0.3, 0.15, 0),
    position_table=False,
    attention=(Attention(100.0), Attention(10.0, 2), Attention(10.0, 2)),
    prenorm=True,
    gated=True,
    bias=False,
)


def attend(qkv, batch, block, rate, monkeypatch):
    if base := block.attention.rotary_base:
        cos, sin = rotary_angles(batch["positions"], 8, base).double()[:, None, None].unbind(3)
        a, b = qkv[:, :2].chunk(2, 3)
        qkv = torch.cat([torch.cat([a * cos - b * sin, b * cos + a * sin], 3), qkv[:, 2:]], 1)
    with monkeypatch.context() as patch:
        at_site = lambda x, p, keys, _: keyed_dropout(x, p, keys, block.site)  # noqa: E731
        patch.setattr("engine.checks.cases.keyed_dropout", at_site)
        return attention_formula(qkv, batch["offsets"], rate, batch["keys"], block.attention.window)


def formula(encoder, weights, batch):
    shape, rates, keys = encoder.shape, encoder.shape.dropout, batch["keys"]

    def dense(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(name, x):
        vectors = weights[f"{name}.weight"], weights.get(f"{name}.bias")
        return F.layer_norm(x, x.shape[1:], *vectors, shape.eps)

    x = F.embedding(batch["ids"], weights["embeddings.words.weight"], shape.pad)
    if shape.position_table:
        x = x + weights["embeddings.positions.weight"][batch["positions"] + shape.first_position]
        x = x + weights["embeddings.types.weight"][batch.get("types", 0)]
    x = keyed_dropout(norm("embeddings.norm", x), rates.embedding, keys, 0)
    x = residual = dense("project", x) if "project.weight" in weights else x
    for number, block in enumerate(encoder.layers):
        layer = f"layers.{number}"
        qkv = dense(f"{layer}.qkv", x).view(len(x), 3, 2, 8)
        attended = attend(qkv, batch, block, rates.attention, pytest.MonkeyPatch).flatten(1)
        y = dense(f"{layer}.attention_output", attended)
        total = residual + keyed_dropout(y, rates.attention_output, keys, block.site + 1)
        x = norm(f"{layer}.norm_after_attention", total)
        residual, up = total if shape.prenorm else x, dense(f"{layer}.up", x)
        up = F.gelu(up[:, :24]) * up[:, 24:] if shape.gated else F.gelu(up)
        y = dense(f"{layer}.down", keyed_dropout(up, rates.activation, keys, block.site + 2))
        total = residual + keyed_dropout(y, rates.mlp_output, keys, block.site + 2)
        x = norm(f"{layer}.norm_after_mlp", total)
        residual = total if shape.prenorm else x
    return x


def made(shape, lengths, typed=False):
    torch.manual_seed(sum(lengths))
    encoder, tokens = Encoder(shape), sum(lengths) + 2
    for weight in encoder.parameters():
        weight.data.normal_(0, 0.4)
    batch = {
        "ids": torch.randint(20, (tokens,)),
        "positions": torch.cat([torch.arange(n) for n in (*lengths, 2)]),
        "offsets": torch.tensor([0, *lengths]).cumsum(0),
        "keys": torch.randint(2**31 - 1, (tokens,), dtype=torch.int32),
    }
    return encoder, batch | ({"types": torch.randint(2, (tokens,))} if typed else {})


def assert_gradients(encoder, batch, rows, device, flat=True):
    weights = {n: w.detach().double().requires_grad_() for n, w in encoder.named_parameters()}
    expected = formula(encoder, weights, batch)[slice(None) if rows is None else rows]
    expected.backward(upstream := torch.randn_like(expected))
    encoder.to(device)
    if flat:
        copies = Bf16Copies(encoder, parameter_groups(encoder, 0.01, 0.9), torch.float32)
        FlatAdamW(copies, Backend(device, torch.float32))
    batch = {name: each.to(device) for name, each in batch.items()}
    rows = None if rows is None else rows.to(device)
    # Two passes are under way at once, and their gradients add up.
    states = [encoder(batch, torch.float32, rows) for _ in range(2)]
    (states[0] / 4 + states[1] * 3 / 4).backward(upstream.float().to(device))
    assert_close(states[0], expected)
    for name, weight in encoder.named_parameters():
        assert_close(weight.grad, weights[name].grad, 3e-4)


@pytest.mark.parametrize("form", ["reference", "numba"], indirect=True)
@settings(max_examples=12)
@given(
    shape=st.sampled_from([BERT, MODERN]),
    lengths=st.lists(st.integers(1, 70), min_size=1, max_size=3),
    few_rows=st.booleans(),
    typed=st.booleans(),
    recompute=st.booleans(),
)
def test_every_gradient_with_every_dropout(device, shape, lengths, few_rows, typed, recompute):
    encoder, batch = made(shape, lengths, typed)
    if recompute:
        encoder.recompute_layers()
    assert_gradients(encoder, batch, batch["offsets"][:-1] if few_rows else None, device, typed)


@pytest.mark.parametrize("form", ["triton"], indirect=True)
@pytest.mark.parametrize(("shape", "lengths"), [(BERT, [35, 1, 1, 2, 1]), (MODERN, [7, 3])])
def test_layers_together_as_on_a_gpu(shape, lengths, device):
    """The long sequence takes its programs more than one turn."""
    encoder, batch = made(shape, lengths)
    assert_gradients(encoder, batch, batch["offsets"][:-1], device)


def test_a_gpu_takes_one_product_for_the_same_matrix_of_several_layers():
    pytest.importorskip("triton")
    encoder, batch = made(replace(BERT, layers=6), [5, 3])
    backend = Backend(torch.device("meta"), torch.bfloat16)
    FlatAdamW(Bf16Copies(encoder.to("meta"), parameter_groups(encoder), backend.dtype), backend)
    with TritonOnMeta() as recorded:
        encoder({n: each.to("meta") for n, each in batch.items()}, backend.dtype).sum().backward()
    batches = sorted(len(args[0]) for op, args in recorded.calls if "baddbmm" in str(op))
    assert batches == [1] * 7 + [2] * 3 + [4] * 3  # Each `qkv` and the projection are alone.


def test_a_second_backward_pass_is_refused():
    encoder, batch = made(BERT, [4])
    total = encoder(batch, torch.float32).sum()
    total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="runs once"):
        total.backward()
