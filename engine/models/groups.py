"""How the optimizer treats each weight."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, nn

from .backbone import Backbone, Role


class Group(NamedTuple):
    decay: float
    lr_scale: float
    has_copy: bool  # Whether the weight is kept in bf16 too.
    in_block: bool = False


def parameter_groups(
    model: nn.Module, weight_decay: float = 0.0, layer_decay: float = 1.0
) -> dict[str, Group]:
    """Each weight once, tied ones under their first name.

    The head trains at the full lr, the last layer at `layer_decay` of it, and so on down to the
    embeddings.
    """
    roles: dict[Tensor, Role] = {weight: Role.usual(weight) for weight in model.parameters()}
    for part in model.modules():
        if isinstance(part, Backbone):
            roles |= part.roles()
    top = max(role.depth or 0 for role in roles.values()) + 1
    groups = {}
    for name, weight in model.named_parameters():
        depth, decays, *kept = roles[weight]
        below_top = 0 if depth is None else top - depth
        groups[name] = Group(weight_decay if decays else 0.0, layer_decay**below_top, *kept)
    return groups
