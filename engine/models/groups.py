"""How the optimizer treats each weight."""

from __future__ import annotations

import re

from torch import nn

from ..runtime.optimizer import Group


def parameter_groups(
    model: nn.Module, weight_decay: float, layer_decay: float = 1.0
) -> dict[str, Group]:
    """Each weight once, tied ones under their first name.

    The head trains at the full lr, the last layer at `layer_decay` of it, and so on down to the
    embeddings.
    """
    weights = dict(model.named_parameters())
    depths = {}
    for name in weights:
        if layer := re.search(r"layers\.(\d+)\.", name):
            depths[name] = int(layer[1]) + 1
        elif re.search(r"embeddings\.|project\.", name):
            depths[name] = 0
    top = max(depths.values(), default=0) + 1

    def group(name: str, matrix: bool) -> Group:
        # The generator's head multiplies by its word table. Other tables are only looked up.
        looked_up = re.search(r"(words|positions|types)\.weight", name) and not name.startswith(
            "generator.embeddings.words"
        )
        return Group(
            weight_decay * matrix,
            layer_decay ** (top - depths.get(name, top)),
            matrix and not looked_up,
        )

    return {name: group(name, weight.dim() > 1) for name, weight in weights.items()}
