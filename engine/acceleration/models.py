"""Gives a `transformers` model a new `forward`, and leaves its class and its modules alone.

The embeddings, the pooler and the head stay stock. The layers between them run without padding.
"""

from __future__ import annotations

import inspect
import warnings
from abc import ABC, abstractmethod
from contextvars import ContextVar
from copy import deepcopy
from types import MethodType
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedModel, modeling_outputs

from sentiwsp_kernels._backend import autocast_dtype

from ..data.ragged import IGNORED, Ragged, spans
from ..errors import UserError
from ..models.config import Config
from ..models.families import families, family_of
from ..models.padding_free import PaddingFree
from ..runtime.backend import Backend
from . import limits
from .layers import Call, run_layers
from .limits import Unsupported

# The tokens whose last states the head reads. A head of the user's own is taken to read real ones.
Read = Literal["first", "real", "padding too"]
_read: ContextVar[Read] = ContextVar("read", default="real")


def _say_stock(model: nn.Module, reason: object) -> None:
    message = f"engine.accelerate: {type(model).__name__} runs the stock way, since {reason}."
    warnings.warn(message, stacklevel=2)


class _Forward(ABC):
    """What takes the place of a model's `forward`. It holds no model, so copies can share it."""

    def __init__(self, model: Any) -> None:
        self.stock = type(model).forward
        self.signature = inspect.signature(self.stock)

    @abstractmethod
    def run(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """It takes and returns what `stock` does."""

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(list(self.signature.parameters)[1:], args, strict=False)) | kwargs


