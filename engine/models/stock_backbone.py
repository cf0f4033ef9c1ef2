"""A `transformers` model as a backbone.

It needs padding, so a batch is run in a few groups of like length, and their states are put back end
to end. Dropout follows torch's generator, which is seeded from the batch's keys. So a resume is exact
and a recomputed pass drops the same values, but other micro-batches or ranks draw other masks.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..data.ragged import Arrays, Ragged, length_groups, padded
from .backbone import Backbone, Role
from .heads import Classifier
from .layers import Batch
from .pooling import Pooling

# One more group costs about as much as this many padded tokens: on a GPU, a pass's launches.
_GROUP_COST_ON_CPU, _GROUP_COST_ON_GPU, _MOST_GROUPS = 96, 4096, 4


@dataclass(frozen=True)
class Padding:
    """How the model's tokenizer would hand it a batch."""

    pad_id: int
    on_left: bool  # XLNet reads a text's last token, so its rows must end together.
    # The token type of a single text's last token. With None, the model gets no types.
    last_type: int | None
    allowed: bool = True  # Otherwise only texts of one length go together.


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seeds torch's generator for `device`, and gives the caller's state back afterwards."""
    on_gpu = device.type == "cuda"
    draws = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    before = draws.get_state()
    draws.manual_seed(seed)
    try:
        yield
    finally:
        draws.set_state(before)


class StockEncoder(Backbone):
    keyed_dropout = False

    def __init__(self, model: Any, padding: Padding, site: int = 0) -> None:
        """`model` may have a head, which the backbone's own states leave out."""
        super().__init__()
        self.model, self.padding, self.site = model, padding, site
        self.width = model.config.hidden_size
        self.pooling = Pooling.of_cls_token(padding.on_left)

    def extra_arrays(self, texts: Ragged, tokens: int, sequences: int, on_gpu: bool) -> Arrays:
        """For group n, `grid{n}` [rows, longest] is the token in each cell, where `inside{n}` holds.

        `cells` [tokens] and `grid_rows` [sequences] lead back, counting over all the grids.
        """
        cost = _GROUP_COST_ON_GPU if on_gpu else _GROUP_COST_ON_CPU
        if self.padding.allowed:
            groups = length_groups(texts.lengths, _MOST_GROUPS, cost)
        else:
            groups = [np.flatnonzero(texts.lengths == n) for n in np.unique(texts.lengths)]
        arrays, cells, done = Arrays(), np.zeros(tokens, np.int64), 0
        for number, rows in enumerate(groups):
            lengths = texts.lengths[rows, None]
            place = np.arange(lengths.max()) - (
                lengths.max() - lengths if self.padding.on_left else 0
            )
            inside = (place >= 0) & (place < lengths)
            grid = (texts.starts[rows, None] + place) * inside
            cells[grid[inside]], done = done + np.flatnonzero(inside), done + inside.size
            arrays |= {f"grid{number}": grid, f"inside{number}": inside}
        if self.padding.last_type is not None:
            types = np.zeros(tokens, np.int32)
            types[texts.starts + texts.lengths - 1] = self.padding.last_type
            arrays["single_types"] = types
        grid_rows = padded(np.argsort(np.concatenate(groups)), sequences)
        return arrays | {"cells": cells, "grid_rows": grid_rows}

    def _inputs(self, batch: Batch, number: int) -> dict[str, Tensor]:
        grid, inside = batch[f"grid{number}"], batch[f"inside{number}"]
        inputs = {
            "input_ids": batch["ids"][grid].long().masked_fill(~inside, self.padding.pad_id),
            "attention_mask": inside.long(),
        }
        if self.padding.last_type is not None:
            inputs["token_type_ids"] = batch.get("types", batch["single_types"])[grid].long()
        return inputs

    def run(self, module: nn.Module, batch: Batch, dtype: torch.dtype) -> list[Tensor]:
        """The first output of the model, or of its base, for each group."""
        device, groups = batch["ids"].device, sum(name.startswith("inside") for name in batch)
        self.model.train("keys" in batch)
        seed = int(batch["keys"][0]) + self.site if "keys" in batch else 0
        autocast = torch.autocast(device.type, torch.bfloat16, enabled=dtype != torch.float32)
        with seeded(device, seed), autocast:
            return [module(**self._inputs(batch, number))[0] for number in range(groups)]

    def token_outputs(self, batch: Batch, dtype: torch.dtype) -> list[Tensor]:
        return self.run(self.model.base_model, batch, dtype)

    def forward(self, batch: Batch, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
        states = torch.cat([each.flatten(0, 1) for each in self.token_outputs(batch, dtype)])
        cells = batch["cells"] if rows is None else batch["cells"][rows]
        return states.index_select(0, cells).to(dtype)

    @torch.no_grad()
    def notices_padding(self) -> bool:
        """Whether padding changes a text's states, as it does in FNet and through a convolution."""

        def first_text(*lengths: int) -> Tensor:
            texts = Ragged.of(ids=[range(5, 5 + length) for length in lengths])
            arrays = texts.packed(int) | self.extra_arrays(texts, texts.tokens, len(texts), False)
            batch = {name: torch.from_numpy(values) for name, values in arrays.items()}
            return self(batch, torch.float32)[: lengths[0]]

        return not torch.allclose(first_text(3), first_text(3, 5), atol=1e-3)

    def roles(self) -> dict[Tensor, Role]:
        """Autocast makes its own copies. A bare model's pooler never trains, so it must not decay."""
        base, roles = self.model.base_model, {}
        depths = {weight: self.depth_of(name) for name, weight in base.named_parameters()}
        for name, weight in self.model.named_parameters():
            exempt = name.endswith("bias") or (base is self.model and name.startswith("pooler"))
            roles[weight] = Role(depths.get(weight), weight.dim() > 1 and not exempt, False)
        return roles

    def depth_of(self, name: str) -> int | None:
        if layer := re.search(r"\.(\d+)\.", name):
            return int(layer[1]) + 1
        return None if name.startswith("pooler") else 0

    def recompute_layers(self) -> None:
        """Some models have no switch for this, so it wraps what is in their largest list of modules."""
        lists = [
            part for part in self.model.base_model.modules() if isinstance(part, nn.ModuleList)
        ]
        for layer in max(lists, key=lambda layers: sum(map(Tensor.numel, layers.parameters()))):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def word_table(self) -> Tensor:
        return self.model.get_input_embeddings().weight

    def share_embeddings(self, other: Backbone, even_if_different: bool) -> bool:
        if not isinstance(other, StockEncoder) or not self.word_table().equal(other.word_table()):
            return False
        self.model.get_input_embeddings().weight = other.word_table()
        return True


class StockGenerator(StockEncoder):
    """A masked language model without its last product, which the fused loss takes over."""

    def __init__(self, model: Any, padding: Padding, site: int) -> None:
        super().__init__(model, padding, site)
        decoder = model.get_output_embeddings()
        self.decoder_name = next(name for name, part in model.named_modules() if part is decoder)
        model.set_submodule(self.decoder_name, nn.Identity())

    def token_outputs(self, batch: Batch, dtype: torch.dtype) -> list[Tensor]:
        return self.run(self.model, batch, dtype)


class StockClassifier(Classifier):
    """Its head is inside the model, and runs with it."""

    encoder: StockEncoder

    def __init__(self, encoder: StockEncoder, output_name: str) -> None:
        super().__init__(encoder, nn.Identity())
        self._output_name = output_name

    @property
    def output_layer(self) -> nn.Module:
        return self.encoder.model.get_submodule(self._output_name)

    def forward(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        logits = torch.cat(self.encoder.run(self.encoder.model, batch, dtype))
        return logits.index_select(0, batch["grid_rows"]).float()
