"""A checkpoint's tokenizer, kept as the two files that `transformers` saves."""

from __future__ import annotations

import hashlib
import json
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import tokenizers

from ..errors import UserError, first_line
from .files import ASSETS
from .ragged import Ragged

FILES = ("tokenizer.json", "tokenizer_config.json")


@dataclass(frozen=True)
class Tokenizer:
    definition: str  # tokenizer.json
    config: str  # tokenizer_config.json

    @classmethod
    def bundled(cls) -> Tokenizer:
        built = tokenizers.BertWordPieceTokenizer(str(ASSETS / "vocab.txt"), lowercase=True)
        config = {
            f"{name}_token": f"[{name.upper()}]" for name in ("cls", "sep", "mask", "pad", "unk")
        }
        config["tokenizer_class"] = "BertTokenizer"
        return cls(built.to_str(), json.dumps(config | {"do_lower_case": True}))

    @classmethod
    def read(cls, folder: Path) -> Tokenizer:
        try:
            read = cls(*((folder / name).read_text(encoding="utf-8") for name in FILES))
            read.special("cls")
        except Exception as error:  # `tokenizers` raises plain Exceptions.
            raise UserError(
                f"The tokenizer in {folder} can't be loaded: {first_line(error)}"
            ) from None
        return read

    @classmethod
    def convert(cls, folder: Path) -> Tokenizer:
        """Any layout that `transformers` reads. It takes seconds to import, so exports skip it."""
        from transformers import AutoTokenizer

        try:
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            with tempfile.TemporaryDirectory() as saved:
                loaded.save_pretrained(saved)
                return cls.read(Path(saved))
        except Exception as error:
            raise UserError(
                f"The tokenizer in {folder} can't be loaded: {first_line(error)}"
            ) from None

    def build(self) -> tokenizers.Tokenizer:
        built = tokenizers.Tokenizer.from_str(self.definition)
        built.no_padding()
        built.no_truncation()
        return built

    @cached_property
    def _built(self) -> tokenizers.Tokenizer:
        return self.build()

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self._built.get_vocab()

    @property
    def size(self) -> int:
        return max(self.vocabulary.values()) + 1

    def special(self, name: str) -> int:
        """The id of "cls", "sep", "mask", "pad" or "unk"."""
        found = self._built.token_to_id(json.loads(self.config).get(f"{name}_token") or "")
        if found is None:
            raise UserError(f"The model's tokenizer has no {name} token, which training needs.")
        return found

    def digest(self) -> str:
        parts = json.loads(self.definition)
        deciding = [parts[key] for key in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
        return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Tokens as text. One that starts a word starts with a space."""
        tokens = [self._built.id_to_token(int(i)) or "?" for i in ids]
        if isinstance(self._built.model, tokenizers.models.WordPiece):
            return [t[2:] if t.startswith("##") else f" {t}" for t in tokens]
        return [self._built.decode([int(i)], skip_special_tokens=False) for i in ids]

    def encode(
        self, texts: Sequence[str], aspects: Sequence[str] | None, max_length: int
    ) -> Ragged:
        """`[CLS] text [SEP]`, or `[CLS] aspect [SEP] text [SEP]`. Only the text is ever cut."""
        built = self._built
        built.enable_truncation(
            max_length, strategy="longest_first" if aspects is None else "only_second"
        )
        inputs = list(texts) if aspects is None else list(zip(aspects, texts, strict=True))
        parts = []
        for start in range(
            0, max(len(inputs), 1), 4096
        ):  # Encodings are far larger than their ids.
            try:
                encodings = built.encode_batch_fast(inputs[start : start + 4096])
            except Exception as error:
                if aspects is None or "Truncation" not in str(error):
                    raise
                raise UserError(
                    f"The aspect {max(aspects, key=len)[:60]!r} leaves no room for its text in "
                    f"{max_length} tokens. Check --aspect-column, or raise --max-length."
                ) from None
            types = {} if aspects is None else {"types": [e.type_ids for e in encodings]}
            parts.append(Ragged.of(ids=[e.ids for e in encodings], **types))
        return Ragged.join(parts)
