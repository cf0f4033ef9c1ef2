import pytest
import torch
import torch.nn.functional as F

from benchmarks.on_meta import TritonOnMeta
from engine.checks.cases import CASES, evaluate, info_nce_formula, normal, place
from sentiwsp_kernels import InfoNCELoss, info_nce

from .cases import assert_matches, error

CASE = CASES["info_nce"]


def in_chunks_of(rows, monkeypatch):
    """Makes a small batch take the way of a large one."""
    monkeypatch.setattr("sentiwsp_kernels._chunked.chunk_rows", lambda *_: rows)
    monkeypatch.setattr("sentiwsp_kernels._info_nce_fused.suits", lambda *_: False)


@pytest.mark.parametrize("similarity", ["cosine", "dot"])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("in_chunks", [False, True])
def test_options_with_repeats(similarity, symmetric, reduction, in_chunks, device, monkeypatch):
    if in_chunks:
        in_chunks_of(24, monkeypatch)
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
    in_chunks_of(128, monkeypatch)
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


@pytest.mark.parametrize("similarity", ["cosine", "dot"])
@pytest.mark.parametrize("in_chunks", [False, True])
def test_predictions_are_the_best_candidates_that_count(similarity, in_chunks, device, monkeypatch):
    if in_chunks:
        in_chunks_of(24, monkeypatch)
    tensors, ids = CASE.make(35, 12), torch.randint(20, (35, 3))
    del tensors["temperature"]
    queries, pool = tensors["queries"], torch.cat([tensors["positives"], *tensors["negatives"]])
    scores = queries @ (F.normalize(pool) if similarity == "cosine" else pool).T
    repeats = ids[:, :1] == torch.cat([ids[:, 0], ids[:, 1:].flatten()])
    expected = scores.masked_fill(repeats.fill_diagonal_(False), -torch.inf).argmax(1)
    tensors = place(tensors | {"positive_ids": ids[:, 0], "negative_ids": ids[:, 1:]}, device)
    loss, predictions = InfoNCELoss(similarity=similarity, return_predictions=True)(**tensors)
    assert torch.equal(predictions.cpu(), expected)
    assert torch.equal(loss, info_nce(**tensors, similarity=similarity))


def test_collapsed_vectors_are_not_all_called_right(device):
    same = torch.ones(40, 8, device=device)
    assert not info_nce(same, same, return_predictions=True)[1].any()


def test_a_usual_batch_on_a_gpu_stores_no_scores():
    pytest.importorskip("triton")
    queries = torch.empty(1024, 64, device="meta", requires_grad=True)
    with TritonOnMeta() as recorded:
        info_nce(queries, queries).backward()
    held = [a for launch in recorded.launches for a in launch.args if torch.is_tensor(a)]
    assert max(each.numel() for each in held) == queries.numel()


def test_vectors_wider_than_a_slice_of_their_gradient(device):
    assert_matches(CASE, place(CASE.make(33, 150), device), reduction="none")
