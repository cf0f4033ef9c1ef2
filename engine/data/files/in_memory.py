"""Writes a DataFrame, a `datasets` object or a list to a file, so that it is read as any file is."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from ...errors import UserError, first_line

_ROLES = {2: ("text", "label"), 3: ("text", "aspect", "label")}
_FORMS = "a path, a DataFrame, a Dataset, or a list of texts, dicts or (text, label) pairs"


def _plain(value: Any) -> Any:
    """What JSON has no form for: NumPy's and PyTorch's values, sets, and pandas' missing values."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return None if type(value).__name__ in ("NAType", "NaTType") else str(value)


def _record(name: str, index: int, item: Any) -> Any:
    if isinstance(item, Mapping):
        return {str(column): cell for column, cell in item.items()}
    if hasattr(item, "_asdict"):
        return item._asdict()
    item = item.tolist() if hasattr(item, "tolist") else item
    if isinstance(item, tuple | list) and len(item) in _ROLES:
        return dict(zip(_ROLES[len(item)], item, strict=True))
    is_blank = (
        item is None
        or type(item).__name__ == "NAType"
        or (isinstance(item, float) and item != item)
    )
    if name == "data" and (is_blank or isinstance(item, str)):
        return {"text": None if is_blank else item}
    wanted = "a text or a dict" if name == "data" else "a (text, label) pair or a dict"
    raise UserError(
        f"{name}[{index}] is of type {type(item).__name__}. Each item must be {wanted}."
    )


def _by_rows(name: str, columns: Mapping[Any, Any]) -> Iterator[dict[Any, Any]]:
    sizes = {
        -1 if isinstance(c, str) or not hasattr(c, "__len__") else len(c) for c in columns.values()
    }
    if len(sizes) > 1 or -1 in sizes:
        raise UserError(f"{name} is a dict, so its values must be columns of one length.")
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _rows(name: str, data: Any) -> Iterable[Any]:
    if hasattr(data, "columns") and hasattr(data, "items"):  # pandas
        if len(set(map(str, data.columns))) < len(data.columns):
            raise UserError(f"{name} has two columns of one name. Rename or drop one.")
        return _by_rows(name, dict(data.items()))
    if isinstance(data, Mapping):
        return _by_rows(name, data)
    if hasattr(data, "columns"):
        raise UserError(f"{name} is a table of another library. Pass {name}.to_pandas().")
    if isinstance(data, bytes | set | frozenset) or not isinstance(data, Iterable):
        raise UserError(f"{name} is of type {type(data).__name__}. It must be {_FORMS}.")
    return data


def _is_dataset(data: Any) -> bool:
    return hasattr(data, "features") and hasattr(data, "to_parquet") and not hasattr(data, "items")


def _write_dataset(name: str, data: Any, path: Path) -> None:
    """Parquet keeps the names of its classes."""
    import pyarrow.parquet

    try:
        data = data if data.features else data._resolve_features()
        with pyarrow.parquet.ParquetWriter(path, schema := data.features.arrow_schema) as writer:
            for table in data.with_format("arrow").iter(1024):
                writer.write_table(table.select(schema.names).cast(schema))
    except pyarrow.ArrowException as error:
        raise UserError(f"{name} can't be read: {first_line(error)}") from None


def as_path(name: str, data: Any, folder: Path) -> str | PathLike[str]:
    """`name` is the argument that `data` was given as. A path stays as it is."""
    if isinstance(data, str | PathLike):
        return data
    if _is_dataset(data):
        _write_dataset(name, data, path := folder / f"{name}.parquet")
    elif isinstance(data, Mapping) and data and all(map(_is_dataset, data.values())):
        (path := folder / name).mkdir()  # A `DatasetDict` is a folder of splits.
        for split, part in data.items():
            _write_dataset(name, part, path / f"{Path(str(split)).name}.parquet")
    else:
        with (path := folder / f"{name}.jsonl").open("w", encoding="ascii") as file:
            for index, item in enumerate(_rows(name, data)):
                file.write(json.dumps(_record(name, index, item), default=_plain) + "\n")
        if not path.stat().st_size:
            raise UserError(f"{name} is empty.")
    return path
