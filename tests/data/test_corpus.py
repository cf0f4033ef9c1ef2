"""From text to the token store."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.data import rebuild
from engine.data.corpus import prepare
from engine.data.corpus.codes import ID, IN_WORD, SENTIMENT
from engine.data.corpus.corpus import open_corpus
from engine.data.corpus.lexicon import load_lexicon
from engine.data.corpus.sentences import Recipe, SentenceCoder, sentence_splitter
from engine.data.files.opening import ASSETS
from engine.data.tokenizer import Tokenizer

from ..support import request_for

BUNDLED = Tokenizer.bundled()


def corpus_of(path, tokenizer=BUNDLED, **settings):
    said = []
    corpus = open_corpus(
        request_for(data=str(path), **{"max_length": 128} | settings).corpus_request(),
        tokenizer,
        said.append,
    )
    return corpus, said[-1]


def test_abbreviations_do_not_end_a_sentence():
    parts = ["Dr. Smith moved to the U.S. in May.", "He liked it!", "Prices rose 2.5% (e.g. rent)."]
    assert sentence_splitter()(" ".join(parts)) == parts


def test_the_papers_lexicon_has_its_published_size():
    words = load_lexicon(None)
    assert (len(words), len(words & BUNDLED.vocabulary.keys())) == (23_490, 5093)


@pytest.mark.slow
@pytest.mark.parametrize("build", [rebuild.lexicon, rebuild.punkt, rebuild.mr])
def test_bundled_files_can_be_rebuilt(build, real_data, tmp_path, monkeypatch):
    monkeypatch.setattr("nltk.data.path", [str(real_data / "nltk_data")])
    build(tmp_path)
    built = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert built and all(
        p.read_bytes() == (ASSETS / p.relative_to(tmp_path)).read_bytes() for p in built
    )


def test_word_lists_as_people_save_them(tmp_path):
    (tmp_path / "a.txt").write_bytes(
        "\ufeff; a comment\r\n\r\nGood\r\nbad\t-3\r\ncan't stand\t-3\r\n".encode()
    )
    (tmp_path / "b.csv").write_text('Word,Score\n"dull",-1\nfine 2\n')
    assert load_lexicon([tmp_path / "a.txt", tmp_path / "b.csv"]) == {"good", "bad", "dull", "fine"}


@pytest.fixture(scope="module", params=["bert", "roberta"])
def coder(request, models):
    tokenizer = Tokenizer.convert(models / request.param)
    return tokenizer, SentenceCoder(
        Recipe(tokenizer, frozenset({"splendid", "well-made"}), 4096, False)
    )


@given(st.lists(st.text("abcXYZé中.,'-!1 ", min_size=1), max_size=8))
def test_ids_are_the_tokenizers(coder, parts):
    text = " ".join(" ".join(["the", *parts]).split())
    assert (coder[1]([text])[0] & ID).tolist() == coder[0].build().encode(text).ids


def test_sentiment_words_are_whole_words_in_any_case(coder):
    codes, records, *_ = coder[1](
        ["A SPLENDID, well-made film; splendidly [MASK] <mask> well made."]
    )
    marked = "".join(coder[0].pieces(codes[codes & SENTIMENT > 0] & ID))
    assert marked.replace(" ", "").lower() == "splendidwell-made"
    assert (records["words"][0], records["sentiment"][0]) == (9, 2)
    assert coder[0].special("mask") not in codes & ID


def test_the_store_is_reused_until_an_input_changes(tmp_path, models):
    (path := tmp_path / "a.txt").write_text("It was good. It was long.\n")
    (words := tmp_path / "words.txt").write_text("long")
    assert "2 sentences" in corpus_of(path)[1] and "reused" in corpus_of(path)[1]
    assert "tokenised" in corpus_of(path, lexicon=[words])[1]
    assert "tokenised" in corpus_of(path, Tokenizer.convert(models / "bert"))[1]
    assert "1 sentences" in corpus_of(path, no_split=True)[1]
    path.write_text("It was poor. It was long.\n")
    assert "tokenised" in corpus_of(path)[1]


def test_packing_and_long_sentences_lose_no_word(reviews, tmp_path):
    (path := tmp_path / "a.txt").write_bytes(reviews.read_bytes())
    whole, packed, cut = (
        corpus_of(path, no_split=True, **s)[0] for s in ({}, {"pack": True}, {"max_length": 9})
    )
    inner = [c.codes[c.codes & IN_WORD > 0].tolist() for c in (whole, packed, cut)]
    assert inner[0] == inner[1] == inner[2]
    assert 124 <= packed.records["length"][:-1].min() <= packed.records["length"].max() <= 128
    assert cut.records["length"].max() == 9


def test_workers_and_saved_datasets_give_the_same_store(reviews, tmp_path, monkeypatch):
    import datasets

    expected = corpus_of(reviews)[0]
    texts = [line.split("\t")[1] for line in reviews.read_text("utf-8").splitlines()[1:]]
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(tmp_path / "saved")
    monkeypatch.setattr(prepare, "_JOB", 300)
    actual = corpus_of(tmp_path / "saved")[0]
    assert actual.digest == expected.digest and (actual.records == expected.records).all()


def test_workers_keep_a_mask_token_in_the_text_as_text(tmp_path, monkeypatch):
    (path := tmp_path / "a.txt").write_text("It was a [MASK] film.\n" * 40)
    monkeypatch.setattr(prepare, "_JOB", 50)
    assert BUNDLED.special("mask") not in corpus_of(path, no_split=True)[0].codes & ID


def test_a_sample_is_seeded(reviews):
    corpus = corpus_of(reviews)[0]
    a, again, b = (set(corpus.sample(30, seed).records["start"]) for seed in (1, 1, 2))
    assert len(a) == 30 and a == again != b


def test_the_default_text_is_the_training_split_alone():
    corpus = open_corpus(request_for(max_length=128).corpus_request(), BUNDLED, print)
    assert 8500 < len(corpus) <= 8534
