"""Words with a score that says how good or bad they are: the bundled ones, or the user's own."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

from ...errors import UserError
from ..corpus.lexicon import fold, word_columns, words_of_line
from ..files.cells import as_text, is_figure
from ..files.headers import WORD_NAMES, plain
from ..files.opening import ASSETS, Reading
from ..files.tables import Table, read_table
from .scale import signed_number

BUNDLED = ASSETS / "polarity-words.tsv"
Scores = dict[str, float]
_USUAL_STRENGTH = 0.9  # A user's scores are scaled so that this is their mean size.
_SCORE_NAMES = re.compile(r"score|polar|valen|senti|value|weight|mean|rating|wert")
_LAST_FIELD = re.compile(r"(.+?)[\s,;|:=]+([-+−]?\d*[.,]?\d+|\w+)")


class NoScores(UserError):
    """The files are lists of sentiment words that do not say which of them are good."""


def _pole(name: str) -> float | None:
    """The sign that a tag, or the name of a column or a file, gives to its words."""
    patterns = {1.0: r"pos(iti\w+|score|words)?", -1.0: r"neg(ati\w+|score|words)?"}
    patterns[0.0] = r"neu(tr\w+)?"
    parts = re.split(r"[\W_]+", fold(name))
    found = [s for s, pattern in patterns.items() if any(re.fullmatch(pattern, p) for p in parts)]
    return found[0] if len(found) == 1 else None


def _score(cell: object) -> float | None:
    number = signed_number(as_text(cell))
    return _pole(as_text(cell)) if number is None else number


def _score_columns(table: Table, words: list[str]) -> dict[str, float]:
    """The columns that add up to a word's score, each with its sign."""
    values = {
        name: [_score(cell) for row in table.sample if as_text(cell := row.get(name)).strip()]
        for name in table.columns
        if name not in words
    }
    fitting = {
        name: scores
        for name, scores in values.items()
        if 2 * scores.count(None) < len(scores)
        and not (len(scores) > 2 and scores[0] in (0, 1) and scores == _counting(scores))
    }
    poles = {name: sign for name in fitting if (sign := _pole(name))}
    if sorted(poles.values()) == [-1, 1]:  # As in SentiWordNet.
        return poles
    named = [name for name in fitting if _SCORE_NAMES.search(plain(name))]
    signed = [name for name in named or fitting if any((s or 0) < 0 for s in fitting[name])]
    options = signed or named or list(fitting)
    if len(options) > 1 and options != signed:
        raise UserError(
            f"{table.name} has more than one column that could be the score: {', '.join(options)}. "
            'Name the right one "score", or remove the others.'
        )
    return dict.fromkeys(options[:1], 1.0)


def _counting(scores: list[float | None]) -> list[float]:
    return [(scores[0] or 0) + row for row in range(len(scores))]


def _entries(table: Table) -> Iterator[tuple[str, float | None]]:
    if len(table.columns) <= 1:
        for row in table.rows:
            line = as_text(row.get(table.columns[0])).strip()
            if (match := _LAST_FIELD.fullmatch(line)) and (score := _score(match[2])) is not None:
                yield match[1].strip('" '), score
            else:
                yield from ((word, _pole(table.columns[0])) for word in words_of_line(line))
        return
    rows, names = table.rows, {name: name for name in table.columns}
    if not table.has_header and all(_pole(as_text(cell)) for cell in table.sample[0].values()):
        names = {name: as_text(cell) for name, cell in next(rows).items()}  # "positive,negative"
    words = word_columns(table)
    columns = _score_columns(table, words)
    for row in rows:
        parts = [s * n for name, s in columns.items() if (n := _score(row.get(name))) is not None]
        for column in words:
            yield table.text(row, column), sum(parts) if parts else _pole(names[column])


def _table(path: Path, note: Callable[[str], None]) -> Table:
    table = read_table(path, Reading(word_list=True, note=note))
    firsts = [as_text(next(iter(row.values()), "")) for row in table.sample]
    if 2 * sum(bool(re.search(r"\s[-+−]?\d+$", cell)) for cell in firsts) > len(firsts):
        # In "gut 0,5" the comma is a decimal one.
        return read_table(path, Reading(word_list=True, delimiter="none", note=note))
    return table


def _read(path: Path, note: Callable[[str], None]) -> list[tuple[str, float]]:
    entries = [
        (fold(word), score)
        for word, score in _entries(_table(path, note))
        if len(word.split()) == 1 and not is_figure(word) and plain(word) not in WORD_NAMES
    ]
    scored = [(word, score) for word, score in entries if score is not None]
    sign = _pole(path.name)
    if sign is not None and 2 * len(scored) < len(entries):  # Such as negative-words.txt.
        return [(word, sign) for word, _ in entries]
    if not entries or 2 * len(scored) < len(entries):
        raise NoScores(
            f"{path} does not say which words are good or bad. Give each word a score, or put "
            '"positive" and "negative" in the names of two lists.'
        )
    if len(scored) < len(entries):
        note(f"{path}: passed over {len(entries) - len(scored):,} words with no score")
    if sign and all(score >= 0 for _, score in scored):
        return [(word, sign * score) for word, score in scored]
    return scored


def load_scores(paths: Sequence[str] | None, note: Callable[[str], None]) -> Scores:
    """Each word's score, of which 1 is a clearly good word and -1 a clearly bad one."""
    if not paths:
        lines = BUNDLED.read_text("utf-8").splitlines()[1:]  # Its first line is the credit.
        return {word: float(score) for word, score in map(str.split, lines)}
    given = defaultdict(list)
    for path in paths:
        for word, score in _read(Path(path), note):
            given[word].append(score)
    scores = {word: fmean(each) for word, each in given.items()}
    low, high, name = min(scores.values()), max(scores.values()), ", ".join(paths)
    if low == high:
        raise NoScores(f"{name}: every word has the same score. It needs good and bad words.")
    neutral = 0 if low < 0 < high else (low + high) / 2  # Some scales run from 1 to 9.
    scores = {word: score - neutral for word, score in scores.items() if score != neutral}
    ranked, size = sorted(scores, key=scores.__getitem__), fmean(map(abs, scores.values()))
    note(
        f"lexicon: {name}, {len(scores):,} words with scores from {low:g} ({ranked[0]}) to "
        f"{high:g} ({ranked[-1]}), of which {neutral:g} is neutral"
    )
    return {word: score / size * _USUAL_STRENGTH for word, score in scores.items()}
