"""The polarity phase's signals: signed lexicons, their scores for a text, and ratings."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.data.corpus.masking import token_ids
from engine.data.corpus.sentences import Recipe
from engine.data.polarity.aspects import StandInAspects
from engine.data.polarity.marks import MarkedCoder, marks_of
from engine.data.polarity.ratings import polarities_of
from engine.data.polarity.scoring import aspect_polarities, text_polarities
from engine.data.polarity.signed_lexicon import NoScores, load_scores
from engine.data.ragged import Ragged
from engine.data.tokenizer import Tokenizer
from engine.errors import UserError
from engine.models.pretrained import Pretrained
from engine.phases.polarity_signal import read_signal

from ..support import CASES, request_for

BERT = Tokenizer.bundled()
SCORES = {"good": 1.0, "unputdownable": 2.0, "bad": -1.0, ":)": 4 / 7}
NUMBERS = ["one", "two", "three", "four", "five"]
WORDS = [*SCORES, "GOOD", "not", "isn't", "don`t", "but", ",", "film", "the"]


def coded(texts, scores=SCORES, tokenizer=BERT, english=True):
    coder = MarkedCoder(Recipe(tokenizer, marks_of(scores, english), 512, split=False))
    codes, records, *_ = coder(texts)
    return Ragged(records["length"].astype(np.int64), {"codes": codes})


def polarity_by_the_book(text):
    total, negated = 0, 0
    for word in text.lower().split():
        if word in ("not", "isn't", "don`t"):
            total, negated = total - 0.5, 3
        elif word in ("but", ","):
            negated = 0
        else:
            total += SCORES.get(word, 0) * (-0.5 if negated else 1)
            negated = max(negated - 1, 0)
    words = sum(word != "," for word in text.split())
    return math.tanh(1.5 * total / math.sqrt(max(words / 20, 1)))


@given(st.lists(st.lists(st.sampled_from(WORDS), max_size=40), min_size=1, max_size=4))
def test_a_batch_is_scored_as_each_text_would_be(rows):
    texts = [" ".join(["film", *words]) for words in rows]
    assert text_polarities(coded(texts)) == pytest.approx(list(map(polarity_by_the_book, texts)))


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta", "xlnet"])
def test_the_score_does_not_depend_on_the_tokenizer(family, models):
    texts = ["the film is good", "it is not good , but bad", "not"]
    tokenizer = Pretrained.open(str(models / family)).tokenizer
    assert text_polarities(coded(texts, tokenizer=tokenizer)) == pytest.approx(
        list(map(polarity_by_the_book, texts))
    )


def test_negation_in_other_languages():
    texts = coded(["sehr gut", "nicht gut", "太美", "不美"], {"gut": 1, "美": 1}, english=False)
    assert np.sign(text_polarities(texts)).tolist() == [1, -1, 1, -1]


def test_the_bundled_lexicon():
    texts = [
        "A riveting, heartfelt film.",
        "Flimsy and overpriced.",
        "It isn't good.",
        "It is a table.",
    ]
    liked, disliked, negated, plain = text_polarities(coded(texts, load_scores(None, print)))
    assert liked > 0.5 and disliked < -0.5 and negated < -0.5 and abs(plain) < 0.2


def test_an_aspect_takes_the_polarity_of_its_own_clause():
    texts = coded(["the screen is good, but the battery is bad"] * 2)
    screen, battery = aspect_polarities(texts, texts.starts + [2, 8])
    assert screen > 0.5 and battery < -0.5


@pytest.mark.parametrize("family", ["bert", "roberta", "xlnet"])
def test_a_stand_in_aspect_is_framed_like_a_real_one(family, models):
    tokenizer, text = Pretrained.open(str(models / family)).tokenizer, "film not good"
    texts = coded([text] * 3, tokenizer=tokenizer)
    aspects = StandInAspects(tokenizer, texts.columns["codes"], 64)
    pairs = aspects.paired(texts, token_ids(texts), aspects.choose(texts, np.random.default_rng(0)))
    expected = tokenizer.encode([text] * 3, ["film"] * 3, 64)
    assert all(pairs.columns[n].tolist() == expected.columns[n].tolist() for n in ("ids", "types"))


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "good\t3\nlovely\t3\nbad\t-3\ndull\t-3"},
        {"a.txt": "# A list.\ngood 0,5\nlovely 0,5\n\nbad -0,5\ndull -0,5"},
        {
            "a.txt": "good\t2\t0.9\t[2, 1]\nlovely\t2\t0.5\t[2, 2]\nbad\t-2\t0.6\t[-3, -1]\ndull\t-2\t1\t[-2, -2]"
        },
        {
            "a.csv": "My words\n\nid;Word;count;Score\n1;GOOD;70;1\n2;lovely;3;1\n3;bad;9;-1\n4;dull;4;-1"
        },
        {"a.csv": "word,score\ngood,2\nlovely,2\nbad,(2)\ndull,2-"},
        {"a.csv": "word,valence\ngood,9\nlovely,9\ntable,5\nbad,1\ndull,1"},
        {"a.csv": "word,sentiment\ngood,Positive\nlovely,positive\nbad,negative\ndull,NEGATIVE"},
        {"a.csv": "good,positive\nlovely,positive\nbad,negative\ndull,negative"},
        {"a.csv": "word,PosScore,NegScore\ngood,0.75,0.25\nlovely,0.5,0\nbad,0,0.5\ndull,0,0.5"},
        {"a.csv": "positive,negative\ngood,bad\nlovely,dull"},
        {"a.json": '{"good": 1, "lovely": 1, "bad": -1, "dull": -1}'},
        {"a.json": '{"positive": ["good", "lovely"], "negative": ["bad", "dull"]}'},
        {"positive-words.txt": "; Credit.\ngood\nlovely", "NEG.txt": "bad, dull"},
        {"pos.tsv": "good\t2\nlovely\t2", "neg.tsv": "bad\t2\ndull\t2"},
    ],
    ids=lambda files: next(iter(files.values()))[:16],
)
def test_a_signed_lexicon_however_it_is_saved(files, tmp_path):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    scores = load_scores([str(tmp_path / name) for name in files], print)
    assert scores == pytest.approx({"good": 0.9, "lovely": 0.9, "bad": -0.9, "dull": -0.9})


def test_a_lexicon_without_signs_or_with_two_scores_is_refused(tmp_path):
    with pytest.raises(NoScores, match="which words are good or bad"):
        load_scores([str(CASES / "lexicon-one-line.txt")], print)
    (path := tmp_path / "a.csv").write_text("word,a,b\ngood,7,2\nbad,2,6\ndull,3,1")
    with pytest.raises(UserError, match="could be the score: a, b"):
        load_scores([str(path)], print)


@pytest.mark.parametrize(
    "cells",
    [
        "1|3|5",
        "0|50|100",
        "-2|0|+2",
        "(2)|0|2E+00",
        "0,5|2,75|5.0",
        "1 star|3 stars|5 Stars",
        "1.0 out of 5 stars|3.0 out of 5 stars|5.0 out of 5 stars",
        "1/5|6/10|5/5",
        "★☆☆☆☆|★★★☆☆|★★★★★",
        "thumbs_down|neutral|Thumbs Up",
        "👎|OK|👍🏽",
        "False|mixed|True",
        "very negative|neutral|very positive",
    ],
)
def test_ratings_on_any_scale(cells):
    found = polarities_of(Counter([*cells.split("|"), "", "N/A"]), "stars", print)
    assert found == pytest.approx(dict(zip(cells.split("|"), (-1, 0, 1), strict=True)))


@pytest.mark.parametrize("code", ["99", "-1", "-99"])
def test_a_code_for_no_answer_is_not_a_rating(code):
    found = polarities_of(Counter([*"12345", code]), "stars", print)
    assert found == {"1": -1, "2": -0.5, "3": 0, "4": 0.5, "5": 1}


@pytest.mark.parametrize(
    ("cells", "message"), [(["Paris", "Rome"], "no rating"), (["5", "5.0"], "high and low")]
)
def test_what_is_no_column_of_ratings(cells, message):
    with pytest.raises(UserError, match=message):
        polarities_of(Counter(cells), "stars", print)


def test_each_piece_of_a_row_keeps_its_rating(tmp_path):
    """Rows are shuffled, cut in pieces, and left out for having no word or no rating."""
    rows = [
        f"{' '.join([NUMBERS[n % 5]] * n) or '...'};{n % 5 + 1 if n % 7 else ''}" for n in range(40)
    ]
    (path := tmp_path / "a.csv").write_text("\n".join(["Body;My Stars", *rows, "?!;1"]))
    request = request_for("polarity", data=str(path), rating_column="my stars", max_length=12)
    corpus = read_signal(request, BERT, print).corpus
    stars = [BERT.pieces(token_ids(corpus.take(np.array([n]))))[1] for n in range(len(corpus))]
    assert len(corpus) == sum(math.ceil(n / 10) for n in range(40) if n % 7)
    assert (corpus.targets @ [1, 3, 5]).tolist() == [
        NUMBERS.index(each.strip()) + 1 for each in stars
    ]
