"""Finds what in a model or in a call would make our layers differ from those of `transformers`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_AROUND_THE_LAYERS = ("embeddings", "embeddings_project", "pooler")  # These run as they are.
_SETTINGS = ("eps", "in_features", "out_features")
_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids")
_HARMLESS = ("return_dict", "use_cache", "num_items_in_batch")
_OUTPUTS = {"output_attentions": "attention maps", "output_hidden_states": "every layer's states"}


class Unsupported(Exception):
    """The message completes "It runs the stock way, since ..."."""


def layer_modules(model: nn.Module) -> dict[str, Any]:
    children = (each for each in model.named_children() if each[0] not in _AROUND_THE_LAYERS)
    return {name: m for prefix, child in children for name, m in child.named_modules(prefix=prefix)}


def _describe(module: nn.Module) -> tuple[Any, ...]:
    return type(module), *map(vars(module).get, _SETTINGS)


def _hooks(module: nn.Module) -> Iterator[Any]:
    for kind in ("forward", "forward_pre", "backward", "backward_pre"):
        yield from vars(module)[f"_{kind}_hooks"].values()


def is_watched(module: nn.Module) -> bool:
    """`transformers` leaves hooks of its own behind, which act only when a call asks for more."""
    return any("output_capturing" not in getattr(h, "__module__", "") for h in _hooks(module))


class StockLayers:
    """The layers as `transformers` builds them from a config, to compare a user's model with."""

    def __init__(self, model: nn.Module) -> None:
        modules = layer_modules(model)
        self._described = {name: _describe(module) for name, module in modules.items()}
        self._rates = {n: m.p for n, m in modules.items() if isinstance(m, nn.Dropout)}

    def check(self, modules: Mapping[str, Any]) -> None:
        for name, module in modules.items():
            if _describe(module) != self._described.get(name) or "forward" in vars(module):
                kind = f"{type(module).__module__}.{type(module).__name__}"
                raise Unsupported(f"{name} ({kind}) is not as its config describes it")
            if is_watched(module):
                raise Unsupported(f"{name} has a hook")
        if len(modules) < len(self._described):
            raise Unsupported("it has fewer layers than its config says")

    def drops_out(self, modules: Mapping[str, Any]) -> bool:
        rates = {name: modules[name].p * modules[name].training for name in self._rates}
        if any(rates.values()) and rates != self._rates:
            raise Unsupported("its dropout rates are not those of its config")
        return any(rates.values())


def check_arguments(arguments: Mapping[str, Any], config: Any) -> None:
    for name, what in _OUTPUTS.items():
        if arguments.get(name, getattr(config, name, False)):
            raise Unsupported(f"{what} were asked for")
    for name, value in arguments.items():
        if value is not None and name not in (*_INPUTS, *_HARMLESS, *_OUTPUTS):
            raise Unsupported(f"it was given {name}")
    if (arguments.get("input_ids") is None) == (arguments.get("inputs_embeds") is None):
        raise Unsupported("it needs either input_ids or inputs_embeds")
    if arguments.get("position_ids") is not None and arguments.get("attention_mask") is None:
        raise Unsupported("position_ids without an attention_mask may stand for packed sequences")
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise Unsupported("it is being traced for export")


def check_weights(weights: list[Any]) -> None:
    first = weights[0]
    if first.dtype == torch.float64 or first.device.type not in ("cpu", "cuda"):
        raise Unsupported(f"its weights are {first.dtype} on {first.device.type}")
    for weight in weights:
        if type(weight) not in (nn.Parameter, Tensor) or weight.device != first.device:
            raise Unsupported("its weights are sharded, quantised or on several devices")


def lengths_of(mask: Any, shape: torch.Size) -> Tensor:
    """Each sequence's real tokens, on the host. This is a call's one read from the device."""
    if 0 in shape:
        raise Unsupported("the batch is empty")
    if mask is None:
        return torch.full(shape[:1], shape[1], device="cpu")
    if not isinstance(mask, Tensor) or mask.shape != shape:
        raise Unsupported("the attention_mask is not one flag for each token")
    real = mask.cpu() != 0
    if not real[:, 0].all() or (real[:, 1:] > real[:, :-1]).any():
        raise Unsupported("the padding is not all at the end of each sequence")
    return real.sum(1)
