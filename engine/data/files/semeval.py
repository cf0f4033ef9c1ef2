"""The XML of SemEval-2014 Task 4, with one row for each aspect term."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import UserError
from .opening import whole


def semeval_rows(path: Path) -> Iterator[dict[str, Any]]:
    from defusedxml import DefusedXmlException, ElementTree

    try:
        root = ElementTree.fromstring(whole(path))
    except DefusedXmlException:
        raise UserError(
            f"{path} declares XML entities, which SemEval files do not. Remove them."
        ) from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not well-formed XML: {error}") from None
    if root.find(".//aspectTerm") is None:
        raise UserError(f"{path} has no <aspectTerm>, so it is not SemEval-2014 Task 4 XML.")
    for sentence in root.iter("sentence"):
        for term in sentence.iter("aspectTerm"):
            yield {
                "id": sentence.get("id"),
                "text": sentence.findtext("text"),
                "aspect": term.get("term"),
                "polarity": term.get("polarity"),
            }
