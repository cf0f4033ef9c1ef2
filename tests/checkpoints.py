"""Very small random checkpoints of each supported family, as `transformers` saves them."""

import json
import re
import string
from collections import Counter

import tokenizers
import torch
import transformers as hf

from engine.data.files.opening import ASSETS

SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "max_position_embeddings": 130,
    "initializer_range": 0.2,
}


def _tokenizers():
    text = (ASSETS / "mr/valid.tsv").read_text("utf-8")
    common = [word for word, _ in Counter(re.findall("[a-z]{2,}", text)).most_common(400)]
    letters = string.ascii_lowercase + string.digits
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"] + [
        *letters,
        *string.punctuation,
        *common,
    ]
    pieces += [f"##{letter}" for letter in letters]
    bpe = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    bpe.train_from_iterator([text], 600, show_progress=False, special_tokens=special)
    merges = [tuple(pair) for pair in json.loads(bpe.to_str())["model"]["merges"]]
    return (
        hf.BertTokenizer(vocab={piece: n for n, piece in enumerate(pieces)}),
        hf.RobertaTokenizer(vocab=bpe.get_vocab(), merges=merges),
    )


def save_models(folder):
    hf.logging.disable_progress_bar()
    torch.manual_seed(0)
    wordpiece, bpe = _tokenizers()
    electra = {"vocab_size": len(wordpiece), "embedding_size": 16} | SIZES
    discriminator = hf.ElectraForPreTraining(hf.ElectraConfig(**electra))
    generator = hf.ElectraForMaskedLM(hf.ElectraConfig(**electra | {"hidden_size": 24}))
    bert = hf.BertForPreTraining(hf.BertConfig(vocab_size=len(wordpiece), **SIZES))
    roberta = hf.RobertaForMaskedLM(
        hf.RobertaConfig(vocab_size=len(bpe), type_vocab_size=1, **SIZES)
    )
    made = {
        "electra-discriminator": discriminator,
        "electra-generator": generator,
        "bert": bert,
        "roberta": roberta,
    }
    for model in made.values():
        for weight in model.parameters():  # Biases of 0 and gains of 1 would hide mistakes.
            weight.data += 0.1 * torch.randn_like(weight) * (weight.dim() == 1)
    generator.electra.embeddings.load_state_dict(discriminator.electra.embeddings.state_dict())
    for name, model in made.items():
        model.save_pretrained(folder / name)
        (bpe if name == "roberta" else wordpiece).save_pretrained(folder / name)
    return folder
