"""Lays logged figures out as line charts for an SVG of 420 by 190."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .results import METRICS

_TITLES = {
    "loss": "Loss",
    "generator_loss": "Generator loss",
    "detection_loss": "Detection loss",
    "precision": "Detection precision",
    "recall": "Detection recall",
    "agreement": "Agreement with the targets",
    **{f"valid_{metric}": f"Validation {name}" for metric, name in METRICS.items()},
    "tokens_per_s": "Tokens a second",
    "lr": "Learning rate",
}
_ACROSS, _UP = (72, 408), (164, 12)
_MOST_POINTS = 500


@dataclass
class Chart:
    title: str
    points: list[tuple[float, float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    refreshes: list[float]


def _chart(name: str, metrics: list[dict[str, float]]) -> Chart:
    pairs = np.array([(line["step"], line[name]) for line in metrics if name in line])
    steps, values = np.array(
        [part.mean(0) for part in np.array_split(pairs, min(len(pairs), _MOST_POINTS))]
    ).T
    last = int(metrics[-1]["step"])
    low, high = 0 if name == "tokens_per_s" else values.min(), values.max()
    high = high if high > low else low + 1

    def x(step: float) -> float:
        return round(float(np.interp(step, (0, last), _ACROSS)), 1)

    def y(value: float) -> float:
        return round(float(np.interp(value, (low, high), _UP)), 1)

    return Chart(
        _TITLES[name],
        [(x(step), y(value)) for step, value in zip(steps, values, strict=True)],
        [(x(step), f"{step:,}") for step in (0, last // 2, last)],
        [(y(v), f"{v:,.0f}" if v >= 1000 else f"{v:.3g}") for v in np.linspace(low, high, 3)],
        [x(line["step"]) for line in metrics if "refresh_s" in line],
    )


def charts(metrics: list[dict[str, float]]) -> list[Chart]:
    return [_chart(name, metrics) for name in _TITLES if any(name in line for line in metrics)]
