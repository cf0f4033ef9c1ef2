"""Any other text encoder that `transformers` has, such as DeBERTa, MPNet, ALBERT and XLNet."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...config.topics import LONGEST
from ...data.tokenizer import Tokenizer
from ...errors import UserError, first_line, ran_out_of_memory
from ..config import Config
from ..family import Family, Parts
from ..heads import VocabularyHead
from ..stock_backbone import Padding, StockClassifier, StockEncoder, StockGenerator, seeded
from ..weights import Weights
from .electra import DETECTION_PREFIX

_USUAL_LENGTH = 512  # For a model that has no limit of its own.
_ODD_SIZE = 1021  # A number of outputs by which the output layer can be told from the others.
_RUN_HUB_CODE = ("mra", "yoso")  # On a GPU, these download their kernels from the Hub.
_FAIL_IN_AUTOCAST = ("deberta", "xmod")  # The first is DeBERTa's version 1.
# These need more than a text's tokens, or give no state for each token when they classify.
_NOT_PLAIN = ("funnel", "perceiver", "reformer", "tapas", "modernvbert", "ultravbert")


def why_refused(config: Config) -> str | None:
    """Why a model can't be trained even as `transformers` has it."""
    from transformers.models.auto import CONFIG_MAPPING, modeling_auto

    kind = config["model_type"]
    if kind not in CONFIG_MAPPING:
        if "auto_map" in config:
            return "needs code from its repository, and the engine never runs that"
        return "is unknown to the installed version of transformers"
    if kind in _RUN_HUB_CODE:
        return "needs code from the Hub, and the engine never runs that"
    if kind in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        return "is an encoder-decoder"
    # XLNet reads in both directions too, though it was not trained as a masked language model.
    bidirectional = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or kind == "xlnet"
    if not bidirectional and kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return "is a decoder"
    classifies = kind in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    if not (bidirectional and classifies) or kind in _NOT_PLAIN:
        return "is not a plain text encoder"
    return None


