"""Which columns hold the text, the aspect and the label, judged by their names and their content.

A column that the user names is taken as it is. Next comes the one that training used, and then the
one that fits. Where two fit, the user is asked.
"""

from __future__ import annotations

import csv
import io
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from ...errors import UserError
from ..files.cells import Profile, as_text
from ..files.headers import USUAL, plain
from ..files.opening import Reading
from ..files.tables import Table
from .tags import are_lists, holds_flags, several_in

_VAGUE_LABELS = ("class", "target")  # These also name a travel class, or the target of an opinion.
_LABEL_PARTS = re.compile(r"label|sentiment|polarity|rating|star|score|emotion|overall")
_ROW_NUMBER = re.compile(
    r"(?i:id|idx|index|no\.?|nr|#|row|unnamed.*|__index.*|.*[ _-]id)|.*[a-z]I[dD]"
)
_FEW_CLASSES = 12
_FEWEST_FLAGS = 3  # Two columns of yes and no are as likely to be a label and something else.


def _listed(columns: Sequence[str]) -> str:
    return ", ".join(column.strip()[:40] for column in columns[:30])


class MissingColumn(UserError):
    def __init__(self, table: Table, role: str, name: str | None = None) -> None:
        lacks = f'"{name}"' if name else f"that holds {'an' if role == 'aspect' else 'a'} {role}"
        has = "It reads as one text a line" if table.plain else f"It has: {_listed(table.columns)}"
        super().__init__(
            f"{table.name} has no column {lacks}. {has}. Pass --{role}-column with a name or a "
            "number from 0. --delimiter and --no-header change how the file is cut into columns."
        )


def _ask(table: Table, role: str, fitting: Sequence[str], hint: str = "") -> UserError:
    return UserError(
        f"{table.name} has more than one column that could be the {role}: {_listed(fitting)}. "
        f"It has: {_listed(table.columns)}. Pass --{role}-column with a name or a number from 0."
        + hint
    )


def _named(columns: Collection[str], names: Collection[str]) -> list[str]:
    return [column for column in columns if plain(column) in names]


def _asked_for(table: Table, role: str, reading: Reading) -> str | None:
    asked: str | None = getattr(reading, f"{role}_column")
    return None if asked is None else named_column(table, role, asked)


def named_column(table: Table, role: str, asked: str) -> str:
    """The column that the user means by a name or a number."""
    matches = _named(table.columns, [plain(asked)])
    if len(matches) > 1 and len(exact := [c for c in matches if c.strip() == asked]) == 1:
        matches = exact
    if len(matches) > 1:
        raise _ask(table, role, matches)
    if not matches and asked.isdecimal() and int(asked) < len(table.columns):
        return table.columns[int(asked)]
    if not matches:
        raise MissingColumn(table, role, asked)
    return matches[0]


def _remembered(columns: Collection[str], role: str, reading: Reading) -> str | None:
    matches = _named(columns, [plain(reading.remembered.get(role, "\0"))])
    return matches[0] if len(matches) == 1 else None


def _taken(table: Table, roles: Sequence[str], reading: Reading) -> list[str]:
    """The columns that the user has named for other roles."""
    names = [getattr(reading, f"{role}_column") for role in roles]
    return _named(table.columns, [plain(name) for name in names if name])


def text_column(table: Table, reading: Reading) -> str:
    """The column of prose."""
    if table.plain:
        return "text"
    if asked := _asked_for(table, "text", reading):
        return asked
    if len(table.columns) == 1 and (not table.sample or table.profiles[table.columns[0]].words):
        return table.columns[0]
    taken = _taken(table, ("label", "aspect"), reading)
    profiles = {
        name: profile
        for name, profile in table.profiles.items()
        if name not in taken and not any(isinstance(row.get(name), list) for row in table.sample)
    }
    prose = [name for name, profile in profiles.items() if profile.is_prose]
    most = max((profiles[name].words for name in prose), default=0)
    # Names, places and product titles are a few words long, beside a much longer text.
    fitting = [name for name in prose if profiles[name].words >= min(4, most / 2)]
    remembered = _remembered(profiles, "text", reading)
    if remembered and (
        remembered in fitting or (table.has_header and not profiles[remembered].is_numeric)
    ):
        return remembered
    named = _named(profiles, USUAL["text"])
    literal = [
        name for name in _named(named, ["text"]) if profiles[name].words or not profiles[name].size
    ]
    if len(sure := [name for name in named if name in fitting or name in literal]) == 1:
        return sure[0]
    # A usual name is overruled only if its column holds numbers, or classes beside a long text.
    doubtful = [
        name
        for name in named
        if not profiles[name].size
        or (profiles[name].words and not (profiles[name].is_codes and most >= 4))
    ]
    options = sure or list(dict.fromkeys(doubtful + fitting)) or named
    if not options:  # The texts are single words.
        options = [
            name
            for name, p in profiles.items()
            if p.words and not p.is_codes and not _ROW_NUMBER.fullmatch(name)
        ]
    if len(options) > 1:
        raise _ask(table, "text", options)
    if not options:
        raise MissingColumn(table, "text")
    return options[0]


