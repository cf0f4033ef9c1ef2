"""Compares an op with its formula, which is evaluated in float64."""

import torch

from engine.checks.cases import CASES, evaluate, place

LOSSES = [name for name, case in CASES.items() if case.loss]
TOLERANCE = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def error(actual, expected):
    expected = expected.cpu().double()
    return ((actual.cpu().double() - expected).norm() / expected.norm().clamp_min(0.05)).item()


def assert_matches(case, tensors, tolerance=3e-5, upstream=None, **options):
    actual = evaluate(case.run, tensors, upstream, **options)
    expected = evaluate(case.formula, place(tensors, "cpu", torch.float64), upstream, **options)
    for name, value in expected.items():
        assert actual[name].shape == value.shape, name
        assert error(actual[name], value) < tolerance, name
