"""A word-phase step, on sentences and in the cases that leave the engine least to gain."""

from __future__ import annotations

from functools import partial

import numpy as np

from engine.data.ragged import Ragged

from .. import ours, stock
from ..measure import DEFAULT_ALLOCATOR, ENGINE, Build, Case
from ..workload import Plan, Workload, forward_flops

WATCHED = "discriminator.embeddings.norm.weight"


def _flops(load: Workload, preset: str, sentences: Ragged) -> float:
    generator, discriminator = load.shape(preset, "generator"), load.shape(preset)
    chosen, lengths = int(sentences.columns["chosen"].sum()), sentences.lengths
    encoders = forward_flops(generator, lengths, chosen)
    encoders += forward_flops(discriminator, lengths, sentences.tokens)
    heads = chosen * generator.embedding * (generator.hidden + generator.vocabulary)
    heads += sentences.tokens * discriminator.hidden**2
    return 3 * (encoders + 2 * heads) / sentences.tokens


def word_case(
    load: Workload, preset: str, text: list[str], size: int, steps: int, every: bool, name: str
) -> Case:
    """`every` baseline, or tuned stock alone."""
    flags, folder = ["--phase=word", *text, f"--batch-size={size}"], load.model(preset)
    phase = load.batches(flags)
    batches = [phase.masked(step) for step in range(50 if every else steps)]
    with ours.checking(phase):
        checked = stock.pad(phase.masked(0))
    timed, make = Ragged.join(batches[:steps]), partial(stock.Word, folder)
    data = stock.Data(checked, [stock.pad(batch) for batch in batches[:steps]])
    engine = partial(ours.trainer, [*flags, f"--model={folder / 'model'}"], steps, WATCHED)
    contenders: dict[str, Build] = {
        ENGINE: engine,
        **stock.tuned(make, data, load.compiles(every and preset == load.presets[0])),
    }
    if every and not (load.on_gpu or load.options.quick):
        contenders[DEFAULT_ALLOCATOR] = contenders["tuned stock"]
    if every:
        pool = Ragged.join(batches)
        grouped = [stock.pad(pool.take(r)) for r in stock.like_lengths(pool.lengths, size, steps)]
        contenders["length-grouped stock"] = partial(
            stock.trainer, make, stock.Data(checked, grouped)
        )
        # Its steps all have one shape, so one step stands for the mean of them.
        one = stock.Data(checked, [stock.pad(batches[0], 128)], timed.tokens / steps)
        contenders["the authors' recipe"] = partial(
            stock.trainer, partial(make, True), one, tuned=False
        )
    return Case(name, "tokens", contenders, _flops(load, preset, timed))


def sentence_sizes(load: Workload, preset: str) -> tuple[int, int]:
    """Sentences in a batch, and steps in a round."""
    if load.on_gpu:
        return 64 if preset == "large" else 128, 16
    return 32, 2 if load.options.quick or preset in ("base", "large") else 4


def plan(load: Workload) -> Plan:
    first_text = next(iter(load.texts.values()))
    for preset in load.presets:
        case, (size, steps) = partial(word_case, load, preset), sentence_sizes(load, preset)
        for corpus, text in load.texts.items():
            yield (
                f"{preset}, {corpus}, batch {size}",
                partial(case, text, size, steps, text is first_text),
            )
        for length in (
            (128, 512) if preset == load.presets[0] and not load.options.quick else (128,)
        ):
            blocks = int(np.clip(size * (128 if load.on_gpu else 64) // length, 1, size))
            text = [*first_text, "--pack", f"--max-length={length}"]
            yield (
                f"{preset}, full blocks of {length}, batch {blocks}",
                partial(case, text, blocks, steps if load.on_gpu else 1, False),
            )
        if preset == load.presets[0]:
            yield f"{preset}, batch 1", partial(case, first_text, 1, 4, False)
