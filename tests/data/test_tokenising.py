"""Every phase gives a text the tokenizer's own ids, in memory that follows what is kept."""

import json
import tracemalloc

import numpy as np
import pytest
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from engine.data import tokenizer as tokenizer_module
from engine.data.corpus.codes import ID, IN_WORD, SENTIMENT, STARTS_WORD
from engine.data.corpus.masking import choose_words
from engine.data.corpus.sentences import Recipe, SentenceCoder, sentence_splitter
from engine.data.ragged import Ragged
from engine.data.rules import RULES
from engine.data.tokenizer import Tokenizer

PARTS = [
    "good",
    "Film",
    "<user>",
    "new",
    "york",
    " ",
    " ",
    "  ",
    "\n",
    "\t",
    "\xa0",
    "\x85",
    "\x1f",
    ",",
    "好",
    "😀",
]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=30).map(lambda parts: f"the {''.join(parts)} end")


@pytest.fixture(
    scope="module",
    params=[
        "bert",
        "roberta",
        "modernbert",
        "xlm-roberta",
        "deberta-v3",
        "xlnet",
        "bert+new york",
        "roberta+new york",
    ],
)
def both(request, models, tmp_path_factory):
    """A tokenizer with added tokens, in `transformers` and in the engine."""
    name, *added = request.param.split("+")
    theirs, folder = (
        hf.AutoTokenizer.from_pretrained(models / name),
        tmp_path_factory.mktemp("tokenizer"),
    )
    theirs.add_special_tokens({"extra_special_tokens": ["<user>"]})
    theirs.add_tokens(added)
    theirs.save_pretrained(folder)
    ours = Tokenizer.convert(folder)
    assert ours.splits_at_spaces == (not added)
    return theirs, ours


@given(st.lists(TEXTS, min_size=1, max_size=5))
def test_pretraining_has_the_tokenizers_own_ids(both, texts):
    theirs, ours = both
    texts = [*texts, "I met <user> in new york  today"]
    coded = SentenceCoder(Recipe(ours, frozenset({"good"}), 4096, False))(texts)
    assert (coded.codes & ID).tolist() == [i for row in theirs(texts)["input_ids"] for i in row]


@given(st.lists(TEXTS, min_size=1, max_size=5), st.integers(8, 40), st.booleans())
def test_long_texts_are_cut_as_transformers_cuts_them(both, texts, length, with_aspects):
    theirs, ours = both
    texts = [*texts, texts[0] * 200, " " * 5000 + "good " * 99]
    inputs = [["good"] * len(texts), texts] if with_aspects else [texts]
    expected = theirs(
        *inputs, truncation="only_second" if with_aspects else True, max_length=length
    )
    encoded = ours.encode(texts, inputs[0] if with_aspects else None, length)
    assert encoded.columns["ids"].tolist() == [i for row in expected["input_ids"] for i in row]
    assert encoded.cut == sum(len(row) > length for row in theirs(*inputs)["input_ids"])


def test_only_the_start_of_a_long_text_is_tokenised(monkeypatch):
    tokenizer, texts = Tokenizer.bundled(), ["a fine film " * 800_000, *["so dull " * 2500] * 300]
    tokenizer.encode(["warm up"], None, 8)
    monkeypatch.setattr(tokenizer_module, "_BATCH", 2**16)
    tracemalloc.start()
    encoded = tokenizer.encode(texts, None, 512)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert encoded.cut == 301 and set(encoded.lengths) == {512}
    assert peak < 8 * encoded.columns["ids"].nbytes


