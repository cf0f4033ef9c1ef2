"""JSON Lines, and JSON in the layouts that pandas and other programs write."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import UserError, first_line
from .headers import roles_named
from .opening import Reading, lines, opened, suffix, whole


def json_lines(path: Path, reading: Reading) -> Iterator[Any]:
    for number, line in enumerate(lines(path, reading), 1):
        if line.strip():
            try:
                yield json.loads(line)
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"Line {number} of {path} is not JSON: {first_line(error)}"
                ) from None


def is_json_lines(path: Path) -> bool:
    """People save JSON Lines as .json, and one JSON list as .jsonl."""
    if path.exists() and not path.is_file():  # A pipe can be read only once.
        return suffix(path) != ".json"
    with opened(path) as file:
        first, rest = file.readline(2**24).strip(), file.read(4096).lstrip()
    if suffix(path) == ".json":
        return first.endswith(b"}") and rest.startswith(b"{")
    return re.match(rb"(\xef\xbb\xbf)?\[\s*\{", first[:100] + rest) is None


def json_value(path: Path, reading: Reading) -> Any:
    try:
        content = whole(path).decode(reading.encoding).removeprefix("\ufeff")
        return json.loads(content) if content.strip() else []
    except (ValueError, LookupError, RecursionError) as error:
        raise UserError(
            f"{path} is not JSON in the encoding {reading.encoding}: {first_line(error)}"
        ) from None


def _all_are(kind: type, values: Any) -> bool:
    return bool(values) and all(isinstance(value, kind) for value in values)


def _by_column(columns: dict[str, dict[Any, Any]]) -> list[Any]:
    keys = dict.fromkeys(key for column in columns.values() for key in column)
    return [{name: column.get(key) for name, column in columns.items()} for key in keys]


def _rows_of_object(value: dict[str, Any], path: Path, reading: Reading) -> list[Any]:
    parts = list(value.values())
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [value["columns"], *value["data"]]  # pandas' orient="split"
    if _all_are(dict, parts):
        inner_are_names = roles_named(list(parts[0])[:1000], reading)
        numbered = all(key.lstrip("-").isdecimal() for key in parts[0])
        if numbered or (roles_named(list(value)[:1000], reading) and not inner_are_names):
            return _by_column(value)  # pandas' default
        return parts if inner_are_names else [{"key": key} | row for key, row in value.items()]
    tables = [part for part in parts if isinstance(part, list) and _all_are(dict, part)]
    if len(tables) > 1:
        raise UserError(f"{path} holds more than one list of records. Save each as a file.")
    if tables and not any(
        isinstance(value[key], str) for key in value if roles_named([key], reading)
    ):
        return tables[0]  # Records under a key such as "data", beside details about the export.
    if _all_are(list, parts):
        if roles_named(value, reading) or (
            len(set(map(len, parts))) == 1 and not reading.word_list
        ):
            if len(set(map(len, parts))) > 1:
                raise UserError(f"{path} holds a list for each column, but their lengths differ.")
            return _by_column({name: dict(enumerate(column)) for name, column in value.items()})
        return [{"key": key, "value": item} for key, items in value.items() for item in items]
    if any(isinstance(value[key], str) for key in value if roles_named([key], reading)):
        return [value]
    return [{"key": key, "value": item} for key, item in value.items()]


def json_rows(path: Path, reading: Reading) -> Iterator[Any]:
    """Each row, as an object, a list of cells or a text."""
    if is_json_lines(path):
        return json_lines(path, reading)
    value = json_value(path, reading)
    if isinstance(value, dict):
        return iter(_rows_of_object(value, path, reading))
    return iter(value if isinstance(value, list) else [value])
