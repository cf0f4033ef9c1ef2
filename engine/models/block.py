"""The one transformer block, for every padding-free family, with its backward pass.

    x, residual = add_and_norm(residual, attention(x))
    x, residual = add_and_norm(residual, mlp(x))

`x` is always the LayerNorm of the sum. In a post-norm model that is the next residual too. In a
pre-norm model the sum itself goes on, and so the norm after one part is the one that its checkpoint
stores before the next part. Either way, an addition and a norm are one kernel.

Autograd sees nothing here. `forward` returns what `backward` needs, and `backward` goes through the
same lines from the last to the first.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sentiwsp_kernels import attention, form_for, gelu, layer_norm
from sentiwsp_kernels.dropout import drop
from sentiwsp_kernels.geglu import backward as geglu_backward
from sentiwsp_kernels.geglu import forward as geglu_forward
from sentiwsp_kernels.products import linear, plus_linear
from sentiwsp_kernels.rotary import rotate
from sentiwsp_kernels.sums import partial_sums

from .gradients import Gradients, Stacks
from .layers import Dense, copy_of, gradient_of
from .shape import Attention, DropoutRates, Shape

SITES_A_BLOCK = 3  # The probabilities, the attention's output and the MLP each have a dropout mask.


@dataclass(frozen=True)
class Context:
    """What all blocks share in one pass."""

    offsets: Tensor  # [sequences + 1]
    angles: dict[float, Tensor]  # For each rotary base.
    keys: Tensor | None  # [tokens]
    rates: DropoutRates
    rows: Tensor | None  # The tokens that the last layer is finished for, if not all.


class Norm(NamedTuple):
    """What a LayerNorm with its dropout keeps for the backward pass."""

    total: Tensor
    stats: Tensor
    keys: Tensor | None
    site: int
    p: float


@dataclass
class Saved:
    """A block's activations, in the order of the forward pass."""

    x: Tensor
    qkv: Tensor
    attended: Tensor
    log_sums: Tensor
    picked: Tensor  # The rows of `attended` that go on.
    keys: Tensor | None  # Their dropout keys.
    first_norm: Norm
    middle: Tensor
    up: Tensor
    activated: Tensor | None  # The Numba kernels compute it again, as fast as they could fetch it.
    second_norm: Norm


# The gradients of `x` and of the residual. In a post-norm model the first holds their sum.
Upstream = tuple[Tensor, Tensor | None]


