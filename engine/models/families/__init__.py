"""One file for each family. A `Family` in any of them is found by its `model_types`."""

from __future__ import annotations

import pkgutil
from functools import cache
from importlib import import_module

from ...errors import UserError
from ..config import Config
from ..family import Family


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
    if model_type not in families():
        raise UserError(
            f"{config.name} is a {model_type} model. Only ELECTRA, BERT and RoBERTa are supported."
        )
    if why := families()[model_type].unsupported(config):
        raise UserError(f"{config.name} is not supported, since its {why}.")
    return families()[model_type](config)
