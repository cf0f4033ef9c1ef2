"""A checkpoint's tokenizer, kept as the two files that `transformers` saves."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import tokenizers

from ..batching import batched_by_size
from ..checksums import sha256_of
from ..errors import UserError, first_line
from .files.opening import ASSETS
from .ragged import Ragged

FILES = ("tokenizer.json", "tokenizer_config.json")
_INPUTS = ["input_ids", "attention_mask"]
_ROLES = ("cls", "sep", "mask", "pad", "unk")
_PROBE = "It isn't  a so-so film: 12 naïve stars\tout of 1,000 (or 好 看) 😀 !"
LONE_SPACE = re.compile(r"(?<=\S) (?=\S)")
# SentencePiece spells a space as ▁, and byte-level BPE as Ġ.
_SPACE_INSIDE = re.compile("[^ ▁ĠĊĉč][ ▁Ġ][^ ▁ĠĊĉč]")
# A long text is tokenised only as far as is needed. Cutting it may change the tokens of its last
# word, so this many more than are kept must be found.
_SPARE_TOKENS = 128
_CHARACTERS_A_TOKEN = 6
_BATCH = 2**19  # characters. Encodings are far larger than their ids.


@dataclass
class Encoded(Ragged):
    cut: int = 0  # How many texts were longer than the limit.


@dataclass(frozen=True)
class Tokenizer:
    definition: str  # tokenizer.json
    config: str  # tokenizer_config.json

    def __reduce__(self) -> tuple[type[Tokenizer], tuple[str, str]]:
        """A worker builds its own tokenizers, since a pickled one loses `encode_special_tokens`."""
        return Tokenizer, (self.definition, self.config)

    @classmethod
    def bundled(cls) -> Tokenizer:
        built = tokenizers.BertWordPieceTokenizer(str(ASSETS / "vocab.txt"), lowercase=True)
        config = {f"{name}_token": f"[{name.upper()}]" for name in _ROLES}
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
        except Exception as error:
            raise UserError(
                f"The tokenizer in {folder} can't be loaded: {first_line(error)}"
            ) from None
        if not hasattr(loaded, "backend_tokenizer"):
            raise UserError(
                f"The tokenizer in {folder} is a {type(loaded).__name__}, a slow tokenizer that is "
                "written in Python. The engine needs a fast one, from the `tokenizers` library. "
                "Choose a model that has one."
            )
        with tempfile.TemporaryDirectory() as saved:
            loaded.save_pretrained(saved)
            return cls.read(Path(saved))

    def portable_config(self, token_types: bool) -> dict[str, Any]:
        """tokenizer_config.json in the words that versions 4 and 5 of `transformers` both know.

        `token_types` is whether the model reads them.
        """
        local = ("is_local", "local_files_only", "name_or_path", "tokenizer_file")
        config = {key: value for key, value in json.loads(self.config).items() if key not in local}
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        if config.get("tokenizer_class") == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
            if token_types:
                config.setdefault("model_input_names", [*_INPUTS, "token_type_ids"])
        if not token_types:  # The two versions differ in which tokenizers give them by default.
            config.setdefault("model_input_names", _INPUTS)
        return config

    def build(self) -> tokenizers.Tokenizer:
        built = tokenizers.Tokenizer.from_str(self.definition)
        built.no_padding()
        built.no_truncation()
        return built

    @cached_property
    def for_corpus(self) -> tokenizers.Tokenizer:
        """It knows added tokens such as `<user>`, but `[MASK]` or `[SEP]` in a text is just text."""
        definition = json.loads(self.definition)
        structural = {self._token(role) for role in _ROLES} - {self._token("unk")}
        for token in definition["added_tokens"]:
            token["special"] = token["content"] in structural
        built = Tokenizer(json.dumps(definition), self.config).build()
        built.encode_special_tokens = True
        return built

    @cached_property
    def splits_at_spaces(self) -> bool:
        """Whether a text's ids are those of its words, each tokenised alone after a space."""
        built = self.for_corpus
        added = [token.content for token in built.get_added_tokens_decoder().values()]
        spaced = _SPACE_INSIDE.search("Ċ".join(built.get_vocab()))  # No match reaches across "Ċ".
        for text in [_PROBE, *(f"{token} and {token} too" for token in added)]:
            first, *rest = LONE_SPACE.split(text)
            whole, *words = (
                built.encode(part, add_special_tokens=False).ids
                for part in (text, first, *(f" {word}" for word in rest))
            )
            if whole != list(chain(*words)):
                return False
        return not spaced

    @cached_property
    def _built(self) -> tokenizers.Tokenizer:
        return self.build()

    @cached_property
    def finds_words(self) -> bool:
        """Whether it parts words from punctuation before it cuts them up. SentencePiece does not."""
        words = self._built.encode("good, bad", add_special_tokens=False).word_ids
        return len(set(words)) >= 3

    @cached_property
    def cls_last(self) -> bool:
        """Whether a text ends with `[SEP] [CLS]`, as XLNet's does, and has nothing before it."""
        closing = [self._built.token_to_id(self._token(role)) for role in ("sep", "cls")]
        return self._built.encode("").ids == closing and closing[0] != closing[1]

    @property
    def framing(self) -> tuple[list[int], list[int]]:
        """The special ids before a text, and those after it."""
        cls, sep = self.special("cls"), self.special("sep")
        return ([], [sep, cls]) if self.cls_last else ([cls], [sep])

    def unframed[T](self, tokens: Sequence[T]) -> Sequence[T]:
        """A sequence without its special tokens."""
        return tokens[:-2] if self.cls_last else tokens[1:-1]

    @cached_property
    def _pair(self) -> list[tuple[int | None, int, int]]:
        """A pair of one-token texts. Each token has the number of its text, its id and its type."""
        pair = self._built.encode(self._token("mask"), self._token("mask"))
        return list(zip(pair.sequence_ids, pair.ids, pair.type_ids, strict=True))

    def framed_pair(
        self, aspect: Sequence[int], text: Sequence[int], max_length: int
    ) -> tuple[list[int], list[int]]:
        """The ids and the types of an aspect with its text, arranged as `encode` does."""
        room = max(max_length - (len(self._pair) - 2), 0)
        aspect = aspect[: room // 2]
        parts = aspect, text[: room - len(aspect)]
        tokens = [
            (each, kind)
            for part, special, kind in self._pair
            for each in ([special] if part is None else parts[part])
        ]
        return [each for each, _ in tokens], [kind for _, kind in tokens]

    @property
    def last_type(self) -> int:
        """The token type of a single text's last token."""
        return int([0, *self._built.encode("").type_ids][-1])

    def gives_types(self) -> bool:
        """Whether `transformers` would hand token types to the model."""
        from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

        config = json.loads(self.config)
        kind = tokenizer_class_from_name(config.get("tokenizer_class") or "")
        names = config.get("model_input_names") or getattr(kind, "model_input_names", ())
        return "token_type_ids" in names

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self._built.get_vocab()

    @property
    def size(self) -> int:
        return max(self.vocabulary.values()) + 1

    @property
    def max_length(self) -> int | None:
        """The length to which `transformers` cuts a text, if the tokenizer states one."""
        length = json.loads(self.config).get("model_max_length")
        return int(length) if isinstance(length, int | float) and 4 <= length < 2**31 else None

    def _token(self, role: str) -> str:
        token = json.loads(self.config).get(f"{role}_token") or ""
        return str(token["content"] if isinstance(token, dict) else token)

    def count_unknown(self, texts: Ragged) -> tuple[int, int]:
        """How many of the texts' own tokens are outside the vocabulary, and how many there are."""
        unknown = texts.columns["ids"] == self._built.token_to_id(self._token("unk"))
        return int(unknown.sum()), texts.tokens - 2 * len(texts)

    def special(self, name: str) -> int:
        """The id of "cls", "sep", "mask", "pad" or "unk"."""
        found = self._built.token_to_id(self._token(name))
        if found is None:
            raise UserError(f"The model's tokenizer has no {name} token, which training needs.")
        return found

    def digest(self) -> str:
        parts = json.loads(self.definition)
        deciding = [parts[key] for key in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
        return sha256_of([json.dumps(deciding, sort_keys=True).encode()])

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Tokens as text. One that starts a word starts with a space."""
        tokens = [self._built.id_to_token(int(i)) or "?" for i in ids]
        if isinstance(self._built.model, tokenizers.models.WordPiece):
            return [t[2:] if t.startswith("##") else f" {t}" for t in tokens]
        if not self.finds_words:  # Its decoder would drop the space before a lone token.
            return [token.replace("▁", " ") for token in tokens]
        return [self._built.decode([int(i)], skip_special_tokens=False) for i in ids]

    def _encode_starts(
        self, texts: Sequence[str], aspects: Sequence[str] | None, size: int, needed: int
    ) -> list[Any]:
        """Encodings of the first `size` characters of each text, or of enough for `needed` tokens."""
        starts = [text[:size] for text in texts]
        inputs = starts if aspects is None else list(zip(aspects, starts, strict=True))
        encodings: list[Any] = self._built.encode_batch_fast(inputs)
        for row, text in enumerate(texts):
            if len(text) > size and len(encodings[row]) < needed:
                aspect = None if aspects is None else [aspects[row]]
                (encodings[row],) = self._encode_starts([text], aspect, 4 * size, needed)
        return encodings

    def encode(
        self, texts: Sequence[str], aspects: Sequence[str] | None, max_length: int
    ) -> Encoded:
        """`[CLS] text [SEP]`, or `[CLS] aspect [SEP] text [SEP]`. Only the text is ever cut."""
        needed = max_length + _SPARE_TOKENS
        size = _CHARACTERS_A_TOKEN * needed
        parts, cut, closing = [], 0, 2 if self.cls_last else 1
        for rows in batched_by_size(
            range(len(texts)), lambda n: min(len(texts[n]), size) + 64, _BATCH
        ):
            terms = None if aspects is None else [aspects[n] for n in rows]
            encodings = self._encode_starts([texts[n] for n in rows], terms, size, needed)
            columns = {"ids": [encoding.ids for encoding in encodings]}
            if terms is not None:
                columns["types"] = [encoding.type_ids for encoding in encodings]
            for row in (row for row, ids in enumerate(columns["ids"]) if len(ids) > max_length):
                if (
                    terms is not None
                    and 1 not in encodings[row].sequence_ids[: max_length - closing]
                ):
                    raise UserError(
                        f"The aspect {terms[row][:60]!r} leaves no room for its text in "
                        f"{max_length} tokens. Check --aspect-column, or raise --max-length."
                    )
                cut += 1
                for column in columns.values():
                    del column[row][max_length - closing : -closing]  # The closing tokens stay.
            parts.append(Ragged.of(**columns))
        joined = Ragged.join(parts)
        return Encoded(joined.lengths, joined.columns, cut)