@contextmanager
def _quietly() -> Iterator[None]:
    """`transformers` would list each weight that it did not use, and we check those ourselves."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


class Stock(Family):
    cuda_graphs = False  # Its batches have many shapes, and its code reads values on the host.

    def __init__(self, config: Config, why: str) -> None:
        """`why` is what keeps the model off the padding-free path."""
        super().__init__(config)
        self.path = f"transformers, padded and without CUDA graphs ({why})"
        self.has_bf16 = config["model_type"] not in _FAIL_IN_AUTOCAST
        with torch.device("meta"), _quietly():
            kind, stock = self._class("SEQUENCE_CLASSIFICATION", _ODD_SIZE)
            sample = kind(stock)
        self._prefix = f"{sample.base_model_prefix}."
        self._output_name = next(
            name
            for name, part in reversed(list(sample.named_modules()))
            if getattr(part, "out_features", None) == _ODD_SIZE
        )
        self._untrained: set[str] = set()  # Weights that the checkpoint lacks and no loss reaches.
        self.width, self.layers = stock.hidden_size, stock.num_hidden_layers
        self.vocabulary, self.embedding = sample.get_input_embeddings().weight.shape
        limit = max(getattr(stock, "max_position_embeddings", 0), 0)
        table = getattr(getattr(sample.base_model, "embeddings", None), "position_embeddings", None)
        pad = getattr(table, "padding_idx", None)  # As in RoBERTa, positions may start after it.
        self.positions = limit or LONGEST
        self.max_length = min(self.positions - (0 if pad is None else pad + 1), LONGEST)
        self.usual_length = self.max_length if limit else _USUAL_LENGTH

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        self.reads_token_types = tokenizer.gives_types()
        last_type = tokenizer.last_type if self.reads_token_types else None
        self._padding = Padding(tokenizer.special("pad"), tokenizer.cls_last, last_type)

    def _class(self, task: str | None, outputs: int | None = None) -> tuple[Any, Any]:
        """The class of `transformers` for `task`, or None if it has none, and a config for it."""
        from transformers.models.auto import modeling_auto

        stock = self.config.for_transformers(return_dict=True)
        if outputs is not None:
            stock.num_labels = outputs
        for key in stock.to_dict() if self.config.dropout is not None else ():
            if "dropout" in key and not isinstance(getattr(stock, key), bool):
                setattr(stock, key, self.config.dropout)
        mapping = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING" if task else "MODEL_MAPPING")
        return mapping.get(type(stock), None), stock

    def _load(
        self, task: str | None, tensors: dict[str, Tensor], seed: int, outputs: int | None = None
    ) -> tuple[Any, set[str]]:
        """The model, and the names of its weights that `tensors` lacks, which start from `seed`."""
        kind, stock = self._class(task, outputs)
        with seeded(torch.device("cpu"), seed), _quietly():
            try:
                model, report = kind.from_pretrained(
                    None,
                    config=stock,
                    state_dict=dict(tensors),
                    dtype=torch.float32,
                    output_loading_info=True,
                )
            except (RuntimeError, ValueError) as error:
                if ran_out_of_memory(error):
                    raise
                raise UserError(
                    f"The weights of {self.config.name} do not fit its config.json: {first_line(error)}"
                ) from None
        if self._padding.allowed and StockEncoder(model, self._padding).notices_padding():
            self._padding = replace(self._padding, allowed=False)
        return model, set(report["missing_keys"])

    def _require(self, missing: set[str]) -> None:
        if missing:
            raise UserError(
                f"{self.config.name} should have a weight {min(missing)}, but has none."
            )

    def _leave_heads(self, weights: Weights, table: Tensor) -> None:
        """Takes out the base model's weights, and any copy of its word table, which would go stale."""
        prefixed = any(name.startswith(self._prefix) for name in weights)
        for name, tensor in list(weights.items()):
            # A bare model's names have no prefix, and only our detection head may be beside them.
            in_base = (
                name.startswith(self._prefix) if prefixed else not name.startswith(DETECTION_PREFIX)
            )
            is_copy = tensor.shape == table.shape and tensor.float().equal(table)
            if in_base or is_copy:
                del weights[name]

    def backbone(self, site: int = 0) -> StockEncoder:
        kind, stock = self._class(None)
        with torch.random.fork_rng([]):
            return StockEncoder(kind(stock), self._padding, site)

    def encoder(self, weights: Weights, seed: int, site: int = 0) -> StockEncoder:
        model, missing = self._load(None, weights, seed)
        self._untrained = {name for name in missing if name.startswith("pooler")}
        self._require(missing - self._untrained)
        encoder = StockEncoder(model, self._padding, site)
        self._leave_heads(weights, encoder.word_table())
        return encoder

    def _masked_model(
        self, weights: Weights, site: int
    ) -> tuple[StockGenerator, VocabularyHead] | None:
        """The generator, if the weights hold a whole head that ends in the word table and a bias."""
        if self._class("MASKED_LM")[0] is None:
            return None
        model, missing = self._load("MASKED_LM", weights, seed=0)
        decoder = model.get_output_embeddings()
        if missing or not isinstance(decoder, nn.Linear) or decoder.bias is None:
            return None
        probe, table = torch.arange(4, 12)[None], model.get_input_embeddings().weight
        with torch.no_grad():
            logits = model.eval()(probe)[0]
            generator = StockGenerator(model, self._padding, site)
            try:
                ours = F.linear(model(probe)[0], table, decoder.bias)
            except (RuntimeError, AttributeError):  # Its head does more than call that layer.
                return None
        head = VocabularyHead(self.vocabulary)
        head.bias = decoder.bias
        return (generator, head) if torch.allclose(ours, logits, atol=1e-3) else None

    def has_generator(self, weights: Weights) -> bool:
        return self._masked_model(weights, 0) is not None

    def generator(
        self, weights: Weights, seed: int, site: int
    ) -> tuple[StockGenerator, VocabularyHead]:
        made = self._masked_model(weights, site)
        assert made is not None
        weights.clear()
        return made

    def classifier(
        self, weights: Weights, outputs: int, seed: int, whole: bool = False
    ) -> StockClassifier:
        output = {f"{self._output_name}.weight", f"{self._output_name}.bias"}
        rest = {name: weights.pop(name) for name in list(weights) if name not in output}
        model, missing = self._load("SEQUENCE_CLASSIFICATION", rest, seed + 1, outputs)
        missing -= output
        in_base = {
            name for name in missing if name.startswith(self._prefix) and "pooler" not in name
        }
        self._require(missing if whole else in_base)
        classifier = StockClassifier(StockEncoder(model, self._padding), self._output_name)
        classifier.loaded_dense = not missing
        return classifier

    def output_layer_name(self) -> str:
        return self._output_name

    def stored(
        self, parts: Parts, untouched: dict[str, Tensor]
    ) -> tuple[dict[str, Tensor], str | None]:
        encoder: Any = parts["encoder"]
        tensors = encoder.model.state_dict(keep_vars=True)
        if "generator" in parts:
            tensors[f"{encoder.decoder_name}.bias"] = parts["generator"].get_parameter("bias")
        first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
        weights = {
            name: tensor.detach().cpu()
            for name, tensor in tensors.items()
            if first_names[id(tensor)] == name and name not in self._untrained
        }
        if untouched:  # The heads that came with it, under the class that the config names already.
            return {self._prefix + name: each for name, each in weights.items()} | untouched, None
        return weights, type(encoder.model).__name__
