"""The work on the host: text to a token store, and the store to a GPU's batches."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from transformers import AutoTokenizer

from engine.data.corpus.codes import ID
from engine.data.corpus.lexicon import load_lexicon
from engine.data.corpus.prepare import write_store
from engine.data.corpus.sentences import Recipe, sentence_splitter
from engine.data.corpus.sources import Source
from engine.data.tokenizer import Tokenizer
from engine.runtime.backend import Backend

from ..measure import ENGINE, Build, Case, Runner
from ..tasks import documents_of
from ..workload import Plan, Workload, on_host


def _prepare(documents: list[str], folder: Path, _: Backend) -> Runner:
    source = Source("", None, lambda: iter(documents), False)
    work = partial(
        write_store, source, Recipe(Tokenizer.bundled(), load_lexicon(None), 8192, True), folder
    )
    tokens = work()["tokens"]
    codes = torch.from_file(str(folder / "codes.bin"), size=1000, dtype=torch.int32)
    return Runner(work, tokens, [codes & ID], warm=True)


def _stock(documents: list[str], model: Path, _: Backend) -> Runner:
    split, tokenizer = sentence_splitter(), AutoTokenizer.from_pretrained(model)

    def work() -> list[int]:
        sentences = [
            s for document in documents for s in split(document) if any(map(str.isalnum, s))
        ]
        rows = tokenizer(sentences, return_attention_mask=False, return_token_type_ids=False)
        return [token for row in rows["input_ids"] for token in row]

    ids = work()
    return Runner(work, len(ids), [ids[:1000]], warm=True)


def _distinct_documents(data: Path | None) -> list[str]:
    """Up to 4 million characters with no sentence twice. Repeats would favour the engine's cache."""
    split = sentence_splitter()
    seen: set[str] = set()
    documents, size = [], 0
    for document in documents_of(data):
        new = [sentence for sentence in dict.fromkeys(split(document)) if sentence not in seen]
        seen.update(new)
        documents.append(" ".join(new))
        if (size := size + len(document)) > 4_000_000:
            break
    return documents


def _preparation(load: Workload, name: str) -> Case:
    documents = _distinct_documents(load.options.data)
    contenders: dict[str, Build] = {
        ENGINE: partial(_prepare, documents, load.folder),
        "Punkt and a fast tokenizer, no words marked": partial(
            _stock, documents, load.model("tiny") / "model"
        ),
    }
    return Case(name, "tokens", contenders, tolerance=0)


def _builder(flags: list[str], backend: Backend) -> Runner:
    phase, steps = on_host(flags), range(200)
    phase.backend = replace(backend, device=torch.device("meta"))  # A GPU's shapes.
    return Runner(
        lambda: [phase.batch(n) for n in steps], sum(phase.batch(n).tokens for n in steps)
    )


def _batches(load: Workload, name: str) -> Case:
    flags = ["--phase=word", "--from-scratch", "--batch-size=128", *next(iter(load.texts.values()))]
    return Case(name, "tokens", {ENGINE: partial(_builder, flags)})


def plan(load: Workload) -> Plan:
    yield f"preparing distinct sentences, {next(iter(load.texts))}", partial(_preparation, load)
    yield f"masked batches of 128, {next(iter(load.texts))}", partial(_batches, load)