def _share_in_text(table: Table, column: str, text: str) -> float:
    """The share of rows whose cell occurs in their text, or stands for the placeholder `$T$`."""
    pairs = [
        (cell[:200], as_text(row.get(text))[:20_000].casefold())
        for row in table.sample[:200]
        if (cell := as_text(row.get(column)).strip().casefold())
    ]
    found = sum(
        "$t$" in prose
        or (
            cell in prose
            and bool(re.search(rf"(?<![a-z\d]){re.escape(cell)}(?![a-z\d]{{3}})", prose))
        )
        for cell, prose in pairs
    )
    return found / max(len(pairs), 1)


def _tells_repeats_apart(table: Table, column: str, text: str) -> bool:
    """Whether some text comes in several rows, with another value in each."""
    values = defaultdict(set)
    for row in table.sample:
        values[as_text(row.get(text))].add(as_text(row.get(column)))
    return any(len(each) > 1 for each in values.values())


def aspect_column(table: Table, text: str, reading: Reading) -> str | None:
    """The column whose values occur in the text, if it is named like an aspect."""
    if reading.aspect_column == "none":
        return None
    if asked := _asked_for(table, "aspect", reading):
        return asked
    taken = [text, *_taken(table, ("label",), reading)]
    others = [name for name in table.columns if name not in taken]
    if table.has_header and (remembered := _remembered(others, "aspect", reading)):
        return remembered
    fitting = []
    for name in others:
        profile = table.profiles[name]
        if profile.is_numeric or profile.is_verdicts or not profile.size:
            continue
        share = _share_in_text(table, name, text)
        if plain(name) in ("aspect", "aspectterm"):
            # The name is explicit, and a category such as "service" need not occur in the text.
            fitting.append(name)
        elif plain(name) in ("term", "target", "entity"):
            if share >= 0.5 and profile.words <= 6 and _named(others, USUAL["label"]) != [name]:
                fitting.append(name)
            elif plain(name) == "term":
                reading.note(f'{table.name}: "{name}" is no aspect, since it is not in the texts')
        elif (
            not table.has_header
            and share >= 0.9
            and profile.words <= 4
            and ("aspect" in reading.remembered or _tells_repeats_apart(table, name, text))
        ):
            fitting.append(name)
    fitting = _named(fitting, USUAL["aspect"]) or fitting
    if len(fitting) > 1:
        raise _ask(table, "aspect", fitting, " Pass none for no aspect.")
    return fitting[0] if fitting else None


def _counts_rows(profile: Profile) -> bool:
    values = list(profile.counts)
    first = int(values[0]) if values and values[0].isdecimal() and len(values[0]) < 19 else 0
    return profile.size > 2 and values == [str(first + step) for step in range(profile.size)]


def _could_be_labels(name: str, profile: Profile) -> bool:
    if _ROW_NUMBER.fullmatch(name.strip()) or profile.is_dates or len(profile.counts) < 2:
        return False
    if profile.is_categories:
        return True
    # In a few rows, no value need repeat.
    return profile.size <= _FEW_CLASSES and profile.words <= 2 and not _counts_rows(profile)


def _holds_tags(profile: Profile) -> bool:
    cells = [cell for cell in profile.counts if len(cell) < 200]  # A longer one has been cut.
    short = profile.words <= _FEW_CLASSES and not profile.is_dates
    return short and (are_lists(cells) or bool(several_in(cells)))


