"""A checkpoint's config.json, with the defaults of `transformers` for what it leaves out."""

from __future__ import annotations

from copy import deepcopy
from functools import cached_property
from typing import Any

from ..errors import UserError, first_line


class Config(dict[str, Any]):
    """Importing `transformers` takes seconds, so it is asked only for a key that is missing.

    The answer is kept, and so an export, which has all that its family reads, never needs to ask.
    """

    def __init__(self, name: str, values: dict[str, Any], dropout: float | None = None) -> None:
        """`dropout` takes the place of every rate while training, and is not exported."""
        super().__init__(values)
        self.name, self.dropout = name, dropout

    def for_transformers(self, **changes: Any) -> Any:
        from transformers import AutoConfig

        # These keys can name kernels on the Hub, which `transformers` would download and run.
        values = {k: v for k, v in (self | changes).items() if "_implementation" not in k}
        try:
            return AutoConfig.for_model(**deepcopy(values))
        except Exception as error:  # Each kind of config raises errors of its own.
            raise UserError(
                f"The config.json of {self.name} can't be read: {first_line(error)}"
            ) from None

    @cached_property
    def _complete(self) -> Any:
        return self.for_transformers()

    def __missing__(self, key: str) -> Any:
        return self.setdefault(key, getattr(self._complete, key))

    def size(self, key: str) -> int:
        if type(self[key]) is not int or self[key] < 1:
            raise UserError(f"The config.json of {self.name} gives no usable {key}.")
        return int(self[key])

    def rate(self, key: str) -> float:
        return float(self[key] if self.dropout is None else self.dropout)

    def differs_from(self, **expected: Any) -> str | None:
        """Names the first of these keys that the file gives another value."""
        others = (
            f"{k} is {self[k]}" for k, value in expected.items() if self.get(k, value) != value
        )
        return next(others, None)