class _HeadForward(_Forward):
    """Tells the base model which states its head will read."""

    def _reads(self, model: Any, arguments: dict[str, Any]) -> Read:
        head = self.stock.__qualname__
        if "ForQuestionAnswering" in head:  # Its softmax is over all positions.
            return "padding too"
        if "ForSequenceClassification" in head or "ForMultipleChoice" in head:
            by_first = getattr(model.config, "classifier_pooling", "cls") == "cls"
            return "first" if by_first and not limits.is_watched(model.base_model) else "real"
        labels, mask = arguments.get("labels"), arguments.get("attention_mask")
        if not isinstance(labels, Tensor) or not isinstance(mask, Tensor):
            return "real"
        # ELECTRA's detection loss goes by the mask, and the others by the labels alone.
        by_labels = labels.shape == mask.shape and not head.startswith("ElectraForPreTraining")
        return "padding too" if by_labels and ((labels != IGNORED) & (mask == 0)).any() else "real"

    @torch.compiler.disable
    def run(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        before = _read.set(self._reads(model, self.named(args, kwargs)))
        try:
            return self.stock(model, *args, **kwargs)
        finally:
            _read.reset(before)


class _BaseForward(_Forward):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        config = model.config
        if config.model_type not in families():
            raise Unsupported(f"{config.model_type} has no padding-free encoder")
        family = family_of(Config("it", config.to_dict()))
        if not isinstance(family, PaddingFree):
            raise Unsupported(f"its {families()[config.model_type].unsupported(family.config)}")
        with torch.random.fork_rng([]), torch.device("meta"):
            plain, self._encoder = AutoModel.from_config(deepcopy(config)), family.backbone()
        if self.stock is not type(plain).forward:
            raise Unsupported("it has a forward method of its own")
        self._layers, self._said = limits.StockLayers(plain), set[str]()
        self._embeddings_take = inspect.signature(plain.embeddings.forward).parameters.keys()
        self._output = getattr(modeling_outputs, family.base_output)
        ours = (name for name, _ in self._encoder.layers.named_parameters("layers"))
        stored = {name: family.stored_names("encoder", name) for name in ours}
        self._pieces = {name: len(names) for name, names in stored.items()}
        self._weights = [name.rpartition(".")[::2] for names in stored.values() for name in names]

    def _batch(self, lengths: np.ndarray, arguments: dict[str, Any], backend: Backend) -> Any:
        """Each token's `place` in the padded batch, beside the usual arrays."""
        ids = arguments.get("input_ids")
        count, longest = (arguments["inputs_embeds"] if ids is None else ids).shape[:2]
        places = spans(np.arange(count) * longest, lengths)
        batch = backend.put(Ragged(lengths, {"place": places}).packed(backend.round_tokens))
        if (positions := arguments.get("position_ids")) is not None:
            batch["positions"] = positions.expand(count, longest).flatten()[batch["place"]]
        return batch

    def _prepare(self, model: Any, arguments: dict[str, Any]) -> tuple[Call, list[Tensor], int]:
        """The call, the model's weights and the number of real tokens. It changes nothing."""
        limits.check_arguments(arguments, model.config)
        modules = limits.layer_modules(model)
        self._layers.check(modules)
        weights = [getattr(modules[module], leaf) for module, leaf in self._weights]
        limits.check_weights(weights)
        ids, device = arguments.get("input_ids"), weights[0].device
        shape = arguments["inputs_embeds"].shape[:2] if ids is None else ids.shape
        lengths = limits.lengths_of(arguments.get("attention_mask"), shape).numpy()
        if _read.get() == "padding too" and lengths.sum() < shape.numel():
            raise Unsupported("its head or its labels use the states of the padding")
        dtype = autocast_dtype(device) or weights[0].dtype
        batch = self._batch(lengths, arguments, Backend(device, dtype))
        if self._layers.drops_out(modules):
            size = batch["place"].shape
            batch["keys"] = torch.randint(-(2**31), 2**31, size, dtype=torch.int32, device=device)
        recompute = any(vars(each).get("gradient_checkpointing") for each in modules.values())
        rows = batch["first"] if _read.get() == "first" else None
        call = Call(self._encoder, self._pieces, batch, rows, dtype, recompute)
        return call, weights, int(lengths.sum())

    @torch.compiler.disable
    def run(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = self.named(args, kwargs)
        try:
            call, weights, tokens = self._prepare(model, arguments)
        except Unsupported as reason:
            if str(reason) not in self._said:
                self._said.add(str(reason))
                _say_stock(model, reason)
            return self.stock(model, *args, **kwargs)
        taken = {name: value for name, value in arguments.items() if name in self._embeddings_take}
        padded = model.embeddings(**{"input_ids": None} | taken)
        result_dtype = padded.dtype
        if hasattr(model, "embeddings_project"):
            padded = model.embeddings_project(padded)
        places = call.batch["place"]
        x = padded.flatten(0, 1).index_select(0, places[:tokens])
        states = run_layers(call, F.pad(x, (0, 0, 0, len(places) - tokens)), weights)
        places = places[:tokens] if call.rows is None else places[call.rows]
        flat = padded.new_zeros(padded.shape[:2].numel(), padded.shape[2], dtype=result_dtype)
        states = flat.index_copy_(0, places, states[: len(places)].to(result_dtype)).view(
            padded.shape
        )
        pooler = getattr(model, "pooler", None)
        output = self._output(states, pooler(states) if pooler else None)
        as_dict = arguments.get("return_dict", model.config.return_dict)
        return output.to_tuple() if as_dict is False else output


def _bind(model: Any, ours: _Forward) -> None:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return ours.run(self, *args, **kwargs)

    def _replicate_for_data_parallel(self: Any) -> Any:
        """`DataParallel` copies attributes as they are, so every replica would run the first model."""
        replica = type(self)._replicate_for_data_parallel(self)
        replica.forward = MethodType(forward, replica)
        return replica

    # `Trainer` reads the signature to choose a data set's columns.
    vars(forward).update(__signature__=ours.signature, accelerated=True)
    for method in (forward, _replicate_for_data_parallel):
        setattr(model, method.__name__, MethodType(method, model))


def _is_ours(model: Any) -> bool:
    return hasattr(model.forward, "accelerated")


def _is_plain(model: Any) -> bool:
    """Whether no other library has replaced its `forward`. Unpickling leaves the stock one there."""
    return getattr(model.forward, "__func__", None) is type(model).forward


def accelerate(model: Any) -> None:
    parts = model.modules() if isinstance(model, nn.Module) else ()
    found = [part for part in parts if isinstance(part, PreTrainedModel)]
    if not found:
        raise TypeError(
            f"model is a {type(model).__name__}. Pass a `transformers` model, or a module that holds "
            "one, such as AutoModel.from_pretrained(...) or a SentenceTransformer."
        )
    for base in (each for each in found if each.base_model is each and not _is_ours(each)):
        try:
            if not _is_plain(base):
                raise Unsupported("another library has wrapped it; accelerate it before that")
            _bind(base, _BaseForward(base))
        except (Unsupported, UserError) as reason:
            _say_stock(base, str(reason).partition(". ")[0])
    for head in found:
        is_stock = type(head).forward.__module__.startswith("transformers.")
        if is_stock and _is_plain(head) and _is_ours(head.base_model):
            _bind(head, _HeadForward(head))