def _fitting_labels(profiles: Mapping[str, Profile]) -> list[str]:
    """The likeliest columns of labels."""
    fitting = [name for name, profile in profiles.items() if _could_be_labels(name, profile)]
    vague = _named(profiles, _VAGUE_LABELS)
    clear = [name for name in _named(profiles, USUAL["label"]) if name not in vague]
    few = [name for name in fitting if len(profiles[name].counts) <= _FEW_CLASSES]
    if clear:
        options = [name for name in clear if name in fitting]
        if not options:  # It may hold one class, or measurements, and a later message says so.
            unlike = all(profiles[name].is_prose or profiles[name].is_dates for name in clear)
            options = clear + few if unlike else clear
    elif vague:
        telling = [name for name in few if profiles[name].is_verdicts or profiles[name].is_numeric]
        verdicts = [name for name in vague if profiles[name].is_verdicts]
        rivals = telling if set(vague) & set(telling) else few
        options = verdicts or list(dict.fromkeys(vague + rivals))
    else:
        like = [name for name in profiles if _LABEL_PARTS.search(plain(name))]
        verdicts = [name for name in fitting if profiles[name].is_verdicts]
        options = [name for name in fitting if name in like or name in verdicts] or fitting or like
        if not options and len(profiles) == 1 and all(p.is_codes for p in profiles.values()):
            options = [name for name in profiles if not _ROW_NUMBER.fullmatch(name.strip())]
    return options


def joined_names(columns: Sequence[str]) -> str:
    """Several columns as `--label-column` takes them: a line of CSV."""
    csv.writer(line := io.StringIO(), lineterminator="").writerow(columns)
    return line.getvalue() if len(columns) > 1 else columns[0]


def _split_names(table: Table, names: str) -> list[str]:
    if _named(table.columns, [plain(names)]) or "\n" in names:
        return [names]
    return next(csv.reader([names], skipinitialspace=True))


def asked_label_columns(table: Table, reading: Reading) -> list[str]:
    """Those that `--label-column` names, if it was given."""
    names = [] if reading.label_column is None else _split_names(table, reading.label_column)
    return [named_column(table, "label", name) for name in names]


def label_columns(table: Table, profiles: Mapping[str, Profile], reading: Reading) -> list[str]:
    """The column of labels, or a column of flags for each label.

    `profiles` has the candidates, each over all of the rows.
    """
    if reading.label_column is not None:
        return asked_label_columns(table, reading)
    names = _split_names(table, reading.remembered.get("label") or "\0")
    known = [_named(profiles, [plain(name)]) for name in names]
    if all(len(matches) == 1 for matches in known):
        first = known[0][0]
        if table.has_header or len(known) > 1 or _could_be_labels(first, profiles[first]):
            return [name for (name,) in known]
    usable = {n: p for n, p in profiles.items() if not _ROW_NUMBER.fullmatch(n.strip())}
    flags = [name for name, profile in usable.items() if holds_flags(profile)]
    # These stand in where no column looks like classes, and come first if `--problem` asks for them.
    tags = [name for name, profile in usable.items() if _holds_tags(profile)]
    numbers = [n for n, p in usable.items() if p.is_numeric and not (p.is_dates or _counts_rows(p))]
    if reading.problem == "multi-label" and not tags and len(flags) > 1:
        return flags
    wanted = {"multi-label": tags, "regression": numbers}.get(reading.problem, [])
    options = _fitting_labels({name: profiles[name] for name in wanted or profiles})
    options = options or wanted or tags or (flags if len(flags) >= _FEWEST_FLAGS else [])
    if len(options) >= _FEWEST_FLAGS and set(options) <= set(flags):
        return flags
    if len(options) > 1:
        hint = " For a column for each label, name them all with commas between."
        raise _ask(table, "label", options, hint if len(flags) > 1 else "")
    if not options:
        raise MissingColumn(table, "label")
    return options


def described(table: Table, chosen: Mapping[str, str | None]) -> str:
    """The line that tells the user which columns were chosen."""
    quoted = '"{}"' if table.has_header else "{}"
    parts = [
        f"{role} from column {quoted.format(name.strip())}" for role, name in chosen.items() if name
    ]
    return ", ".join(parts) + ("" if table.has_header else " (no header)")
