"""What sits on a backbone: the generator's head, the detection head and a classifier's head."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sentiwsp_kernels import bias_gelu, mlm, mlm_loss_and_sample, rtd_loss

from ..data.ragged import IGNORED
from .backbone import Backbone
from .layers import Batch, Dense, as_dtype, copy_of, dropout, gradient_of

Activation = Callable[[Tensor], Tensor]
_FEW_LOGITS = 2**24


class _KeepsLogits(torch.autograd.Function):
    """`mlm_loss_and_sample`, whose products wait for the backward pass. The table's gradient then
    goes from its product straight to the table, with no pass to scale it and none to add it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, words: Tensor, bias: Tensor, *draws: Tensor) -> Any:
        losses, samples = bias.new_empty(len(x)), bias.new_empty(len(x), dtype=torch.int64)
        options = None, IGNORED, any(ctx.needs_input_grad)
        table, ctx.words = copy_of(words, x.dtype), words
        d_logits = mlm.score_rows(x, table, bias, *draws, losses, samples, *options)
        ctx.save_for_backward(d_logits, x, table)
        ctx.mark_non_differentiable(samples)
        ctx.set_materialize_grads(False)
        return losses.sum(), samples

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
        d_logits, x, table = ctx.saved_tensors
        each, total = upstream[None], gradient_of(ctx.words)
        dx, d_bias = mlm.backward_products(d_logits, x, table, each, total)
        return dx, None, d_bias, None, None


class VocabularyHead(nn.Module):
    """Scores every token by the word table that it is tied to."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(vocabulary))

    def transform(self, states: Tensor) -> Tensor:
        return states

    def forward(
        self, states: Tensor, words: Tensor, labels: Tensor, uniform: Tensor
    ) -> tuple[Tensor, ...]:
        """The summed cross-entropy over the table `words`, and a sample for each row."""
        x = self.transform(states).to(states.dtype)
        # The logits are kept if they are few, or take no more memory than the table's gradient.
        if len(x) * len(words) <= max(_FEW_LOGITS, 2 * words.numel()):
            return _KeepsLogits.apply(x, words, self.bias, labels, uniform)
        words = as_dtype(words, x.dtype)
        return mlm_loss_and_sample(x, words, self.bias, labels, reduction="sum", uniform=uniform)


class GeneratorHead(VocabularyHead):
    """BERT's masked-language head."""

    def __init__(self, hidden: int, embedding: int, vocabulary: int, eps: float) -> None:
        super().__init__(vocabulary)
        self.dense, self.norm = Dense(hidden, embedding), nn.LayerNorm(embedding, eps)

    def transform(self, states: Tensor) -> Tensor:
        return self.norm(bias_gelu(self.dense.product(states), self.dense.bias).float())


class DetectionHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense, self.out = Dense(width, width), Dense(width, 1)

    def forward(self, states: Tensor, replaced: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss over `real` tokens, and the logits."""
        x, out = bias_gelu(self.dense.product(states), self.dense.bias), self.out
        return rtd_loss(
            x, out.weight, out.bias, replaced, mask=real, reduction="sum", return_logits=True
        )


class ClassifierHead(nn.Module):
    """Two layers on a pooled vector, with `dropout` before the first and between the two."""

    def __init__(
        self,
        dense: Dense,
        activation: Activation,
        outputs: int,
        dropout: tuple[float, float] = (0, 0),
        norm: nn.LayerNorm | None = None,
    ) -> None:
        super().__init__()
        self.dense, self.activation, self.dropout = dense, activation, dropout
        self.norm = norm or nn.Identity()
        self.out = Dense(len(dense.weight), outputs)

    def forward(self, pooled: Tensor, keys: Tensor | None) -> Tensor:
        before, between = self.dropout
        x = self.norm(self.activation(self.dense(dropout(pooled, before, keys, site=1))))
        return self.out(dropout(x, between, keys, site=2))


class Classifier(nn.Module):
    """A batch to fp32 logits [sequences, outputs]."""

    def __init__(self, encoder: Backbone, head: nn.Module) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head
        self.loaded_dense = False  # Whether the checkpoint had the head's first layer.

    @property
    def output_layer(self) -> nn.Module:
        """It has a row of its `weight` and an entry of its `bias` for each output."""
        return self.head.get_submodule("out")

    def forward(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        keys = batch["keys"][batch["first"]] if "keys" in batch else None
        return self.head(self.encoder.pooled(batch, dtype).float(), keys)
