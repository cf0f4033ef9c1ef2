import pytest
import torch

from engine.checks.cases import CASES, make_mlm, mlm_formula, place
from sentiwsp_kernels import MLMLossAndSample, mlm_loss_and_sample

from .cases import assert_matches, error

CASE = CASES["mlm_loss_and_sample"]


def draw(bias, uniform):
    zeros = bias.new_zeros
    labels = zeros(len(uniform), dtype=torch.long)
    arguments = zeros(len(uniform), 4), zeros(len(bias), 4), bias, labels
    return mlm_loss_and_sample(*arguments, uniform=uniform.to(bias.device))[1].cpu()


@pytest.mark.parametrize("vocabulary", [1, 127, 129, 4095, 4097, 9000])
@pytest.mark.parametrize("shift", [-30.0, 200.0])
def test_ragged_tiles_and_large_biases(vocabulary, shift, device):
    tensors = make_mlm(5, 8, vocabulary)
    tensors["bias"] += shift
    tensors = place(tensors, device)
    assert_matches(CASE, tensors, 1e-4)
    assert mlm_loss_and_sample(**tensors)[1].max() < vocabulary


def test_several_chunks_and_no_bias(device, monkeypatch):
    monkeypatch.setattr("sentiwsp_kernels._chunked.chunk_rows", lambda *_: 4)
    tensors = place(make_mlm(14, 8), device)
    del tensors["bias"]
    for reduction in ("none", "mean"):
        assert_matches(CASE, tensors, bias=None, reduction=reduction)


def test_a_very_unlikely_label_has_a_finite_loss(device):
    tensors = make_mlm(1, 8)
    tensors["bias"][tensors["labels"]] = -500
    assert_matches(CASE, place(tensors, device))


def test_nothing_to_predict(device):
    tensors = make_mlm(4, 8) | {"labels": torch.full((4,), -100)}
    assert_matches(CASE, place(tensors, device))


def test_samples_invert_the_distribution(device):
    bias, uniform = torch.randn(9000) * 3, torch.rand(40)
    running = bias.double().softmax(0).cumsum(0)
    samples = draw(bias.to(device), uniform)
    assert (running[samples] > uniform - 1e-5).all()
    assert (torch.cat([running.new_zeros(1), running])[samples] < uniform + 1e-5).all()


def test_extreme_draws_take_possible_ids(device):
    bias = torch.full((9000,), -torch.inf)
    bias[[4500, 4600]] = 0
    assert draw(bias.to(device), torch.tensor([0, 1 - 2**-24, 1])).tolist() == [4500, 4600, 4600]


def test_samples_follow_the_softmax_and_the_seed():
    count, bias = 20_000, torch.randn(200) / 2
    arguments = (
        torch.zeros(count, 4),
        torch.zeros(200, 4),
        bias,
        torch.zeros(count, dtype=torch.long),
    )
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(MLMLossAndSample()(*arguments)[1])
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[0], runs[2])
    expected = bias.softmax(0) * count
    chi_square = ((runs[0].bincount(minlength=200) - expected) ** 2 / expected).sum()
    assert 140 < chi_square < 270  # 199 degrees of freedom, 0.1% in each tail


@pytest.mark.parametrize("label", [-1, 301, 2**40])
def test_a_label_out_of_range_is_never_a_number(label, form, device):
    tensors = place(make_mlm(3, 8) | {"labels": torch.tensor([0, label, 1])}, device)
    if form != "triton":
        with pytest.raises(ValueError, match="labels"):
            mlm_loss_and_sample(**tensors)
    else:
        losses = mlm_loss_and_sample(**tensors, reduction="none")[0]
        assert losses.isnan().tolist() == [False, True, False]


@pytest.mark.gpu
def test_more_than_two_billion_logits():
    tensors = place(make_mlm(70_400, 64, 30_522), "cuda", torch.bfloat16)
    losses = mlm_loss_and_sample(**tensors, reduction="none")[0]
    last = {k: t[-40:] if len(t) == 70_400 else t for k, t in tensors.items()}
    assert (
        error(losses[-40:], mlm_formula(**place(last, "cpu", torch.float64), reduction="none"))
        < 1e-2
    )


def test_predictions_are_the_first_of_the_likeliest_ids(device):
    tensors = make_mlm(6, 8, 9000)
    tensors["hidden"][0], tensors["bias"][[4200, 8500]] = 0, 4.5
    expected = (tensors["hidden"] @ tensors["weight"].T + tensors["bias"]).argmax(1)
    _, _, predictions = MLMLossAndSample(return_predictions=True)(**place(tensors, device))
    assert torch.equal(predictions.cpu(), expected) and expected[0] == 4200
