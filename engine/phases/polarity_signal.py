"""The polarity phase's data: a corpus, and what says how positive each of its texts is."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..config.settings import Say
from ..data.corpus.corpus import Corpus, Marks, open_corpus
from ..data.polarity.marks import MarkedCoder, marks_of
from ..data.polarity.ratings import Ratings
from ..data.polarity.scale import CLASSES
from ..data.polarity.signed_lexicon import Scores, load_scores
from ..data.tokenizer import Tokenizer
from .polarity_settings import PolaritySettings
from .teacher import Teacher


@dataclass(frozen=True)
class Signal:
    name: str
    labels: list[str]
    corpus: Corpus  # With ratings or a teacher it has its `targets`, and otherwise its marks.
    scores: Scores = field(default_factory=dict)  # The lexicon, if that is the signal.


def read_signal(settings: PolaritySettings, tokenizer: Tokenizer, say: Say) -> Signal:
    request, lexicon = settings.corpus_request(), settings.corpus.lexicon
    if settings.teacher:
        teacher = Teacher(settings.teacher, settings)
        return Signal("a teacher", teacher.labels, open_corpus(request, tokenizer, say, teacher))
    if settings.rating_column:
        corpus = open_corpus(request, tokenizer, say, Ratings(settings.rating_column))
        return Signal("ratings", CLASSES, corpus)
    scores = load_scores(lexicon, say)
    marks = Marks(marks_of(scores, english=not lexicon), MarkedCoder)
    corpus = open_corpus(request, tokenizer, say, marks=marks)
    name = "your lexicon" if lexicon else "the bundled English lexicon"
    return Signal(
        name, CLASSES, corpus.sample(settings.corpus.max_sentences, settings.run.seed), scores
    )
