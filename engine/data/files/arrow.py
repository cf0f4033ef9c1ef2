"""Parquet files, and the Arrow files that `datasets` saves."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...errors import UserError, first_line
from .opening import opened, suffix


@contextmanager
def _batches(path: Path) -> Iterator[tuple[Any, Iterator[Any]]]:
    """The file's schema, and its record batches."""
    import pyarrow
    import pyarrow.parquet

    kind = "Arrow" if suffix(path) == ".arrow" else "Parquet"
    try:
        with opened(path) as file:
            if kind == "Arrow":
                stream = pyarrow.ipc.open_stream(file)
                yield stream.schema, iter(stream)
            else:
                parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20)
                yield parquet.schema_arrow, parquet.iter_batches(1024)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{path} is not a readable {kind} file: {first_line(error)}") from None


def arrow_rows(path: Path) -> Iterator[dict[str, Any]]:
    with _batches(path) as (_, batches):
        for batch in batches:
            yield from batch.to_pylist()


def class_names(path: Path) -> dict[str, list[str]]:
    """The names that `datasets` stored for each column of class numbers."""
    with _batches(path) as (schema, _):
        stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return names_in(stored.get("info", {}).get("features") or {})


def names_in(features: dict[str, Any]) -> dict[str, list[str]]:
    """`features` are those of a data set, as JSON. A column may hold lists of class numbers."""
    described = {c: f.get("feature", f) for c, f in features.items() if isinstance(f, dict)}
    return {c: f["names"] for c, f in described.items() if isinstance(f, dict) and f.get("names")}
