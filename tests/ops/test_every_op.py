"""What every public op promises, in both forms."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from benchmarks.on_meta import TritonOnMeta
from engine.checks.cases import CASES, evaluate, place

from .cases import LOSSES, TOLERANCE, assert_matches, error

every_op = pytest.mark.parametrize("name", CASES)
every_loss = pytest.mark.parametrize("name", LOSSES)


def skip_interpreted_bf16(form, device, dtype):
    if form == "triton" and device.type == "cpu" and dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter gets bf16 wrong")


@every_op
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_matches_float64(name, dtype, form, device):
    skip_interpreted_bf16(form, device, dtype)
    assert_matches(CASES[name], place(CASES[name].make(37, 24), device, dtype), TOLERANCE[dtype])


def scramble(tensor, how):
    """The same values in another memory layout."""
    if tensor.dim() == 0 or how == "dense":
        return tensor
    if how == "transposed":
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    if how == "offset":
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]


@every_op
@given(
    rows=st.sampled_from([0, 1, 2, 15, 17, 31, 32, 33]),
    width=st.sampled_from([5, 15, 16, 17, 33, 65]),
    how=st.sampled_from(["dense", "transposed", "offset", "sliced"]),
    reduction=st.sampled_from(["none", "mean", "sum"]),
)
def test_any_size_and_strides(name, device, rows, width, how, reduction):
    case = CASES[name]
    torch.manual_seed(rows + width)
    tensors = {k: scramble(t, how) for k, t in place(case.make(rows, width), device).items()}
    assert_matches(case, tensors, 1e-4, **{"reduction": reduction} if case.loss else {})


@pytest.mark.parametrize("name", [n for n in CASES if not n.startswith(("varlen", "rotary"))])
def test_any_leading_shape(name, device):
    case = CASES[name]
    options = {"reduction": "none"} if case.loss else {}
    flat = place(case.make(6, 8), device)
    nested = {k: t.unflatten(0, (2, 3)) if t.shape[:1] == (6,) else t for k, t in flat.items()}
    assert_matches(case, nested, **options)
    single = {k: t[0] if t.shape[:1] == (6,) else t for k, t in flat.items()}
    assert_matches(case, single, **options)


@every_op
def test_gradient_of_a_plain_sum(name, device):
    case = CASES[name]
    options = {"reduction": "none"} if case.loss else {}
    tensors = place(case.make(9, 8), device)
    stride_zero = torch.ones((), device=device).expand(case.run(**tensors, **options).shape)
    assert_matches(case, tensors, 1e-4, stride_zero, **options)


@every_loss
def test_upstream_gradients_count(name, device):
    tensors = place(CASES[name].make(9, 8), device)
    assert_matches(CASES[name], tensors, upstream=torch.arange(9.0) ** 2, reduction="none")
    assert_matches(CASES[name], tensors, upstream=torch.zeros(9), reduction="none")
    for scale in (50.0, 65_536.0):
        assert_matches(CASES[name], tensors, upstream=torch.tensor(scale))


@pytest.mark.parametrize("name", ["mlm_loss_and_sample", "info_nce"])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_upstream_gradient_is_not_rounded_to_bf16(name, where):
    """bf16 would round this one to 1, and leave the gradients as they are."""
    tensors, scale = place(CASES[name].make(64, 32), where, torch.bfloat16), 1.0035
    first = next(iter(tensors))
    unit, scaled = (
        evaluate(CASES[name].run, tensors, torch.tensor(s, device=where), reduction="sum")[first]
        for s in (1.0, scale)
    )
    found = (scaled.double() * unit).sum() / unit.double().square().sum()
    assert found.item() == pytest.approx(scale, abs=1.5e-3)


@every_loss
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_fp32_scalar_meets_16_bit_values_on_a_gpu(name, reduction):
    """CUDA would round the scalar to 16 bits first."""
    pytest.importorskip("triton")
    tensors = place(CASES[name].make(9, 16), "meta", torch.bfloat16)
    with TritonOnMeta() as recorded:
        next(iter(tensors.values())).requires_grad_()
        CASES[name].run(**tensors, reduction=reduction).sum().backward()
    assert recorded.launches
    for op, args in recorded.calls:
        if op.overloadpacket.__name__.rstrip("_") in ("mul", "div"):
            kinds = {(a.dtype, a.dim() > 0) for a in args if torch.is_tensor(a)}
            assert kinds != {(torch.bfloat16, True), (torch.float32, False)}


@every_op
def test_inputs_survive_and_backward_repeats(name, device):
    tensors = place(CASES[name].make(9, 8), device)
    before = {k: t.clone() for k, t in tensors.items()}
    floats = [t.requires_grad_() for t in tensors.values() if t.is_floating_point()]
    out = CASES[name].run(**tensors)
    upstream = torch.full_like(out, 3)
    first = [g.clone() for g in torch.autograd.grad(out, floats, upstream, retain_graph=True)]
    assert all(map(torch.equal, first, torch.autograd.grad(out, floats, upstream)))
    assert all(torch.equal(before[k], t) for k, t in tensors.items())
    assert (upstream == 3).all()


@pytest.mark.parametrize("name", [n for n in CASES if not n.startswith(("varlen", "info_nce"))])
def test_sums_over_rows_keep_their_precision(name, monkeypatch):
    monkeypatch.setattr("sentiwsp_kernels._chunked.chunk_rows", lambda *_: 32)
    for rows in (32, 32 * 256):
        tensors = place(CASES[name].make(rows, 16), "cpu", torch.bfloat16)
        upstream = torch.ones_like(CASES[name].run(**tensors))
        assert_matches(CASES[name], tensors, 1.5e-2, upstream)


@every_op
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("narrow", ["first", "others", "none"])
def test_mixed_dtypes(name, autocast, narrow, device):
    tensors = place(CASES[name].make(9, 16), device)
    for index, (key, tensor) in enumerate(tensors.items()):
        if tensor.is_floating_point() and narrow == ("others" if index else "first"):
            tensors[key] = tensor.half()
    with torch.autocast(device.type, torch.float16, enabled=autocast):
        assert_matches(CASES[name], tensors, 5e-3)


@every_op
def test_checkpointing_and_inference_mode(name, device):
    case, tensors = CASES[name], place(CASES[name].make(9, 8), device)
    plain = evaluate(case.run, tensors)
    again = evaluate(lambda **k: checkpoint(case.run, use_reentrant=False, **k), tensors)
    assert all(torch.equal(plain[k], again[k]) for k in plain)
    with torch.inference_mode():
        assert error(case.run(**tensors), plain["out"]) < 1e-6


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "sentiwsp":
            self.seen.append((op, args))
        return op(*args, **(kwargs or {}))


@every_op
def test_opcheck(name, device):
    case, tensors = CASES[name], place(CASES[name].make(9, 8), device)
    with Calls() as calls:
        case.run(**tensors, **{"reduction": "none"} if case.loss else {})
    [(op, args)] = calls.seen
    torch.library.opcheck(op, [args[0].clone().requires_grad_(), *args[1:]])
    if case.loss:
        with Calls() as calls:
            evaluate(case.run, tensors)
        for op, args in calls.seen:
            torch.library.opcheck(op, [a.detach() if torch.is_tensor(a) else a for a in args])


@every_op
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiles_whole(name, backend, device):
    case = CASES[name]
    torch.compiler.reset()
    compiled = torch.compile(case.run, fullgraph=True, backend=backend)
    for rows in (9, 14):
        tensors = place(case.make(rows, 8), device)
        expected, actual = evaluate(case.run, tensors), evaluate(compiled, tensors)
        assert all(error(actual[k], expected[k]) < 1e-5 for k in expected)


@pytest.mark.parametrize("name", [n for n in CASES if n != "rotary_embedding"])
def test_errors_name_the_argument(name):
    case = CASES[name]
    tensors = case.make(9, 8)
    for index, (key, tensor) in enumerate(tensors.items()):
        wrong = [tensor.to(torch.complex64), "text"]
        if index:
            wrong += [tensor.to("meta"), torch.stack([tensor] * 2, -1)]
        for value in wrong[: 1 if key == "temperature" else None]:
            with pytest.raises((TypeError, ValueError), match=key):
                case.run(**tensors | {key: value})
    if case.loss:
        with pytest.raises(ValueError, match="reduction"):
            case.run(**tensors, reduction="average")


@pytest.mark.gpu
@every_op
def test_cuda_graph_replay(name):
    case = CASES[name]
    static, fresh = (place(case.make(37, 64), "cuda") for _ in range(2))
    upstream = torch.ones_like(case.run(**static))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        evaluate(case.run, static, upstream)
    with torch.cuda.graph(graph, stream=stream):
        actual = evaluate(case.run, static, upstream)
    for key, tensor in fresh.items():
        static[key].copy_(tensor)
    graph.replay()
    expected = evaluate(case.run, fresh, upstream)
    assert all(error(actual[k], expected[k]) < 1e-5 for k in expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rtd_loss", "bias_gelu", "dropout_add_layer_norm"])
def test_last_rows_past_two_billion_elements(name):
    case, rows = CASES[name], 2**31 // 1024 + 64
    small = place(case.make(64, 1024), "cuda", torch.bfloat16)
    large = {
        k: t[None].expand(rows // 64, *t.shape).flatten(0, 1) if len(t) == 64 else t
        for k, t in small.items()
    }
    options = {"reduction": "none"} if case.loss else {}
    ones = [torch.ones_like(case.run(**t, **options)) for t in (small, large)]
    expected, actual = (
        evaluate(case.run, t, u, **options) for t, u in zip((small, large), ones, strict=True)
    )
    for key in ("out", next(iter(small))):
        assert error(actual[key][-64:], expected[key]) < 1e-2


@every_op
def test_a_second_derivative_is_refused(name, form, device):
    if (name, form) == ("bias_gelu", "reference"):
        pytest.skip("this form is plain autograd, which has one")
    tensors = place(CASES[name].make(6, 8), device)
    first = next(t for t in tensors.values() if t.is_floating_point()).requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(CASES[name].run(**tensors).sum(), first, create_graph=True)


@pytest.mark.parametrize("name", [n for n in CASES if n.startswith(("rtd", "mlm"))])
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_masked_rows_add_nothing(name, reduction, poison, device):
    case = CASES[name]
    tensors = place(case.make(37, 24), device)
    masked = ~tensors["mask"] if "mask" in tensors else tensors["labels"] == -100
    poisoned = tensors | {"hidden": tensors["hidden"].masked_fill(masked[:, None], poison)}
    assert masked.any()
    torch.testing.assert_close(
        evaluate(case.run, poisoned, reduction=reduction),
        evaluate(case.run, tensors, reduction=reduction),
    )


def test_tokens_past_the_last_sequence_add_nothing(device):
    case = CASES["varlen_attention"]
    qkv, offsets = torch.randn(20, 3, 2, 8, device=device), torch.tensor([0, 5, 13], device=device)
    poisoned = qkv.index_fill(0, torch.arange(13, 20, device=device), torch.nan)
    torch.testing.assert_close(
        evaluate(case.run, {"qkv": poisoned, "offsets": offsets}),
        evaluate(case.run, {"qkv": qkv, "offsets": offsets}),
    )
