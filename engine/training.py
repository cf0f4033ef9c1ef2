"""Runs each phase of a command: check everything, claim the folder, train, export."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .chaining import (
    as_begun,
    check_nothing_follows,
    control_of,
    following,
    phases_to_run,
    with_same_validation,
)
from .checks.step import check_run
from .config.default_model import Machine, with_model_chosen
from .config.settings import Say, Settings, resolve
from .config.spec import flat_values, specs_of
from .errors import Interrupted, ran_out_of_memory
from .models.pretrained import Pretrained
from .reporting.card import history_of, write_card
from .reporting.pages import write_overview, write_report
from .reporting.results import conclusion
from .runtime import tracking
from .runtime.backend import Backend
from .runtime.loop import Loop
from .runtime.phase import Phase
from .runtime.ranks import Ranks, restarts
from .runtime.run_folder import RunFolder

Summary = dict[str, Any]


def quiet(_: str) -> None:
    pass


def build_phase(
    request: Settings, backend: Backend, say: Say = quiet, later: Sequence[Settings] = ()
) -> Phase:
    """Opens the model, reads the data, resolves the settings, and builds the phase from the three."""
    bf16, vectors = backend.dtype == torch.bfloat16, torch.backends.cpu.get_cpu_capability()
    machine = Machine(backend.on_gpu, torch.get_num_threads(), bf16, vectors == "AVX2")
    if not request.start.model:  # Ranks may have different numbers of threads, so one chooses.
        request = backend.ranks.on_writer(partial(with_model_chosen, request, later, machine, say))
    source = Pretrained.starting(request.start, request.training.dropout)
    model = source.facts()
    backend = backend.for_family(source.family)
    draft = resolve(request, model)
    preset = f", preset: {draft.start.preset}" if draft.start.preset else ""
    say(f"phase: {draft.phase}, model: {source.name}{preset}, path: {source.family.path}")
    say(f"{backend.describe()}, optimizer: {draft.training.optimizer}")
    for each in later:  # Bad input to a later phase must not wait for the phases before it.
        tracking.check_trackers(each)
        resolve(each.with_defaults(preset=draft.start.preset), model).read_data(
            source.tokenizer, quiet
        )
    data, facts = draft.read_data(source.tokenizer, say)
    settings = resolve(request, model, facts)
    phase: Phase = settings.build(source, data, backend, say)
    for misfit in phase.misfits:
        say(f"warning: {misfit}")
    training = settings.training
    say(
        f"steps: {phase.steps:,}, batch: {training.batch_size:,}, lr: {training.lr:g}, output: {settings.run.output}"
    )
    return phase


@contextmanager
def _memory_explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not ran_out_of_memory(error):
            raise
        raise Interrupted(
            "The device ran out of memory. Pass --micro-batch-size N or --activation-checkpointing, "
            "which give the same result and can be added to resume, or lower --batch-size or --max-length."
        ) from None


@contextmanager
def _resume_explained(settings: Settings, say: Say) -> Iterator[None]:
    """Repeating a command that has --overwrite would remove the checkpoints, so this spells it out."""
    try:
        with _memory_explained():
            yield
    except (Interrupted, SystemExit, KeyboardInterrupt):
        say(f"to resume, run: {settings.resume_command}")
        raise


def _paths_read(settings: Settings) -> list[str]:
    specs, paths = specs_of(type(settings)), list[object]()
    for name, value in flat_values(settings).items():
        if specs[name].source:
            paths += value if isinstance(value, tuple) else [value]
    return [path for path in paths if isinstance(path, str)]


def _is_shorter(finished: Summary | None, phase: Phase) -> bool:
    return finished is not None and finished["steps"] < phase.steps


def _begin(
    phase: Phase, folders: list[tuple[RunFolder, Settings]], overwrite: bool, after: list[Settings]
) -> Summary | None:
    """Claims this phase's folder, which is the first, and later ones. A finished run has a summary."""
    folder, _ = folders[0]
    for each, settings in folders:
        each.claim(settings, _paths_read(phase.settings))
    for each, _ in reversed(folders) if overwrite else ():
        each.clear()
    finished = folder.summary()
    if longer := _is_shorter(finished, phase):
        check_nothing_follows(phase.settings, after)
    # By default a control trains for longer than its run, and stays so while that catches up.
    may_differ = longer or bool(finished and phase.settings.is_control)
    folder.begin(phase.settings, phase.inputs, other_length=may_differ)
    if finished and not longer and (broken := folder.broken_result()):
        phase.say(f"warning: {broken} is missing or damaged, so the model is exported again")
        return None
    return finished


