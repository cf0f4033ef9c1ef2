"""The sentence phase's losses, on embeddings laid out as queries, positives, then negatives."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from sentiwsp_kernels import info_nce

from .sentence_settings import SentenceSettings

_WARMUP_TEMPERATURE = 0.05


def contrastive_loss(embeddings: Tensor, ids: Tensor, settings: SentenceSettings) -> Tensor:
    """`ids` names the sentence behind each positive and each negative."""
    s, size = settings, settings.training.batch_size
    queries, positives = embeddings[:size], embeddings[size : 2 * size]
    if len(ids) == size:  # Eq. 4, which is always over cosines.
        temperature = s.temperature if s.similarity == "cosine" else _WARMUP_TEMPERATURE
        return info_nce(queries, positives, temperature=temperature, positive_ids=ids)
    negatives = embeddings[2 * size :].unflatten(0, (size, -1))
    if s.loss == "nll":
        return info_nce(
            queries,
            positives,
            negatives,
            temperature=s.temperature,
            similarity=s.similarity,
            positive_ids=ids[:size],
            negative_ids=ids[size:].view(size, -1),
        )
    if s.similarity == "cosine":
        queries, positives, negatives = (
            F.normalize(x, dim=-1) for x in (queries, positives, negatives)
        )
    near, far = (queries * positives).sum(1), (queries[:, None] * negatives).sum(2)
    if s.loss == "triplet":
        return (s.margin - near[:, None] + far).relu().mean()
    # Eq. 5, with the cosine moved to [0, 1] so that both logarithms exist.
    return -(
        ((1 + near) / 2).clamp_min(1e-6).log() + ((1 - far) / 2).clamp_min(1e-6).log().sum(1)
    ).mean()