class Block(nn.Module):
    def __init__(self, shape: Shape, attention: Attention, number: int, site: int) -> None:
        super().__init__()
        self.shape, self.attention, self.number, self.site = shape, attention, number, site
        hidden, bias = shape.hidden, shape.bias
        self.qkv = Dense(hidden, 3 * hidden, bias)
        self.attention_output = Dense(hidden, hidden, bias)
        self.norm_after_attention = nn.LayerNorm(hidden, shape.eps, bias=bias)
        self.up = Dense(hidden, 2 * shape.inner if shape.gated else shape.inner, bias)
        self.down = Dense(shape.inner, hidden, bias)
        self.norm_after_mlp = nn.LayerNorm(hidden, shape.eps, bias=bias)

    def matrices(self) -> list[Tensor]:
        return [each.weight for each in (self.qkv, self.attention_output, self.up, self.down)]

    def forward(
        self, x: Tensor, residual: Tensor, context: Context, stacks: Stacks
    ) -> tuple[Tensor, Tensor, Saved]:
        """`x` and `residual` are [tokens, hidden], and stay as they are."""
        shape, keys, rates, dtype = self.shape, context.keys, context.rates, x.dtype
        qkv = linear(x, copy_of(self.qkv.weight, dtype), copy_of(self.qkv.bias, dtype))
        qkv = qkv.view(x.shape[0], 3, shape.heads, shape.hidden // shape.heads)
        self._rotate(qkv, context, 1.0)
        picked = attended = stacks.new("attended", self.number, x, shape.hidden)
        log_sums = x.new_empty(x.shape[0], shape.heads, dtype=torch.float32)
        attention.forward(*self._inputs(qkv, context), attended, log_sums, *self._options(context))
        if (rows := self._rows(context)) is not None:
            picked, residual = attended.index_select(0, rows), residual.index_select(0, rows)
            keys = None if keys is None else keys.index_select(0, rows)

        middle = stacks.new("middle", self.number, picked, shape.hidden)
        mask = keys, self.site + 1, rates.attention_output
        y = self._product("attention_output", picked, stacks)
        residual, first_norm = self._add_and_norm(
            residual, y, self.attention_output, self.norm_after_attention, middle, *mask
        )

        up = self._product("up", middle, stacks)
        activated = stacks.new("activated", self.number, middle, shape.inner)
        if shape.gated:
            geglu_forward(up, activated)
        else:
            gelu.forward(up, self.up.bias, activated)
        if rates.activation:
            drop(activated, keys, activated, self.site + 2, rates.activation)
        out, mask = torch.empty_like(middle), (keys, self.site + 2, rates.mlp_output)
        y = self._product("down", activated, stacks)
        residual, second_norm = self._add_and_norm(
            residual, y, self.down, self.norm_after_mlp, out, *mask
        )
        kept = None if form_for(x.device) == "numba" else activated
        first_half = x, qkv, attended, log_sums, picked, keys, first_norm
        return out, residual, Saved(*first_half, middle, up, kept, second_norm)

    def backward(
        self,
        upstream: Upstream,
        saved: Saved,
        context: Context,
        stacks: Stacks,
        gradients: Gradients,
    ) -> Upstream:
        """Returns the gradients of its inputs. It uses `saved` up."""
        shape, dtype = self.shape, saved.x.dtype

        def to_weight(name: str, d_out: Tensor, x: Tensor) -> None:
            batched = len(stacks.layers) > 1 and name != "qkv"
            gradients.of_matrix(getattr(self, name).weight, d_out, x, name if batched else None)

        def to_input(name: str, d_out: Tensor, x: Tensor, d_sum: Tensor | None = None) -> Upstream:
            """Back through one product. `d_sum` is the gradient that went round it, if any."""
            to_weight(name, d_out, x)
            weight = getattr(self, name).weight
            if d_sum is None or shape.prenorm:
                return linear(d_out, copy_of(weight, dtype).T), d_sum
            return plus_linear(d_sum, d_out, copy_of(weight, dtype).T), None

        def to_sum(
            kept: Norm, dense: Dense, norm: nn.LayerNorm, name: str
        ) -> tuple[Tensor, Tensor]:
            """Back through an `add_and_norm`, to the product's output and to the residual."""
            d_out = kept.total
            if shape.prenorm:  # Its sum is wider than its product, and the next block's input.
                d_out = stacks.new(name, self.number, saved.middle, shape.hidden)
            d_sum, vectors = torch.empty_like(kept.total), (dense.bias, norm.weight, norm.bias)
            totals = map(gradient_of, vectors)
            partial = gradients.partial("norm", 2 * shape.layers, partial_sums(saved.x), *totals)
            inputs = *upstream, kept.total, kept.stats, norm.weight, kept.keys
            layer_norm.backward(*inputs, d_out, d_sum, partial, kept.site, kept.p)
            return d_out, d_sum

        d_out, d_sum = to_sum(saved.second_norm, self.down, self.norm_after_mlp, "d_down")
        d_activated = linear(d_out, copy_of(self.down.weight, dtype).T)
        activated = self._activation_backward(d_activated, saved, context, gradients)
        to_weight("down", d_out, activated)
        del d_activated, activated
        upstream = to_input("up", saved.up, saved.middle, d_sum)

        d_out, d_sum = to_sum(
            saved.first_norm, self.attention_output, self.norm_after_attention, "d_attention"
        )
        d_attended, _ = to_input("attention_output", d_out, saved.picked)
        if (rows := self._rows(context)) is not None:
            # Filler repeats a row, but with no gradient, so the order of these sums is of no account.
            d_attended, d_sum = (
                each.new_zeros(saved.x.shape).index_add_(0, rows, each)
                for each in (d_attended, d_sum)
            )
        d_qkv, sums = torch.empty_like(saved.qkv), None
        if shape.bias:
            programs = attention.bias_sums(saved.qkv, context.offsets)
            of_queries, _, of_values = gradient_of(self.qkv.bias).chunk(3)
            sums = gradients.partial("qkv", shape.layers, programs, of_queries, of_values)
        attention.backward(
            *self._inputs(saved.qkv, context),
            *(saved.attended, saved.log_sums, d_attended, d_qkv, sums),
            *self._options(context),
        )
        self._rotate(d_qkv, context, -1.0)
        return to_input("qkv", d_qkv.flatten(1), saved.x, d_sum)

    def _activation_backward(
        self, upstream: Tensor, saved: Saved, context: Context, gradients: Gradients
    ) -> Tensor:
        """Turns `saved.up` into its gradient, and returns the activation's output.

        If that was not kept, it is written over `upstream`.
        """
        shape, mask = self.shape, (self.site + 2, context.rates.activation)
        again = upstream if saved.activated is None else None
        if context.rates.activation:
            drop(upstream, saved.keys, upstream, *mask)
        if shape.gated:
            geglu_backward(saved.up, upstream, saved.up, again)
        else:
            programs = gelu.bias_sums(saved.x, shape.inner)
            partial = gradients.partial("up", shape.layers, programs, gradient_of(self.up.bias))
            gelu.backward(saved.up, self.up.bias, upstream, saved.up, partial, again)
        if saved.activated is not None:
            return saved.activated
        if context.rates.activation:
            drop(upstream, saved.keys, upstream, *mask)
        return upstream

    def _product(self, name: str, x: Tensor, stacks: Stacks) -> Tensor:
        """With no bias. It is stacked where its gradient will take its place."""
        weight = copy_of(getattr(self, name).weight, x.dtype)
        stacked = len(stacks.layers) > 1 and (name == "up" or not self.shape.prenorm)
        out = stacks.new(name, self.number, x, weight.shape[0]) if stacked else None
        return linear(x, weight, out=out)

    def _rows(self, context: Context) -> Tensor | None:
        return context.rows if self.number == self.shape.layers - 1 else None

    def _rotate(self, qkv: Tensor, context: Context, sign: float) -> None:
        if self.attention.rotary_base is not None:
            rotate(qkv, context.angles[self.attention.rotary_base], qkv, sign)

    def _inputs(self, qkv: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor | None]:
        return qkv, context.offsets, context.keys if context.rates.attention else None

    def _options(self, context: Context) -> tuple[int, float, int | None]:
        return self.site, context.rates.attention, self.attention.window

    def _add_and_norm(
        self,
        residual: Tensor,
        y: Tensor,
        dense: Dense,
        norm: nn.LayerNorm,
        out: Tensor,
        keys: Tensor | None,
        site: int,
        p: float,
    ) -> tuple[Tensor, Norm]:
        """Writes the norm of `residual + dropout(y + bias)` to `out`, and returns the next residual."""
        total = torch.empty_like(residual) if self.shape.prenorm else y
        kept = Norm(
            total, y.new_empty(2, y.shape[0], dtype=torch.float32), keys if p else None, site, p
        )
        inputs = y, residual, dense.bias, norm.weight, norm.bias, kept.keys
        layer_norm.forward(*inputs, out, total, kept.stats, site, p, norm.eps)
        return total if self.shape.prenorm else out, kept
