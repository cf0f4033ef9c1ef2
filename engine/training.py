"""Runs each phase of a command: check everything, claim the folder, train, export."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from .checks.step import check_run
from .config.settings import DATA_RULES, Say, Settings, resolve, with_model_chosen
from .config.spec import flat_values, specs_of
from .errors import Interrupted, check_format, ran_out_of_memory
from .models.pretrained import Pretrained
from .reporting.pages import write_card, write_report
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
    request = with_model_chosen(request, backend.on_gpu)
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


def _as_begun(request: Settings, stored: dict[str, Any], say: Say) -> Settings:
    """Keeps what a stored run began with, where the default may have changed since."""
    rules, output = stored.get("data_rules", 1), request.run.output
    check_format(f"The data of {output}", rules, DATA_RULES)
    if rules < DATA_RULES:
        say(f"{output} was begun by an earlier release, so it reads its data as that did")
    if not request.start.model:  # The default follows the device.
        request = request.with_defaults(preset=stored["settings"].get("preset"))
    for name, spec in specs_of(type(request)).items():
        if spec.earlier is not None:
            request = request.with_defaults(**{name: stored["settings"].get(name, spec.earlier)})
    return request.changed(data_rules=rules)


def _paths_read(settings: Settings) -> list[str]:
    specs, paths = specs_of(type(settings)), list[object]()
    for name, value in flat_values(settings).items():
        if specs[name].source:
            paths += value if isinstance(value, tuple) else [value]
    return [path for path in paths if isinstance(path, str)]


def _begin(
    phase: Phase, folders: list[tuple[RunFolder, Settings]], overwrite: bool
) -> Summary | None:
    """Claims this phase's folder, which is the first, and later ones. A finished run has a summary."""
    folder, _ = folders[0]
    for each, settings in folders:
        each.claim(settings, _paths_read(phase.settings))
    for each, _ in reversed(folders) if overwrite else ():
        each.clear()
    folder.begin(phase.settings, phase.inputs)
    finished = folder.summary()
    if finished and (broken := folder.broken_result()):
        phase.say(f"warning: {broken} is missing or damaged, so the model is exported again")
        return None
    return finished


def _train_and_export(loop: Loop, folder: RunFolder) -> Summary:
    phase, settings = loop.phase, loop.phase.settings
    summary = {"phase": settings.phase} | loop.run()
    outcome = phase.finish()
    summary |= outcome.summary | {"misfits": phase.misfits}

    def publish() -> None:
        with folder.publishing(summary) as staged:
            phase.export(staged)
            in_transformers = phase.source.family.in_transformers
            write_card(staged / "model", settings, summary, phase.inputs, in_transformers)
            metrics = tracking.read_metrics(folder.path)
            write_report(staged, settings, summary, metrics, outcome.examples)

    try:
        phase.backend.ranks.on_writer(publish)
    except OSError as error:
        raise Interrupted(f"The model was not exported: {error}.") from None
    return summary


def _run(
    request: Settings, backend: Backend, later: Sequence[Settings], say: Say
) -> tuple[Settings, Summary]:
    folder, ranks = RunFolder(request.run.output), backend.ranks
    overwrite = request.run.overwrite and restarts() == 0  # A launcher's restart resumes.
    tracking.check_trackers(request)
    if not overwrite and (stored := ranks.on_writer(folder.stored)):
        request = _as_begun(request, stored, say)
    later = [each.changed(data_rules=request.data_rules) for each in later]
    phase = build_phase(request, backend, say, later)
    loop, settings = Loop(phase), phase.settings
    # This comes before the folder is touched, so a run that it stops has changed nothing.
    self_check = settings.compute.self_check
    if self_check == "on" or (self_check == "auto" and backend.on_gpu):
        say(f"self-check: {check_run(loop)}")
    folders = [(folder, settings), *((RunFolder(each.run.output), each) for each in later)]
    try:
        if finished := ranks.on_writer(lambda: _begin(phase, folders, overwrite)):
            say(f"{folder.path} is already finished; pass --overwrite to train it again")
            return settings, finished
        with _resume_explained(settings, say):
            summary = _train_and_export(loop, folder)
    finally:
        for each, _ in folders:
            each.release()
    say(f"done: {folder.path / 'model'} and {folder.path / 'report.html'}")
    return settings, summary


def _conclusion(summary: Summary, say: Say) -> None:
    if summary.get("test_texts_in_train") and "a held-out text" not in summary["left_out"]:
        say(f"warning: {summary['test_texts_in_train']:,} test texts are also in the training data")
    for misfit in summary.get("misfits", ()):
        say(f"warning: {misfit}")
    if summary.get("one_class"):
        advice = "" if summary.get("misfits") else "; train longer or change --lr"
        say(f"warning: the model predicts one class for every text{advice}")
    for split in ("valid", "test"):
        if scores := summary.get(split):
            say(f"{split} accuracy: {scores['accuracy']:.4f}, macro-F1: {scores['macro_f1']:.4f}")


def _following(request: Settings, first_model: str | None, done: list[Settings]) -> Settings:
    """A later phase starts from the model of the one before it, unless its table names another."""
    # The first phase has cleared every folder.
    request = request.changed(overwrite=False, data_rules=done[0].data_rules)
    if request.start.model != first_model:
        return request
    model = str(Path(done[-1].run.output, "model"))
    request = request.changed(model=model, from_scratch=False, revision=None)
    return request.with_defaults(preset=done[0].start.preset)


def train(requests: list[Settings], say: Say = tracking.say) -> Summary:
    """Runs the phases in order, and returns the last one's summary."""
    ranks = Ranks.join(Backend.for_command(requests[0].compute).device)
    say = say if ranks.writes else quiet
    done: list[Settings] = []
    for request in requests:
        if done:
            request = _following(request, requests[0].start.model, done)
        backend = replace(Backend.for_command(request.compute), ranks=ranks)
        with _memory_explained():
            settings, summary = _run(request, backend, [] if done else requests[1:], say)
        done.append(settings)
        _conclusion(summary, say)
    ranks.leave()
    return summary
