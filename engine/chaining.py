"""What a phase takes over from its own stored run, and from the phases before it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .config.settings import DATA_RULES, Say, Settings
from .config.spec import specs_of
from .errors import UserError, check_format
from .runtime.lineage import earlier_runs
from .runtime.run_folder import CONTROL, RunFolder

_RULES_WITH_POLARITY = 4  # The data rules of the release that added that phase to `--phase all`.


def as_begun(request: Settings, stored: dict[str, Any], say: Say) -> Settings:
    """Keeps what a stored run began with, where the default may have changed since."""
    rules, output, before = stored.get("data_rules", 1), request.run.output, stored["settings"]
    check_format(f"The data of {output}", rules, DATA_RULES)
    if rules < DATA_RULES:
        say(f"{output} was begun by an earlier release, so it reads its data as that did")
        request = request.with_defaults(**{n: before.get(n) for n in ("epochs", "lr")})
    if not request.start.model:  # The default follows the device.
        request = request.with_defaults(preset=before.get("preset"), model=stored.get("model"))
    for name, spec in specs_of(type(request)).items():
        if spec.earlier is not None or spec.kept:
            request = request.with_defaults(**{name: before.get(name, spec.earlier)})
    return request.changed(data_rules=rules)


def phases_to_run(requests: list[Settings], say: Say) -> list[Settings]:
    """`--phase all` leaves out a phase that has nothing to learn from, or that its run began without."""
    first, kept = requests[0], []
    stored = {} if first.run.overwrite else RunFolder(first.run.output).stored()
    older = stored and stored.get("data_rules", 1) < _RULES_WITH_POLARITY
    for request in requests:
        reason = request.reason_to_skip() if request.optional else None
        if request.optional and older and request.phase == "polarity":
            reason = "The run began before there was one."
        if reason:
            say(f"the {request.phase} phase is left out. {reason}")
        else:
            kept.append(request)
    return kept


def check_nothing_follows(request: Settings, later: list[Settings]) -> None:
    """For a phase that is about to carry on. A later run can't be resumed from another model."""
    for each in later:
        if RunFolder(each.run.output).stored():
            raise UserError(
                f"The run in {each.run.output} began with the model of {request.run.output}, so "
                "that can't be trained further here. Move the later phases' folders away first."
            )


def following(request: Settings, first_model: str | None, done: list[Settings]) -> Settings:
    """A later phase starts from the model of the one before it, unless its table names another."""
    # The first phase has cleared every folder.
    request = request.changed(overwrite=False, data_rules=done[0].data_rules)
    if request.start.model != first_model:
        return request
    model = str(Path(done[-1].run.output, "model"))
    request = request.changed(model=model, from_scratch=False, revision=None)
    return request.with_defaults(preset=done[0].start.preset)


def with_same_validation(request: Settings) -> Settings:
    """If pre-training kept only a tenth of the labelled rows out, the others can't be scored."""
    runs = earlier_runs(request.start.model)
    fixed = any(run.record["settings"].get("folds") == 0 for run in runs)
    return request.changed(folds=0) if fixed and request.labelled.folds > 1 else request


def control_of(request: Settings, say: Say) -> Settings | None:
    """The same run from the model that pre-training began with, if the phase asks for that."""
    if not request.wants_control or not (runs := earlier_runs(request.start.model)):
        return None
    try:
        for run in runs:
            run.check_start()
    except UserError as error:
        say(f"warning: there is no comparison with the model before pre-training. {error}")
        return None
    start = runs[0].start
    return request.changed(
        preset=start.preset if start.from_scratch else request.start.preset,
        model=start.model,
        revision=start.revision,
        from_scratch=start.from_scratch,
        output=str(Path(request.run.output, CONTROL)),
        overwrite=False,
        report_to=None,
        profile=False,
        is_control=True,
        no_calibration=True,  # Its run calibrates whichever of the two models it delivers.
    )
