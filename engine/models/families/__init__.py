"""One file for each family. A `Family` in any of them is found by its `model_types`.

A model that none of them can run goes to `stock.py`.
"""

from __future__ import annotations

import pkgutil
from functools import cache
from importlib import import_module

from ...errors import UserError
from ..config import Config
from ..family import Family
from .stock import Stock, why_refused


@cache
def families() -> dict[str, type[Family]]:
    modules = [import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
    return {
        model_type: kind
        for module in modules
        for kind in vars(module).values()
        if isinstance(kind, type)
        and issubclass(kind, Family)
        and kind.__module__ == module.__name__
        for model_type in kind.model_types
    }


def family_of(config: Config) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise UserError(
            f'The config.json of {config.name} has no "model_type". Add a line that names its kind, '
            'such as "model_type": "roberta".'
        )
    own = families().get(model_type)
    if config.get("is_decoder") or config.get("is_causal"):
        refused: str | None = "is set up as a decoder"
    elif "quantization_config" in config:
        refused = "is quantised"
    else:
        refused = None if own else why_refused(config)
    if refused:
        raise UserError(
            f"{config.name} is a {model_type} model, which {refused}. Choose a text encoder such as "
            "BERT, ModernBERT or DeBERTa."
        )
    if own is None:
        return Stock(config, f"{model_type} has no padding-free encoder")
    difference = own.unsupported(config)
    return Stock(config, f"its {difference}") if difference else own(config)
