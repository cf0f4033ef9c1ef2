"""Runs each phase of a command: check everything, claim the folder, train, export."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from .checks.step import check_run
from .data.files import Reading
from .data.sources import splits_of
from .errors import Interrupted, check_format, ran_out_of_memory
from .models.pretrained import Pretrained
from .phases.finetune import FinetunePhase
from .phases.pairs import Pairs
from .phases.sentence import SentencePhase
from .phases.start import fill_defaults, open_model
from .phases.word import WordPhase
from .reporting.pages import write_card, write_report
from .runtime import tracking
from .runtime.backend import Backend
from .runtime.loop import Loop
from .runtime.phase import Phase
from .runtime.ranks import Ranks, restarts
from .runtime.run_folder import RunFolder
from .settings import DATA_RULES, SPECS, Settings

PHASES: dict[str, Any] = {"word": WordPhase, "sentence": SentencePhase, "finetune": FinetunePhase}
Say = Callable[[str], None]


def quiet(_: str) -> None:
    pass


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


def _check_later(settings: Settings, source: Pretrained, preset: str) -> None:
    """Bad input to a later phase must not wait for the phases before it."""
    trial = replace(settings, preset=settings.preset or preset)
    fill_defaults(trial, source)
    tracking.check_trackers(trial)
    if trial.phase == "sentence":
        Pairs(trial, source.tokenizer, quiet)
    else:
        splits_of(trial, Reading.of(trial, quiet))


def build_phase(
    settings: Settings, backend: Backend, say: Say = quiet, later: tuple[Settings, ...] = ()
) -> Phase:
    """Loads the model and the data, and fills in every setting that was left open."""
    source = open_model(settings, backend.on_gpu)
    fill_defaults(settings, source)
    described = f"{source.name}, preset: {settings.preset}" if source else settings.model
    say(f"phase: {settings.phase}, model: {described}")
    say(f"{backend.describe()}, optimizer: {settings.optimizer}")
    for each in later:
        assert source is not None
        _check_later(each, source, settings.preset)
    phase: Phase = PHASES[settings.phase](settings, source, backend, say)
    for misfit in phase.misfits:
        say(f"warning: {misfit}")
    say(
        f"steps: {phase.steps:,}, batch: {settings.batch_size:,}, lr: {settings.lr:g}, output: {settings.output}"
    )
    return phase


def _conclusion(summary: dict[str, Any], say: Say) -> None:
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


def _carry_on(
    settings: Settings, later: tuple[Settings, ...], stored: dict[str, Any], say: Say
) -> None:
    """Keeps what a stored run began with, where the default may have changed since."""
    if not settings.model:  # The default follows the device.
        settings.fill(preset=stored["settings"].get("preset"))
    for each in (settings, *later):
        each.data_rules = stored.get("data_rules", 1)
    check_format(f"The data of {settings.output}", settings.data_rules, DATA_RULES)
    if settings.data_rules < DATA_RULES:
        say(f"{settings.output} was begun by an earlier release, so it reads its data as that did")


@contextmanager
def _resume_explained(settings: Settings, say: Say) -> Iterator[None]:
    """Repeating a command that has --overwrite would remove the checkpoints, so this spells it out."""
    try:
        with _memory_explained():
            yield
    except (Interrupted, SystemExit, KeyboardInterrupt):
        say(f"to resume, run: {settings.resume_command}")
        raise


def _run(
    settings: Settings, backend: Backend, later: tuple[Settings, ...], say: Say
) -> dict[str, Any]:
    folder, ranks = RunFolder(settings.output), backend.ranks
    folders = [(folder, settings), *((RunFolder(each.output), each) for each in later)]
    overwrite = settings.overwrite and restarts() == 0  # A launcher's restart resumes.
    tracking.check_trackers(settings)
    if not overwrite and (stored := ranks.on_writer(folder.stored)):
        _carry_on(settings, later, stored, say)
    phase = build_phase(settings, backend, say, later)
    loop = Loop(phase)
    # This comes before the folder is touched, so a run that it stops has changed nothing.
    if settings.self_check == "on" or (settings.self_check == "auto" and backend.on_gpu):
        say(f"self-check: {check_run(loop)}")

    def begin() -> dict[str, Any] | None:
        named = [getattr(settings, name) for name, spec in SPECS.items() if spec.source]
        reads = [
            path
            for value in named
            for path in (value if isinstance(value, list) else [value])
            if isinstance(path, str)
        ]
        for each, its_settings in folders:
            each.claim(its_settings, reads)
        for each, _ in reversed(folders) if overwrite else ():
            each.clear()
        folder.begin(settings, phase.inputs)
        finished = folder.summary()
        if finished and (broken := folder.broken_result()):
            say(f"warning: {broken} is missing or damaged, so the model is exported again")
            return None
        return finished

    def publish() -> None:
        with folder.publishing(summary) as staged:
            phase.export(staged)
            write_card(staged / "model", settings, summary, phase.inputs)
            metrics = tracking.read_metrics(folder.path)
            write_report(staged, settings, summary, metrics, outcome.examples)

    try:
        if finished := ranks.on_writer(begin):
            say(f"{folder.path} is already finished; pass --overwrite to train it again")
            return finished
        with _resume_explained(settings, say):
            summary = {"phase": settings.phase} | loop.run()
            outcome = phase.finish()
            summary |= outcome.summary | {"misfits": phase.misfits}
            try:
                ranks.on_writer(publish)
            except OSError as error:
                raise Interrupted(f"The model was not exported: {error}.") from None
    finally:
        for each, _ in folders:
            each.release()
    say(f"done: {folder.path / 'model'} and {folder.path / 'report.html'}")
    return summary


def train(runs: list[Settings], say: Say = tracking.say) -> dict[str, Any]:
    """Each phase starts from the model of the one before it. Returns the last one's summary."""
    ranks = Ranks.join(Backend.for_command(runs[0]).device)
    say, first_model = say if ranks.writes else quiet, runs[0].model
    for number, settings in enumerate(runs):
        if number:
            settings.overwrite = False  # The first phase has cleared every folder.
            if settings.model == first_model:
                settings.model, settings.from_scratch = (
                    str(Path(runs[number - 1].output, "model")),
                    False,
                )
                settings.revision = None
                settings.fill(preset=runs[0].preset)
        backend = replace(Backend.for_command(settings), ranks=ranks)
        with _memory_explained():
            summary = _run(settings, backend, () if number else tuple(runs[1:]), say)
        _conclusion(summary, say)
    ranks.leave()
    return summary
