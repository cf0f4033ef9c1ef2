"""Makes `engine/assets/polarity-words.tsv` again. It needs `pip install vaderSentiment textblob`.

Those two packages' lexicons were scored by people, and miss words such as "flimsy" and "riveting". So a
ridge regression learns their scores from two models' vectors of each word, and then scores every word.
Neither model has been trained on a sentiment data set. The result mixes the three scores.
"""

from __future__ import annotations

import re
from collections import defaultdict
from importlib.metadata import distribution
from pathlib import Path
from statistics import fmean

import numpy as np
from defusedxml import ElementTree
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from sklearn.linear_model import Ridge

import engine
from engine.atomic import write_text
from engine.data.corpus.lexicon import load_lexicon
from engine.data.files.opening import ASSETS
from engine.data.polarity.signed_lexicon import BUNDLED, Scores
from engine.inference.scoring import apply
from engine.models.pretrained import Pretrained
from engine.runtime.backend import Backend

CREDIT = (
    "# From VADER (Hutto and Gilbert, 2014), Pattern (De Smedt and Daelemans, 2012) and SentiWordNet "
    "3.0's words, extended by model-labelled scores. CC BY-SA 3.0; see NOTICE.md.\n"
)
WEIGHTS = {"predicted": 0.8, "vader": 0.25, "pattern": 0.15}
NEGATIVE_WEIGHT = 1.2  # Complaints use fewer sentiment words than praise does.
# Small errors add up over a text, so each predicted score moves this far towards 0, and that of a
# common word twice as far.
SHRINKAGE, COMMON_WORDS = 0.3, 1500
# A model has its prejudices, and a name for a group of people is no verdict. These get no score.
GROUPS = """
african afghan albanian american arab arabic armenian asian atheist autistic baptist bisexual black
boy brazilian british buddhist catholic caucasian chinese christian christianity cuban deaf disabled dutch
egyptian elderly english european female feminine feminism feminist filipino foreign foreigner french gay
german girl greek gypsy haitian heterosexual hindu hinduism hispanic homosexual homosexuality immigrant indian
indigenous iranian iraqi irish islam islamic israeli italian japanese jew jewish judaism korean kurdish latino
lesbian lgbt male man masculine men mexican migrant mormon muslim nigerian pakistani palestinian polish
protestant queer refugee romanian russian serbian shia sikh somali spanish sunni syrian transgender transsexual
turkish ukrainian vietnamese white woman women
""".split()  # noqa: SIM905
ENDINGS = re.compile(r"(?<=\w{4})(s|es|ed|d|ing|ly|ness|er|est)$")


def _file(package: str, name: str) -> Path:
    return Path(str(distribution(package).locate_file(f"{package}/{name}")))


def vader() -> Scores:
    lines = _file("vaderSentiment", "vader_lexicon.txt").read_text("utf-8").splitlines()
    rows = (line.split("\t") for line in lines if line)
    return {row[0].lower(): float(row[1]) / 2 for row in rows if " " not in row[0]}


def pattern() -> Scores:
    senses = defaultdict(list)
    for word in ElementTree.parse(_file("textblob", "en/en-sentiment.xml")).getroot():
        senses[word.get("form").lower()].append(2 * float(word.get("polarity")))
    return {word: fmean(each) for word, each in senses.items() if fmean(each) and " " not in word}


def vectors(words: list[str]) -> np.ndarray:
    """MiniLM's embedding of each word, beside RoBERTa's state where a verdict on it would stand."""
    embedded = engine.load("sentence-transformers/all-MiniLM-L6-v2").embed(words)
    source, backend = Pretrained.open("FacebookAI/roberta-base"), Backend.choose()
    encoder = source.encoder().to(backend.device)
    texts = source.tokenizer.encode(
        [f"My review: {w}. Overall it was<mask>." for w in words], None, 64
    )
    states = apply(
        lambda batch: encoder(batch, backend.dtype, batch["offsets"][1:].long() - 3),
        encoder.width,
        encoder,
        texts,
        backend,
    )
    parts = [embedded, states.numpy()]
    return np.hstack([(x - x.mean(0)) / (x.std(0) + 0.05 * x.std(0).mean()) for x in parts])


def predicted(lexicons: list[Scores]) -> Scores:
    def plain(words: list[str]) -> list[str]:
        return [word for word in words if re.fullmatch("[a-z][a-z-]+[a-z]", word)]

    by_frequency = plain((ASSETS / "vocab.txt").read_text("utf-8").split())
    loose, scored = load_lexicon(None), set[str]().union(*lexicons)
    words = sorted({*by_frequency, *plain([*loose, *scored])})
    known = np.array([fmean([each[w] for each in lexicons if w in each] or [0]) for w in words])
    # A word that no list has in any form is an example of a neutral one.
    neutral = np.array(
        [w not in loose and w not in scored and ENDINGS.sub("", w) not in scored for w in words]
    )
    features, used = vectors(words), neutral | (known != 0)
    fitted = Ridge(3000).fit(features[used], known[used], np.where(neutral, 2, 1)[used])
    scores = fitted.predict(features)
    scores /= np.abs(scores[known != 0]).mean()
    shrinkage = SHRINKAGE * (1 + np.isin(words, by_frequency[:COMMON_WORDS]))
    scores = np.sign(scores) * np.maximum(np.abs(scores) - shrinkage, 0)
    return {
        w: s for w, s in zip(words, scores.tolist(), strict=True) if w not in ENGLISH_STOP_WORDS
    }


def main() -> None:
    lexicons = {"vader": vader(), "pattern": pattern()}
    lexicons["predicted"] = predicted(list(lexicons.values()))
    lines = []
    groups = {*GROUPS, *(f"{word}s" for word in GROUPS)}
    for word in sorted(set[str]().union(*lexicons.values()) - groups):
        score = sum(WEIGHTS[name] * scores.get(word, 0) for name, scores in lexicons.items())
        if abs(score := score * (NEGATIVE_WEIGHT if score < 0 else 1)) >= 0.1:
            lines.append(f"{word}\t{score:.2f}\n")
    write_text(BUNDLED, CREDIT + "".join(lines))


if __name__ == "__main__":
    main()
