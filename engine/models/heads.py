"""What sits on the encoder: the generator's head, the detection head and the classifier."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sentiwsp_kernels import bias_gelu, mlm_loss_and_sample, rtd_loss

from .encoder import Encoder, dropped
from .layers import Batch, Dense, as_dtype
from .shape import Shape


class GeneratorHead(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.dense = Dense(shape.hidden, shape.embedding)
        self.norm = nn.LayerNorm(shape.embedding, shape.eps)
        self.bias = nn.Parameter(torch.zeros(shape.vocabulary))

    def forward(
        self, states: Tensor, words: Tensor, labels: Tensor, uniform: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The summed cross-entropy over the embedding table `words`, and a sample for each row."""
        x = self.norm(bias_gelu(self.dense.product(states), self.dense.bias).float()).to(
            states.dtype
        )
        words = as_dtype(words, x.dtype)
        return mlm_loss_and_sample(x, words, self.bias, labels, reduction="sum", uniform=uniform)


class DetectionHead(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.dense, self.out = Dense(shape.hidden, shape.hidden), Dense(shape.hidden, 1)

    def forward(self, states: Tensor, replaced: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss over `real` tokens, and the logits."""
        x, out = bias_gelu(self.dense.product(states), self.dense.bias), self.out
        return rtd_loss(
            x, out.weight, out.bias, replaced, mask=real, reduction="sum", return_logits=True
        )


class Classifier(nn.Module):
    """The encoder with the head that `transformers` gives its family."""

    def __init__(self, encoder: Encoder, classes: int) -> None:
        super().__init__()
        width = encoder.shape.hidden
        self.encoder = encoder
        self.head = nn.ModuleDict({"dense": Dense(width, width), "out": Dense(width, classes)})

    def forward(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        shape = self.encoder.shape
        keys = batch["keys"][batch["first"]] if "keys" in batch else None
        x = self.encoder.embed(batch, dtype).float()
        if shape.family != "bert":
            x = dropped(x, shape.classifier_dropout, keys, 1)
        x = (F.gelu if shape.family == "electra" else torch.tanh)(self.head["dense"](x))
        return self.head["out"](dropped(x, shape.classifier_dropout, keys, 2))
