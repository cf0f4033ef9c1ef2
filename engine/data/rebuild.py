"""`python -m engine.data.rebuild lexicon|punkt|mr` makes a bundled file again from NLTK's data."""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from pathlib import Path

from ..atomic import write_text
from ..errors import UserError, run_command
from .draws import Purpose, random_stream
from .files.opening import ASSETS

# Running text abbreviates these, but a dictionary's examples rarely or never do.
_ABBREVIATIONS = """
adm al approx apr assn aug ave blvd brig bros c ca capt cf ch cmdr co col corp cpl d dec dept dr e.g
ed eds esq etc feb fig fr ft gen gov hon i.e inc jan jr jul jun lt ltd maj messrs mlle mme mr mrs ms
mt nos nov oct op ph.d pp pres prof pvt rd rep rev sen sep sept sgt sr st ste v viz vol vols vs
a.d a.k.a a.m b.a b.c b.s d.c f.c j.d l.a m.a m.d m.s n.y p.m r.i.p u.k u.n u.s u.s.a u.s.s.r
""".split()  # noqa: SIM905
_STARTERS = """
a after also although an as at but during for he her his however i if in it its many on she since
some that the their there these they this we when while
""".split()  # noqa: SIM905


def lexicon(folder: Path) -> None:
    from nltk.corpus import sentiwordnet

    senses = (
        s for s in sentiwordnet.all_senti_synsets() if max(s.pos_score(), s.neg_score()) >= 0.25
    )
    words = {
        name.lower() for sense in senses for name in sense.synset.lemma_names() if "_" not in name
    }
    credit = "# From SentiWordNet 3.0 (Baccianella, Esuli and Sebastiani, 2010), CC BY-SA 3.0.\n"
    write_text(folder / "sentiment-words.txt", credit + "".join(f"{w}\n" for w in sorted(words)))


def punkt(folder: Path) -> None:
    """Trains on WordNet's example sentences and definitions."""
    from nltk.corpus import wordnet
    from nltk.tokenize.punkt import PunktTrainer

    texts = (
        text for s in wordnet.all_synsets() for text in (*s.examples(), s.definition()) if text
    )
    trainer = PunktTrainer()
    trainer.get_params().abbrev_types.update(_ABBREVIATIONS)
    trainer.train(" ".join(t[0].upper() + t[1:] + ("." if t[-1].isalnum() else "") for t in texts))
    learned = trainer.get_params()
    contexts = defaultdict(list)
    for word, context in sorted(learned.ortho_context.items()):
        if context and word.isalpha():
            contexts[context].append(word)
    saved = {
        "abbreviations": sorted({*_ABBREVIATIONS, *(a for a in learned.abbrev_types if "." in a)}),
        "sentence_starters": _STARTERS,
        "case_contexts": {context: " ".join(contexts[context]) for context in sorted(contexts)},
    }
    write_text(folder / "punkt.json", json.dumps(saved, indent=0) + "\n")


def mr(folder: Path) -> None:
    """Splits MR into the sizes of the paper's Table 3, with equal classes."""
    from nltk.corpus import sentence_polarity

    splits: dict[str, list[str]] = {"train": [], "valid": [], "test": []}
    draws = random_stream(0, 0, Purpose.SPLIT)
    for label in ("negative", "positive"):
        texts = sentence_polarity.raw(f"rt-polarity.{label[:3]}").strip().split("\n")
        for place, index in enumerate(draws.permutation(len(texts))):
            split = "test" if place < 525 else "valid" if place < 525 + 539 else "train"
            text = " ".join(texts[index].split())
            quoted = '"' + text.replace('"', '""') + '"' if text.startswith('"') else text
            splits[split].append(f"{label}\t{quoted}\n")
    (folder / "mr").mkdir(exist_ok=True)
    for split, rows in splits.items():
        write_text(folder / "mr" / f"{split}.tsv", "label\ttext\n" + "".join(rows))


def main() -> None:
    builders = {
        "lexicon": (lexicon, "sentiwordnet wordnet"),
        "punkt": (punkt, "wordnet"),
        "mr": (mr, "sentence_polarity"),
    }
    parser = argparse.ArgumentParser("python -m engine.data.rebuild", description=__doc__)
    parser.add_argument("asset", choices=builders)
    parser.add_argument("--output", type=Path, default=ASSETS, help="folder (the package's own)")
    arguments = parser.parse_args()
    build, corpora = builders[arguments.asset]
    arguments.output.mkdir(parents=True, exist_ok=True)
    try:
        build(arguments.output)
    except LookupError:
        raise UserError(
            f"NLTK's data is missing. Run: python -m nltk.downloader {corpora}"
        ) from None


if __name__ == "__main__":
    run_command(main)
