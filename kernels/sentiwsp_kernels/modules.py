"""An `nn.Module` for each loss."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from .contrastive import info_nce
from .mlm import mlm_loss_and_sample
from .rtd import rtd_loss


class RTDLoss(nn.Module):
    """`rtd_loss` with its options set."""

    def __init__(self, reduction: str = "mean", *, return_predictions: bool = False) -> None:
        super().__init__()
        self.reduction, self.return_predictions = reduction, return_predictions

    def forward(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        replaced: Tensor,
        mask: Tensor | None = None,
    ) -> Any:
        return rtd_loss(
            hidden,
            weight,
            bias,
            replaced,
            mask=mask,
            reduction=self.reduction,
            return_predictions=self.return_predictions,
        )


class MLMLossAndSample(nn.Module):
    """`mlm_loss_and_sample` with its options set."""

    def __init__(
        self, ignore_index: int = -100, reduction: str = "mean", *, return_predictions: bool = False
    ) -> None:
        super().__init__()
        self.ignore_index, self.reduction = ignore_index, reduction
        self.return_predictions = return_predictions

    def forward(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor
    ) -> tuple[Tensor, ...]:
        return mlm_loss_and_sample(
            hidden,
            weight,
            bias,
            labels,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            return_predictions=self.return_predictions,
        )


class InfoNCELoss(nn.Module):
    """`info_nce` with its options set. A `learnable` temperature is kept as its logarithm."""

    def __init__(
        self,
        temperature: float = 0.05,
        *,
        learnable: bool = False,
        reduction: str = "mean",
        similarity: str = "cosine",
        symmetric: bool = False,
        gather: bool = False,
        return_predictions: bool = False,
    ) -> None:
        super().__init__()
        if not temperature > 0:
            raise ValueError(f"temperature is {temperature}; expected a positive number")
        self._fixed = temperature
        self.log_temperature = (
            nn.Parameter(torch.tensor(math.log(temperature))) if learnable else None
        )
        self.reduction, self.similarity = reduction, similarity
        self.symmetric, self.gather = symmetric, gather
        self.return_predictions = return_predictions

    @property
    def temperature(self) -> float | Tensor:
        return self._fixed if self.log_temperature is None else self.log_temperature.exp()

    def forward(
        self,
        queries: Tensor,
        positives: Tensor,
        negatives: Tensor | None = None,
        positive_ids: Tensor | None = None,
        negative_ids: Tensor | None = None,
    ) -> Any:
        return info_nce(
            queries,
            positives,
            negatives,
            temperature=self.temperature,
            reduction=self.reduction,
            similarity=self.similarity,
            symmetric=self.symmetric,
            gather=self.gather,
            positive_ids=positive_ids,
            negative_ids=negative_ids,
            return_predictions=self.return_predictions,
        )
