import pytest
import torch

from engine.checks.cases import CASES, evaluate, info_nce_formula, normal, place
from sentiwsp_kernels import InfoNCELoss, info_nce

from .cases import assert_matches, error
from .on_meta import TritonOnMeta

CASE = CASES["info_nce"]


@pytest.mark.parametrize("similarity", ["cosine", "dot"])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_options_with_repeats_over_several_chunks(
    similarity, symmetric, reduction, device, monkeypatch
):
    monkeypatch.setattr("sentiwsp_kernels._chunked.chunk_rows", lambda *_: 24)
    ids = {"positive_ids": torch.randint(6, (35,)), "negative_ids": torch.randint(6, (35, 2))}
    options = {"similarity": similarity, "symmetric": symmetric, "reduction": reduction}
    assert_matches(CASE, place(CASE.make(35, 12) | ids, device), **options)


def test_all_candidates_repeat_the_positive(device):
    tensors = normal(queries=(40, 8), positives=(40, 8)) | {"positive_ids": torch.zeros(40).long()}
    assert_matches(CASE, place(tensors, device), 1e-3)


def test_low_temperature(device):
    queries = torch.randn(20, 32) + 3
    tensors = {"queries": queries, "positives": queries + torch.randn(20, 32)}
    assert_matches(CASE, place(tensors, device), 2e-4, temperature=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_zero_vectors_have_no_gradient(dtype, device):
    tensors = CASE.make(6, 8)
    tensors["queries"][0] = tensors["positives"][1] = tensors["negatives"][2] = 0
    result = evaluate(info_nce, place(tensors, device, dtype))
    assert error(result["out"], info_nce_formula(**tensors)) < 2e-3
    assert all(value.isfinite().all() for value in result.values())
    assert not result["queries"][0].any() and not result["positives"][1].any()


def test_error_does_not_grow_with_the_chunks(monkeypatch):
    tensors = place(normal(queries=(1024, 16), positives=(1024, 16)), "cpu", torch.bfloat16)
    for rows in (1024, 4):
        monkeypatch.setattr("sentiwsp_kernels._chunked.chunk_rows", lambda *_, rows=rows: rows)
        assert_matches(CASE, tensors, 1e-2, temperature=0.5, reduction="sum")


def test_the_module_learns_its_temperature():
    module, tensors = InfoNCELoss(0.1, learnable=True), normal(queries=(8, 8), positives=(8, 8))
    module(**tensors).backward()
    log = torch.tensor(0.1).log().requires_grad_()
    info_nce_formula(**tensors, temperature=log.exp()).backward()
    assert error(module.log_temperature.grad, log.grad) < 1e-5


def test_more_tiles_than_the_loss_kernel_holds_at_once(device, monkeypatch):
    monkeypatch.setattr("sentiwsp_kernels._info_nce._BLOCK", 2)
    tensors = normal(queries=(34, 8), positives=(34, 8), negatives=(34, 3, 8))
    assert_matches(CASE, place(tensors, device))


def test_millions_of_candidates_stay_within_the_grid_limits():
    pytest.importorskip("triton")
    queries, negatives = (
        torch.empty(32, 16, device="meta"),
        torch.empty(32, 70_000, 16, device="meta"),
    )
    with TritonOnMeta() as recorded:  # It checks each launch against the limits.
        info_nce(queries.requires_grad_(), queries, negatives).backward()
    assert any(
        32 * 70_001 in [a for a in args if type(a) is int] for _, args, _ in recorded.launches
    )


@pytest.mark.gpu
def test_millions_of_candidates():
    tensors = normal(queries=(32, 16), positives=(32, 16), negatives=(32, 70_000, 16))
    assert_matches(CASE, place(tensors, "cuda"), 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [300, 1100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_larger_tiles(rows, dtype):
    tensors = place(CASE.make(rows, 768), "cuda", dtype)
    assert_matches(CASE, tensors, 1e-4 if dtype == torch.float32 else 3e-2, reduction="sum")
