"""A `sentence-transformers` run with `info_nce` in place of `MultipleNegativesRankingLoss`.

Usage: python sentence_transformers_loss.py [MODEL]
"""

import sys
import tempfile
from typing import Any

from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from torch import Tensor, nn, stack

from sentiwsp_kernels import info_nce


class FusedRankingLoss(nn.Module):
    def __init__(self, model: SentenceTransformer) -> None:
        super().__init__()
        self.model = model

    def forward(self, columns: list[dict[str, Tensor]], labels: Tensor | None) -> Tensor:
        queries, positives, *negatives = (self.model(c)["sentence_embedding"] for c in columns)
        return info_nce(queries, positives, stack(negatives, 1) if negatives else None)


def train(loss: Any) -> float:
    model = SentenceTransformer(
        sys.argv[1] if sys.argv[1:] else "sentence-transformers/all-MiniLM-L6-v2"
    )
    for part in model.modules():  # The two runs would draw their masks in different orders.
        if isinstance(part, nn.Dropout):
            part.p = 0
    things = ["film", "meal", "room", "book", "song", "game", "show", "trip"]
    data = Dataset.from_dict(
        {
            "anchor": [f"the {thing} was wonderful" for thing in things],
            "positive": [f"i loved this {thing}" for thing in things],
            "negative": [f"the {thing} was dreadful" for thing in things],
        }
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = SentenceTransformerTrainingArguments(
            folder, per_device_train_batch_size=4, save_strategy="no", report_to="none"
        )
        trainer = SentenceTransformerTrainer(model, arguments, data, loss=loss(model))
        return float(trainer.train().training_loss)


fused, stock = train(FusedRankingLoss), train(MultipleNegativesRankingLoss)
print(f"fused {fused:.4f}\nstock {stock:.4f}")
