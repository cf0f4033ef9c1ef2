"""Very small random checkpoints of each family, as `transformers` saves them."""

import json
import re
import string
from collections import Counter

import tokenizers
import torch
import transformers as hf

from engine.data.files.opening import ASSETS

PADDING_FREE = [
    "electra-discriminator",
    "bert",
    "roberta",
    "distilbert",
    "xlm-roberta",
    "camembert",
    "modernbert",
]
STOCK = ["deberta-v2", "deberta-v3", "mpnet", "albert", "xlnet"]
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "max_position_embeddings": 130,
    "initializer_range": 0.2,
}
_TEXT = (ASSETS / "mr/valid.tsv").read_text("utf-8")
_COMMON = [word for word, _ in Counter(re.findall("[a-z]{2,}", _TEXT)).most_common(400)]
_LETTERS = string.ascii_lowercase + string.digits
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def _wordpieces(special):
    pieces = [*special, *_LETTERS, *string.punctuation, *_COMMON, *(f"##{c}" for c in _LETTERS)]
    return {piece: n for n, piece in enumerate(pieces)}


def _sentencepieces(special):
    pieces = [*special, "▁", *(f"▁{word}" for word in _COMMON), *_LETTERS, *string.punctuation]
    return [(piece, -1.0 - n / 1000) for n, piece in enumerate(pieces)]


def _byte_level():
    """RoBERTa's tokenizer, and ModernBERT's, whose offsets include the space before a word."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([_TEXT], 600, show_progress=False, special_tokens=_SPECIAL)
    merges = [tuple(pair) for pair in json.loads(bpe.to_str())["model"]["merges"]]
    plain = tokenizers.Tokenizer.from_str(bpe.to_str())
    plain.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    roles = dict(
        zip(
            ("cls_token", "pad_token", "sep_token", "unk_token", "mask_token"),
            _SPECIAL,
            strict=True,
        )
    )
    return (
        hf.RobertaTokenizer(vocab=bpe.get_vocab(), merges=merges),
        hf.PreTrainedTokenizerFast(tokenizer_object=plain, **roles),
    )


def _recipes():
    """For each checkpoint: its class, its tokenizer, and its config without the vocabulary."""
    wordpiece = hf.BertTokenizer(vocab=_wordpieces(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]))
    bpe, untrimmed = _byte_level()
    xlmr = hf.XLMRobertaTokenizer(vocab=_sentencepieces(_SPECIAL))
    deberta = hf.DebertaV2Tokenizer(
        vocab=_sentencepieces(["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]"])
    )
    electra, one_type = SIZES | {"embedding_size": 16}, SIZES | {"type_vocab_size": 1}
    relative = SIZES | {
        "relative_attention": True,
        "position_buckets": 16,
        "pos_att_type": ["p2c", "c2p"],
        "position_biased_input": False,
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "pooler_hidden_size": 32,
    }
    special_ids = {
        f"{role}_token_id": n
        for role, n in {"bos": 0, "cls": 0, "pad": 1, "eos": 2, "sep": 2}.items()
    }
    modern = {
        "num_hidden_layers": 3,
        "local_attention": 8,
        "global_attn_every_n_layers": 2,
        "classifier_pooling": "mean",
    }
    distilled = {
        "dim": 32,
        "n_layers": 2,
        "n_heads": 2,
        "hidden_dim": 48,
        "max_position_embeddings": 130,
        "initializer_range": 0.2,
    }
    return {
        "electra-discriminator": (hf.ElectraForPreTraining, wordpiece, electra),
        "electra-generator": (hf.ElectraForMaskedLM, wordpiece, electra | {"hidden_size": 24}),
        "bert": (hf.BertForPreTraining, wordpiece, SIZES),
        "roberta": (hf.RobertaForMaskedLM, bpe, one_type),
        "distilbert": (
            hf.DistilBertForMaskedLM,
            hf.DistilBertTokenizer(vocab=wordpiece.get_vocab()),
            distilled,
        ),
        "xlm-roberta": (hf.XLMRobertaForMaskedLM, xlmr, one_type),
        "camembert": (
            hf.CamembertForMaskedLM,
            hf.CamembertTokenizer(vocab=_sentencepieces(_SPECIAL)),
            one_type,
        ),
        "modernbert": (hf.ModernBertForMaskedLM, untrimmed, SIZES | special_ids | modern),
        "deberta-v2": (hf.DebertaV2ForMaskedLM, deberta, relative | {"conv_kernel_size": 3}),
        "deberta-v3": (hf.DebertaV2Model, deberta, relative),
        "mpnet": (
            hf.MPNetForMaskedLM,
            hf.MPNetTokenizer(vocab=_wordpieces([*_SPECIAL, "[UNK]"])),
            SIZES,
        ),
        "albert": (
            hf.AlbertForPreTraining,
            hf.AlbertTokenizer(
                vocab=_sentencepieces(["<pad>", "<unk>", "[CLS]", "[SEP]", "[MASK]"])
            ),
            electra,
        ),
        "xlnet": (
            hf.XLNetLMHeadModel,
            hf.XLNetTokenizer(
                vocab=_sentencepieces(["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>"])
            ),
            {"d_model": 32, "n_layer": 2, "n_head": 2, "d_inner": 48, "initializer_range": 0.2},
        ),
    }


def save_models(folder):
    hf.logging.disable_progress_bar()
    torch.manual_seed(0)
    recipes, made = _recipes(), {}
    for name, (kind, tokenizer, config) in recipes.items():
        made[name] = kind(kind.config_class(vocab_size=len(tokenizer), **config))
        for weight in made[name].parameters():  # Biases of 0 and gains of 1 would hide mistakes.
            weight.data += 0.1 * torch.randn_like(weight) * (weight.dim() == 1)
    shared = made["electra-discriminator"].electra.embeddings.state_dict()
    made["electra-generator"].electra.embeddings.load_state_dict(shared)
    for name, (_, tokenizer, _) in recipes.items():
        made[name].save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder
