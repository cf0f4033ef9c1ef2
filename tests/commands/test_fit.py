"""`engine.fit`, and the notebook that shows it."""

import csv
import gc
import inspect
import json
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import get_type_hints

import datasets
import numpy as np
import pandas as pd
import pytest
import torch

import engine
from engine.config.arguments import SPECS
from engine.runtime.loop import Loop
from engine.runtime.phase import Phase

from ..support import ROOT, run, summary, weights

QUICK = {"steps": 3, "batch_size": 8, "device": "cpu", "folds": 0}


@pytest.fixture
def frame(reviews):
    return pd.read_csv(reviews, sep="\t")


@pytest.fixture
def fit(models, frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda **options: engine.fit(
        **QUICK | {"train": frame, "model": models / "bert"} | options
    )


def test_every_flag_is_a_keyword_with_its_choices():
    parameters = inspect.signature(engine.fit).parameters
    assert parameters.keys() == {*SPECS, "config"}
    assert all(each.default is None for each in parameters.values())
    hints = get_type_hints(engine.fit, localns={"Model": object})
    for name, spec in SPECS.items():
        assert all(repr(choice) in str(hints[name]) for choice in spec.choices), name


def test_every_kind_of_data_gives_the_commands_weights(fit, frame, models, reviews, tmp_path):
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in QUICK.items())
    run(f"--phase finetune --model {models}/bert --train {reviews} {flags}", tmp_path / "command")
    dataset = datasets.Dataset.from_pandas(frame[::-1], preserve_index=False)
    dataset = (
        dataset.class_encode_column("label").select(range(len(frame))[::-1]).with_format("torch")
    )
    gaps = pd.concat([frame, pd.DataFrame({"text": ["No label", None], "label": pd.NA})])
    kinds = [
        reviews,
        gaps.astype({"label": "category"}),
        dataset,
        datasets.DatasetDict(train=dataset),
        frame.to_dict("records"),
        frame.to_dict("list"),
        zip(frame.text.to_numpy(), frame.label, strict=True),
    ]
    for number, train in enumerate(kinds, 1):
        model = fit(train=train, steps=np.int64(3))
        assert torch.equal(
            weights(folder := Path(f"runs/fit-{number}")), weights(tmp_path / "command")
        )
    assert model.summary == summary(folder) and model.predict("fine")[0]["label"] in model.labels


def test_unlabelled_data_is_pretrained_on_first(fit, frame, tmp_path):
    config = {phase: {"steps": 2, "batch_size": 4} for phase in ("word", "polarity", "finetune")}
    config["sentence"] = {"steps": 0, "inbatch_steps": 1, "batch_size": 4}
    model = fit(data=frame.text, config=config, output=tmp_path / "a", steps=None, batch_size=None)
    assert "pretraining" in model.summary
    assert {path.name for path in (tmp_path / "a").iterdir()} == {*config, "report.html"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": None}, "`train` is missing"),
        ({"train": ["a text", "another"]}, r"train\[0\] is of type str.*pair"),
        ({"train": []}, "train is empty"),
        ({"train": 3}, "train is of type int. It must be a path"),
        ({"train": {"text": ["a"], "label": []}}, "columns of one length"),
        ({"train": "missing.csv"}, "missing.csv"),
        ({"lr": "fast"}, "`lr` is 'fast'. It must be a number"),
        ({"epochs": 2}, "`steps` and `epochs` both"),
        ({"problem": "ranking"}, "`problem` is 'ranking'. Choose from"),
        ({"select_by": "mae"}, 'select_by="mae" does not measure a single-label'),
        ({"label_column": "stars"}, '^`train` has no column "stars".*Pass `label_column`'),
        ({"p_w": 0.2}, 'is for phase="word"'),
        ({"data": ["a text"]}, "differs by phase.*`config`"),
        ({"config": {"finetune": {"stepz": 1}}}, "Did you mean steps"),
        ({"device": "tpu"}, "`device` is tpu"),
    ],
)
def test_a_bad_argument_is_named_before_any_work(options, message, fit, tmp_path):
    with pytest.raises(ValueError, match=message) as raised:
        fit(**options)
    assert isinstance(raised.value, engine.UserError) and not list(tmp_path.iterdir())


def test_it_leaves_the_process_as_it_was(fit, monkeypatch, tmp_path):
    def state():
        handlers = [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        modes = torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_num_threads()
        return handlers, generators, modes, dict(os.environ), csv.field_size_limit()

    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    fit(kernels="reference", output="usual")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            before = state()
            fit(kernels="reference", output="odd")
            assert state() == before
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(weights(Path("usual")), weights(Path("odd")))
    assert not list(scratch.glob("sentiwsp*"))
    assert not any(
        issubclass(type(each), Loop | Phase) and "odd" in str(vars(each))
        for each in gc.get_objects()
    )


def test_an_interrupt_is_raised_and_the_same_call_resumes(fit, monkeypatch, capsys):
    step = Loop.step

    def interrupted(self, at):
        signal.raise_signal(signal.SIGINT)
        return step(self, at)

    fit(output="whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "step", interrupted)
        fit()
    assert "output='runs/fit-1'" in capsys.readouterr().out
    fit(output="runs/fit-1")
    assert "resuming from step 1" in capsys.readouterr().out
    assert torch.equal(weights(Path("whole")), weights(Path("runs/fit-1")))


def test_the_notebook_runs_with_a_progress_bar(models, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    cells = json.loads((ROOT / "examples/csv_to_explanations.ipynb").read_bytes())["cells"]
    names = {}
    for number, cell in enumerate(each for each in cells if each["cell_type"] == "code"):
        exec("".join(cell["source"]), names)
        if number == 0:
            names["options"] = QUICK | {"model": models / "bert"}
    assert "finetune:   0%" in capsys.readouterr().err
    assert [" ".join(word for word, _ in words) for words in names["explanations"]] == names[
        "texts"
    ]