def _train_and_export(loop: Loop, folder: RunFolder, finished_at: int | None) -> Summary:
    phase, settings = loop.phase, loop.phase.settings
    summary = {"phase": settings.phase} | loop.run(finished_at)
    outcome = phase.finish()
    summary |= outcome.summary | {"misfits": phase.misfits}

    def publish() -> None:
        with folder.publishing(summary) as staged:
            phase.export(staged)
            in_transformers = phase.source.family.in_transformers
            history = history_of(settings, phase.source.config, summary, phase.inputs)
            write_card(staged / "model", settings, summary, history, in_transformers)
            metrics = tracking.read_metrics(folder.path)
            write_report(staged, settings, summary, metrics, outcome.examples)

    try:
        phase.backend.ranks.on_writer(publish)
    except OSError as error:
        raise Interrupted(f"The model was not exported: {error}.") from None
    return summary


def _run(
    request: Settings, backend: Backend, after: list[Settings], first: bool, say: Say
) -> tuple[Settings, Summary]:
    """A command's `first` phase also checks the input and claims the folders of those `after` it."""
    folder, ranks = RunFolder(request.run.output), backend.ranks
    overwrite = request.run.overwrite and restarts() == 0  # A launcher's restart resumes.
    tracking.check_trackers(request)
    if not overwrite and (stored := ranks.on_writer(folder.stored)):
        request = as_begun(request, stored, say)
    request = with_same_validation(request)
    later = [each.changed(data_rules=request.data_rules) for each in after if first]
    phase = build_phase(request, backend, say, later)
    loop, settings = Loop(phase), phase.settings
    # This comes before the folder is touched, so a run that it stops has changed nothing.
    self_check = settings.compute.self_check
    if self_check == "on" or (self_check == "auto" and backend.on_gpu):
        say(f"self-check: {check_run(loop)}")
    folders = [(folder, settings), *((RunFolder(each.run.output), each) for each in later)]
    try:
        finished = ranks.on_writer(partial(_begin, phase, folders, overwrite, after))
        if finished and not _is_shorter(finished, phase):
            say(f"{folder.path} is already finished; pass --overwrite to train it again")
            return settings, finished
        if finished:
            say(f"carrying on from {finished['steps']:,} steps; the model is replaced at the end")
        if control := control_of(request, say):
            # The control trains first. The phase is built again after it, to hold one model at a time.
            del loop, phase
            result = _run_control(control, backend, say)
            loop = Loop(build_phase(request, backend))
            loop.phase.say, loop.phase.control = say, result
        with _resume_explained(settings, say):
            summary = _train_and_export(loop, folder, finished["steps"] if finished else None)
    finally:
        for each, _ in folders:
            each.release()
    say(f"done: {folder.path / 'model'} and {folder.path / 'report.html'}")
    return settings, summary


def _run_control(request: Settings, backend: Backend, say: Say) -> tuple[Path, Summary]:
    say("the same fine-tune without pre-training comes first, to compare with (--no-comparison)")
    gc.collect()
    settings, summary = _run(
        request, backend, [], True, lambda line: say(f"[no pre-training] {line}")
    )
    gc.collect()
    return Path(settings.run.output), summary


def train(requests: list[Settings], say: Say = tracking.say) -> Summary:
    """Runs the phases in order, and returns the last one's summary."""
    ranks = Ranks.join(Backend.for_command(requests[0].compute).device)
    say = say if ranks.writes else quiet
    requests = phases_to_run(requests, say)
    done: list[Settings] = []
    for request in requests:
        if done:
            request = following(request, requests[0].start.model, done)
        backend = replace(Backend.for_command(request.compute), ranks=ranks)
        with _memory_explained():
            settings, summary = _run(request, backend, requests[len(done) + 1 :], not done, say)
        done.append(settings)
        for line in conclusion(summary):
            say(line)
    if len(done) > 1:
        folders = [Path(each.run.output) for each in done]
        say(ranks.on_writer(lambda: write_overview(folders, summary)))
    ranks.leave()
    return summary
