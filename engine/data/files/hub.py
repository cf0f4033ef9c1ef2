"""Hugging Face datasets on the Hub, through `datasets`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...errors import UserError, first_line
from .arrow import names_in
from .opening import SUFFIXES, suffix
from .tables import Row, Table, from_records

MOST_SHARDS = 32  # A sample reads at most this many of a data set's files.


def is_hub_id(name: str) -> bool:
    path = Path(name)
    looks_local = path.exists() or suffix(path) in (*SUFFIXES, ".zip") or path.parent.is_dir()
    return not looks_local and re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", name) is not None


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError:
        raise
    except Exception as error:  # `datasets` passes on whatever its many back ends raise.
        if "gated" in f"{type(error).__name__} {error}".lower():
            raise UserError(
                f"{name} is a gated dataset. Accept its terms on the Hub, then run `hf auth login` "
                "or set HF_TOKEN."
            ) from None
        raise UserError(
            f"{name} is no file here, and can't be loaded as a Hugging Face dataset "
            f"({first_line(error)}). Check the name and the network, add :CONFIG if it has "
            "several, or download it and pass the folder."
        ) from None


def revision(name: str) -> str:
    from huggingface_hub import dataset_info

    with _explained(name):
        return str(dataset_info(name.partition(":")[0], timeout=30).sha)


def dataset_table(
    name: str, split: str, streaming: bool = True, arrange: Callable[[Any], Any] = lambda data: data
) -> Table:
    """One split. `arrange` may reorder the `datasets` object, or take a part of it."""
    with _explained(name):
        import datasets

        repository, _, config = name.partition(":")
        data = arrange(
            datasets.load_dataset(repository, config or None, split=split, streaming=streaming)
        )

    def rows() -> Iterator[Row]:
        with _explained(name):
            yield from data

    return from_records(name, rows(), names_in(data.features.to_dict() if data.features else {}))


def task_table(name: str, split: str) -> Table:
    """`datasets` keeps what it downloads, so a run can resume with no network."""
    return dataset_table(name, split, streaming=False)


def spread_table(name: str, note: Callable[[str], None]) -> Table:
    """The training split, or of one with very many files, evenly spaced ones."""

    def some_shards(data: Any) -> Any:
        if data.num_shards <= MOST_SHARDS:
            return data
        every = -(-data.num_shards // MOST_SHARDS)
        note(f"{name}: sampling from one in {every:,} of its {data.num_shards:,} files")
        return data.shard(every, 0, contiguous=False)

    return dataset_table(name, "train", arrange=some_shards)
