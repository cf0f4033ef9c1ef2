import torch

from engine.checks.cases import CASES, place, rtd_formula
from sentiwsp_kernels import RTDLoss, rtd_loss

from .cases import assert_matches, error

CASE = CASES["rtd_loss"]


def test_huge_logits_and_an_empty_mask(device):
    tensors = CASE.make(300, 40)
    assert_matches(CASE, place(tensors | {"hidden": tensors["hidden"] * 300}, device), 1e-4)
    assert_matches(CASE, place(tensors | {"mask": torch.zeros(300, dtype=torch.bool)}, device))


def test_logits_and_no_mask(device):
    tensors = place(CASE.make(9, 8), device)
    everywhere = torch.ones_like(tensors.pop("mask"))
    loss, logits = rtd_loss(**tensors, return_logits=True)
    assert error(logits, tensors["hidden"] @ tensors["weight"][0] + tensors["bias"]) < 1e-5
    assert error(loss, rtd_formula(**tensors, mask=everywhere)) < 1e-5
    assert torch.equal(RTDLoss()(**tensors), loss)


def test_predictions_are_the_signs_of_the_logits(device):
    tensors = place(CASE.make(40, 8), device)
    expected = tensors["hidden"] @ tensors["weight"][0] + tensors["bias"] > 0
    assert torch.equal(RTDLoss(return_predictions=True)(**tensors)[1], expected)
    _, logits, predictions = rtd_loss(**tensors, return_logits=True, return_predictions=True)
    assert torch.equal(predictions, logits > 0)
