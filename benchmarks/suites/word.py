"""A word-phase step, on sentences and in the cases that leave the engine least to gain."""

from __future__ import annotations

from functools import partial

import numpy as np

from engine.data.ragged import Ragged

from .. import best_stock, layouts, ours, stock
from ..measure import ENGINE, Build, Case
from ..stock_models import Word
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


class WordSteps:
    """The engine's flags for some steps on `text`, and the same batches for stock."""

    def __init__(self, load: Workload, preset: str, text: list[str], size: int, count: int) -> None:
        flags, folder = ["--phase=word", *text, f"--batch-size={size}"], load.model(preset)
        self.flags, self.make = [*flags, f"--model={folder / 'model'}"], partial(Word, folder)
        phase = load.batches(flags)
        self.pool = [phase.masked(step) for step in range(50)]
        with ours.checking(phase):
            checked = stock.Sample(phase.masked(0))
        self.data = stock.Data(checked, [stock.Sample(batch) for batch in self.pool[:count]])
        self.flops = _flops(load, preset, Ragged.join(self.pool[:count]))


def _other_recipes(steps: WordSteps) -> dict[str, Build]:
    """These are not best stock: one takes other batches, and the other is not tuned at all."""
    checked, timed, pool = steps.data.checked, steps.data.timed, Ragged.join(steps.pool)
    alike = stock.like_lengths(pool.lengths, len(steps.pool[0]), len(timed))
    grouped = stock.Data(checked, [stock.Sample(pool.take(rows)) for rows in alike])
    # The authors' steps all have one shape, so one step stands for the mean of them.
    one = stock.Data(checked, timed[:1], sum(each.sequences.tokens for each in timed) / len(timed))
    authors, to_128 = partial(steps.make, authors=True), partial(layouts.pad, width=128)
    return {
        "batches sorted by length": partial(stock.trainer, steps.make, grouped),
        "the authors' recipe": partial(stock.trainer, authors, one, layout=to_128, tuned=False),
    }


def _case(
    load: Workload, preset: str, text: list[str], size: int, count: int, others: bool, name: str
) -> Case:
    steps = WordSteps(load, preset, text, size, count)
    contenders: dict[str, Build] = {
        ENGINE: partial(ours.trainer, steps.flags, count, WATCHED),
        **best_stock.contenders(load, steps.make, steps.data),
        **(_other_recipes(steps) if others else {}),
    }
    return Case(name, "tokens", contenders, steps.flops)


def sentence_sizes(load: Workload, preset: str) -> tuple[int, int]:
    """Sentences in a batch, and steps in a round."""
    if load.on_gpu:
        return 64 if preset == "large" else 128, 16
    return 32, 2 if load.options.quick or preset in ("base", "large") else 4


def plan(load: Workload) -> Plan:
    first_text = next(iter(load.texts.values()))
    for preset in load.presets:
        case, (size, steps) = partial(_case, load, preset), sentence_sizes(load, preset)
        for corpus, text in load.texts.items():
            yield (
                f"{preset}, {corpus}, batch {size}",
                partial(case, text, size, steps, text is first_text and preset == load.presets[0]),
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
