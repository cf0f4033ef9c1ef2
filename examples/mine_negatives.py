"""The refresher mining hard negatives for any encoder: here a mean-pooled `transformers` model.

Usage: python mine_negatives.py [MODEL]
"""

import copy
import sys
from functools import partial

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from engine.mining import Refresher

name = sys.argv[1] if sys.argv[1:] else "sentence-transformers/all-MiniLM-L6-v2"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).to(device)
corpus = [
    f"the {thing} was {quality}"
    for thing in ("film", "meal", "room")
    for quality in ("good", "bad", "dull")
]
queries, positives = ["a fine movie", "an awful dinner"], [0, 4]

snapshot = copy.deepcopy(model).eval()  # Its vectors must stay the same while `model` trains.


def encode(texts: list[str], rows: np.ndarray) -> torch.Tensor:
    batch = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt").to(device)
    real = batch["attention_mask"][..., None]
    return (snapshot(**batch).last_hidden_state * real).sum(1) / real.sum(1)


refresher = Refresher(
    len(corpus), model.config.hidden_size, device=device, top_k=4, negatives=2, ids=corpus
)
refresher.start(partial(encode, corpus), partial(encode, queries), positives)
for step in range(1, 11):
    # A training step on the last negatives goes here. On a GPU the refresh runs beside it.
    refresher.advance(step / 10)
for query, rows in zip(queries, refresher.finish().negatives, strict=True):
    print(query, "->", " | ".join(corpus[row] for row in rows))
