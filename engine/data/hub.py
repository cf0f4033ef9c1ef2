"""Hugging Face datasets, on the Hub or saved to a folder, through `datasets`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import UserError, first_line
from .files import SUFFIXES, suffix
from .tables import Row, Table, from_records


def is_hub_id(name: str) -> bool:
    path = Path(name)
    looks_local = path.exists() or suffix(path) in SUFFIXES or path.parent.is_dir()
    return not looks_local and re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", name) is not None


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or (path / "state.json").is_file()


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `datasets` passes on whatever its many back ends raise.
        raise UserError(
            f"{name} is no file here, and can't be loaded as a Hugging Face dataset "
            f"({first_line(error)}). Check the name and the network, add :CONFIG if it has "
            "several, or download it and pass the folder."
        ) from None


def revision(name: str) -> str:
    from huggingface_hub import dataset_info

    with _explained(name):
        return str(dataset_info(name.partition(":")[0], timeout=30).sha)


def dataset_table(name: str, split: str, shuffle_seed: int | None = None) -> Table:
    """Streams one split, with class numbers replaced by their names."""

    def rows() -> Iterator[Row]:
        with _explained(name):
            import datasets

            data: Any
            if is_saved_dataset(Path(name)):
                data = datasets.load_from_disk(name)
                data = data[split] if isinstance(data, dict) else data
            else:
                repository, _, config = name.partition(":")
                data = datasets.load_dataset(
                    repository, config or None, split=split, streaming=True
                )
            if shuffle_seed is not None:
                data = data.shuffle(seed=shuffle_seed)
            features = (data.features or {}).items()
            classes = {c: dict(enumerate(f.names)) for c, f in features if hasattr(f, "names")}
            for row in data:
                yield row | {column: names.get(row[column]) for column, names in classes.items()}

    return from_records(name, rows())
