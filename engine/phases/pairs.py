"""The sentence phase's data: opinionated sentences, and for each step their masked queries."""

from __future__ import annotations

import numpy as np

from ..config.settings import Say
from ..data.corpus.corpus import Corpus, open_corpus
from ..data.corpus.masking import choose_query, token_ids
from ..data.draws import Order, Purpose, random_stream
from ..data.ragged import Ragged
from ..data.tokenizer import Tokenizer
from ..errors import UserError
from .sentence_settings import SentenceSettings


def opinionated_corpus(settings: SentenceSettings, tokenizer: Tokenizer, say: Say) -> Corpus:
    everything = open_corpus(settings.corpus_request(), tokenizer, say)
    most, (low, high) = settings.corpus.max_sentences, settings.sentiment_share
    corpus = everything.opinionated(settings.sentiment_share, most, settings.run.seed)
    kept = f"{len(corpus):,} distinct sentences of {len(everything):,} have {low:.0%} to {high:.0%} sentiment words"
    training = settings.training
    needed = max(training.batch_size, 2 if training.steps == 0 else settings.negatives + 1)
    if len(corpus) < needed:
        advice = f"The likely cause is that {corpus.misfits[0]}" if corpus.misfits else "Add data."
        raise UserError(
            f"Only {kept}, and training needs {needed:,}. {advice} You can also widen "
            "--sentiment-share, raise --max-sentences, or lower --batch-size and --negatives."
        )
    say(f"kept: {kept} (--max-sentences {most:,})" if len(corpus) == most else f"kept: {kept}")
    return corpus


class Pairs:
    def __init__(self, settings: SentenceSettings, corpus: Corpus, mask_id: int) -> None:
        self.corpus, self._settings, self._mask_id = corpus, settings, mask_id
        self._order = Order(len(corpus), settings.run.seed)

    def rows(self, step: int, steps: int = 1) -> np.ndarray:
        """The positives of `steps` steps."""
        size = self._settings.training.batch_size
        return self._order.take(step * size, steps * size)

    def sentences(self, rows: np.ndarray) -> Ragged:
        sentences = self.corpus.take(rows)
        return Ragged(sentences.lengths, {"ids": token_ids(sentences)})

    def queries(self, step: int) -> Ragged:
        s, sentences = self._settings, self.corpus.take(self.rows(step))
        hidden = choose_query(sentences, s.p_s, random_stream(s.run.seed, step, Purpose.MASK))
        return Ragged(
            sentences.lengths,
            {"ids": np.where(hidden, np.int32(self._mask_id), token_ids(sentences))},
        )