@pytest.mark.parametrize("name", ["bundled", "roberta"])
def test_words_are_found_without_spaces(name, models):
    tokenizer = Tokenizer.bundled() if name == "bundled" else Tokenizer.convert(models / name)
    coder = SentenceCoder(Recipe(tokenizer, frozenset({"不美", "美", "高明", "good"}), 128, True))
    codes, records, *_ = coder(["中国人高明。三山不美，大海美good"])
    marked = tokenizer.build().decode((codes[codes & SENTIMENT > 0] & ID).tolist())
    assert marked.replace(" ", "") == "高明不美美good"
    assert records["sentiment"].tolist() == [1, 3] and records["words"].tolist() == [4, 7]


def words_of(coder, tokenizer, text):
    """Each word's text, with a star if it is a sentiment word."""
    words = []
    for code in coder([text]).codes.tolist():
        if code & STARTS_WORD:
            words.append(["*" if code & SENTIMENT else "", []])
        if code & IN_WORD:
            words[-1][1].append(code & ID)
    return [star + tokenizer.build().decode(ids).strip() for star, ids in words]


@pytest.mark.parametrize(
    "name", ["roberta", "modernbert", "xlm-roberta", "camembert", "deberta-v3", "albert", "xlnet"]
)
def test_words_are_whole_and_leave_out_punctuation(name, models):
    tokenizer = Tokenizer.convert(models / name)
    coder = SentenceCoder(
        Recipe(tokenizer, frozenset({"splendid", "well-made", "good"}), 128, False)
    )
    text = "splendid (good), a well-made zqx,film; quite splendid!"
    expected = ["*splendid", "*good", "a", "*well-made", "zqx", "film", "quite", "*splendid"]
    assert words_of(coder, tokenizer, text) == expected


def test_the_second_rules_keep_sentencepieces_own_words(models):
    """A run of a multilingual MiniLM may have begun with them."""
    tokenizer = Tokenizer.convert(models / "xlm-roberta")
    coder = RULES[2].coder(Recipe(tokenizer, frozenset({"good"}), 128, False))
    assert words_of(coder, tokenizer, "a film, (zqx) good!") == ["a", "film,", "(zqx)", "*good"]


@pytest.mark.parametrize("name", ["xlm-roberta", "xlnet"])
def test_a_word_is_masked_in_all_of_its_pieces_or_in_none(name, models):
    coded = SentenceCoder(Recipe(Tokenizer.convert(models / name), frozenset(), 128, False))(
        ["zqx, wvu"] * 50
    )
    sentences = Ragged(coded.records["length"].astype(np.int64), {"codes": coded.codes})
    chosen, _ = choose_words(sentences, 0.5, 0.5, np.random.default_rng(0))
    inside = coded.codes[: len(coded.codes) // 50] & IN_WORD > 0
    assert {tuple(row) for row in chosen.reshape(50, -1)[:, inside].tolist()} == {
        (first,) * 4 + (not first,) * 4 for first in (False, True)
    }


def test_a_long_unspaced_line_keeps_every_token():
    tokenizer, line = Tokenizer.bundled(), "中国人高明，" * 900
    codes = SentenceCoder(Recipe(tokenizer, frozenset(), 128, True))([line]).codes & ID
    inner = codes[~np.isin(codes, [tokenizer.special("cls"), tokenizer.special("sep")])]
    assert inner.tolist() == tokenizer.build().encode(line).ids[1:-1]


def test_splitting_has_no_limit_by_the_clock(monkeypatch):
    redos = pytest.importorskip("nltk.redos")
    monkeypatch.setattr(redos, "DEFAULT_TIMEOUT", 1e-9)  # As if the run had been suspended.
    assert len(sentence_splitter()("It was good. " * 2000)) == 2000
    assert redos.DEFAULT_TIMEOUT == 1e-9


def test_an_exported_config_has_no_word_that_version_4_lacks(both):
    config = json.loads(both[1].config) | {"tokenizer_class": "TokenizersBackend"}
    portable = Tokenizer(both[1].definition, json.dumps(config)).portable_config(token_types=True)
    assert portable["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert (
        portable["additional_special_tokens"] == ["<user>"]
        and "extra_special_tokens" not in portable
    )
