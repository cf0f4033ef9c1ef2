import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.data.corpus.codes import IN_WORD, SENTIMENT, STARTS_WORD
from engine.data.corpus.masking import choose_query, choose_words
from engine.data.draws import Order
from engine.data.ragged import Ragged

COPIES, WORD = 20_000, IN_WORD | STARTS_WORD


def sentences(plain, sentiment):
    """[CLS], plain words, sentiment words of two pieces, a full stop and [SEP]."""
    codes = [0, *[WORD] * plain, *[WORD | SENTIMENT, IN_WORD | SENTIMENT] * sentiment, 0, 0]
    return Ragged(np.full(COPIES, len(codes)), {"codes": np.tile(np.uint32(codes), COPIES)})


def shares(flags, plain):
    rows = flags.reshape(COPIES, -1)
    first, second = rows[:, 1 + plain : -2 : 2], rows[:, 2 + plain : -2 : 2]
    assert (first == second).all() and not rows[:, [0, -2, -1]].any()
    return rows[:, 1 : 1 + plain].mean(), first.mean(), first.sum(1)


@pytest.mark.parametrize(("plain", "sentiment"), [(2, 1), (5, 3), (14, 6)])
@pytest.mark.parametrize(("p_w", "expected"), [(0, 0.15), (0.5, 0.5), (1, 1)])
def test_word_shares_hold_on_short_sentences(plain, sentiment, p_w, expected):
    chosen, hidden = choose_words(sentences(plain, sentiment), 0.15, p_w, np.random.default_rng(0))
    assert shares(chosen, plain)[:2] == pytest.approx((0.15, expected), abs=0.012)
    assert shares(hidden, plain)[1] == pytest.approx(0.85 * expected, abs=0.012)
    assert not (hidden & ~chosen).any()


@pytest.mark.parametrize(("sentiment", "expected"), [(1, 1), (2, 0.7), (5, 0.7)])
def test_a_query_masks_sentiment_words_and_at_least_one(sentiment, expected):
    plain, masked, counts = shares(
        choose_query(sentences(4, sentiment), 0.7, np.random.default_rng(0)), 4
    )
    assert plain == 0 and masked == pytest.approx(expected, abs=0.01) and counts.min() >= 1


@given(st.integers(1, 3000), st.integers(0, 2**40))
def test_each_pass_holds_every_row_once(size, seed):
    passes = Order(size, seed).take(0, 2 * size).reshape(2, size)
    assert (np.sort(passes) == np.arange(size)).all()
    assert size < 20 or (passes[0] != passes[1]).any()
    assert (Order(size, seed).take(size - 1, 2) == [passes[0, -1], passes[1, 0]]).all()
