"""The sentence phase's data: opinionated sentences, and for each step their masked queries."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..data.corpus import open_corpus
from ..data.draws import Order, Purpose, generator
from ..data.masking import choose_query, token_ids
from ..data.ragged import Ragged
from ..data.tokenizer import Tokenizer
from ..errors import UserError
from ..settings import Settings


class Pairs:
    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, say: Callable[[str], None]
    ) -> None:
        s = self._settings = settings
        everything = open_corpus(s, tokenizer, say)
        self.corpus = everything.opinionated(s.sentiment_share, s.max_sentences, s.seed)
        low, high = s.sentiment_share
        kept = (
            f"{len(self.corpus):,} distinct sentences of {len(everything):,} have "
            f"{low:.0%} to {high:.0%} sentiment words"
        )
        needed = max(s.batch_size, 2 if s.steps == 0 else s.negatives + 1)
        if len(self.corpus) < needed:
            advice = (
                f"The likely cause is that {self.corpus.misfits[0]}"
                if self.corpus.misfits
                else "Add data."
            )
            raise UserError(
                f"Only {kept}, and training needs {needed:,}. {advice} You can also widen "
                "--sentiment-share, raise --max-sentences, or lower --batch-size and --negatives."
            )
        say(
            f"kept: {kept}"
            + f" (--max-sentences {s.max_sentences:,})" * (len(self.corpus) == s.max_sentences)
        )
        self._order, self._mask_id = Order(len(self.corpus), s.seed), tokenizer.special("mask")

    def rows(self, step: int, steps: int = 1) -> np.ndarray:
        """The positives of `steps` steps."""
        size = self._settings.batch_size
        return self._order.take(step * size, steps * size)

    def sentences(self, rows: np.ndarray) -> Ragged:
        sentences = self.corpus.take(rows)
        return Ragged(sentences.lengths, {"ids": token_ids(sentences)})

    def queries(self, step: int) -> Ragged:
        s, sentences = self._settings, self.corpus.take(self.rows(step))
        hidden = choose_query(sentences, s.p_s, generator(s.seed, step, Purpose.MASK))
        return Ragged(
            sentences.lengths,
            {"ids": np.where(hidden, np.int32(self._mask_id), token_ids(sentences))},
        )
