"""The model to train when the user names none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .presets import PRESETS
from .settings import ModelFacts, Say, Settings, resolve

_BUDGET = 600  # seconds
_FP32_SHARE, _AVX2_SHARE = 0.45, 0.125  # Of the speed in bf16: with AVX-512, and with AVX2 alone.
_THREAD_GAIN = 0.8  # Speed grows with this power of the number of threads.


@dataclass(frozen=True)
class Machine:
    on_gpu: bool
    threads: int
    bf16: bool
    avx2_alone: bool = False


@dataclass(frozen=True)
class _Candidate:
    facts: ModelFacts
    preset: str
    rate: float  # Tokens trained a second, on two threads in bf16.
    largest_step: float  # In tokens. It keeps a run within about 5 GiB.


# The best comes first. RoBERTa stands for base size, since it fine-tunes well on few labels.
_CANDIDATES = (
    _Candidate(ModelFacts("FacebookAI/roberta-base", 768, 12, 512, 512), "base", 1_300, 3_000),
    _Candidate(ModelFacts(PRESETS["mini"].discriminator, 384, 6, 512, 512), "mini", 8_000, 25_000),
)


def _for_cpu(requests: Sequence[Settings], machine: Machine, say: Say) -> tuple[str, str]:
    """It goes by fixed speeds and not by a trial, so one machine always makes the same choice."""
    share = _AVX2_SHARE if machine.avx2_alone else 1 if machine.bf16 else _FP32_SHARE
    speed = (machine.threads / 2) ** _THREAD_GAIN * share
    surveys = [request.survey() for request in requests]
    for candidate in _CANDIDATES:
        total = largest = 0.0
        for request, data in zip(requests, surveys, strict=True):
            settings = resolve(request.changed(preset=candidate.preset), candidate.facts, data)
            work = settings.work(data, pretrained=len(requests) > 1)
            total, largest = total + work.tokens, max(largest, work.largest_step)
        if total <= _BUDGET * candidate.rate * speed and largest <= candidate.largest_step:
            name, preset = candidate.facts.name, candidate.preset
            break
    else:
        name, preset = PRESETS["tiny"].discriminator, "tiny"
    say(f"no --model was given; {name} is the best that should take under ten minutes here")
    return name, preset


def with_model_chosen(
    request: Settings, later: Sequence[Settings], machine: Machine, say: Say
) -> Settings:
    """For a request that names none. `later` are the phases that follow, whose time counts too."""
    start, own_data = request.start, any(each.has_own_data for each in (request, *later))
    if own_data and not (start.preset or start.from_scratch or start.revision or machine.on_gpu):
        model, preset = _for_cpu([request, *later], machine, say)
        return request.changed(model=model, preset=preset, model_is_default=True)
    request = request.with_defaults(preset="base" if machine.on_gpu and own_data else "tiny")
    return request if start.from_scratch else request.changed(model=request.preset.discriminator)
