"""Whether a vocabulary and a lexicon suit a text. Each function gives the cause, if they do not."""

from __future__ import annotations

# The bundled list holds 21% of the words of English Wikipedia and about 35% of those of reviews and
# tweets, but 8% of Spanish or German tweets. A short list such as AFINN still holds 4% to 10%.
_LEAST_BUNDLED, _LEAST_OWN = 0.12, 0.005
# The signed lexicon is stricter: 8% of reviews, 4.5% of Wikipedia, and up to 3.6% of those tweets.
_LEAST_SIGNED = 0.04
_MOST_UNKNOWN = 0.03  # Text that suits a vocabulary has about 0.1%.


def vocabulary_misfit(unknown: int, tokens: int) -> str | None:
    if unknown <= _MOST_UNKNOWN * tokens:
        return None
    return (
        f"the model's vocabulary does not fit this text: {unknown / tokens:.0%} of its tokens are "
        "unknown ([UNK]), so the model can't tell them apart. Pass a --model that knows this script "
        "or these emoji, such as a multilingual BERT or a RoBERTa."
    )


def lexicon_misfit(sentiment: int, words: int, bundled: bool, signed: bool = False) -> str | None:
    least = _LEAST_OWN if not bundled else _LEAST_SIGNED if signed else _LEAST_BUNDLED
    if sentiment >= least * words:
        return None
    which = "the bundled lexicon is English, and" if bundled else "the lexicon"
    return (
        f"{which} does not fit this text: it holds only {sentiment / words:.1%} of the words. "
        "Pass --lexicon with sentiment words in the text's language."
    )
