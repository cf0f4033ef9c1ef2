"""Ways to run the engine from a test."""

import json
import multiprocessing
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from engine.config.arguments import parse
from engine.data.corpus.sources import find_source
from engine.data.files.opening import Reading
from engine.data.rules import RULES
from engine.errors import run_command
from engine.phases import PHASES
from engine.runtime.backend import Backend
from engine.runtime.loop import Loop
from engine.training import build_phase, train

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests/cases"  # Small files that are easy to misread.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support", "benchmarks.stock", "benchmarks.ours"])


def run(flags, output):
    """Trains in this process, and returns what the run said."""
    said = []
    train(parse([*shlex.split(flags), f"--output={output}"]), said.append)
    return "\n".join(said)


def loop_of(flags, backend=None):
    (settings,) = parse(shlex.split(flags))
    return Loop(build_phase(settings, backend or Backend.for_command(settings.compute)))


def gradients(loop, step=0, comparable=False):
    """The loss and the flat gradient of one step, with no update."""
    loop.optimizer.grads.zero_()
    loop.phase.before(step)
    batch = (loop.phase.comparable_batch if comparable else loop.phase.batch)(step)
    return loop.phase.train(batch)[0], loop.optimizer.grads.clone()


def stop_before(monkeypatch, number):
    step = Loop.step

    def interrupted(self, at):
        if at == number:
            monkeypatch.setattr(Loop, "step", step)
            raise KeyboardInterrupt
        return step(self, at)

    monkeypatch.setattr(Loop, "step", interrupted)
    return pytest.raises(KeyboardInterrupt)


def _command(flags, output, environment, prepare):
    os.environ.update(environment)
    with open(f"{output}.log", "a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    if prepare:
        prepare()
    run_command(lambda: train(parse([*shlex.split(flags), f"--output={output}"])))


def start(flags, output, prepare=None, **environment):
    """Trains in a new process that has torch loaded. Its output goes to `output`.log."""
    environment = {"SENTIWSP_CACHE": os.environ["SENTIWSP_CACHE"]} | environment
    process = FORKS.Process(target=_command, args=(flags, output, environment, prepare))
    process.start()
    return process


def status(process):
    process.join(120)
    process.kill()
    return process.exitcode


def python(*arguments, check=True, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=400, **{"cwd": ROOT} | options
    )
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return done


def weights(run_folder):
    stored = load_file(run_folder / "model/model.safetensors")
    return torch.cat([stored[name].flatten() for name in sorted(stored)])


def metrics(run_folder):
    return [json.loads(line) for line in (run_folder / "metrics.jsonl").read_text().splitlines()]


def summary(run_folder):
    return json.loads((run_folder / "summary.json").read_text())


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_close(actual, expected, tolerance=1e-4):
    actual, expected = (torch.as_tensor(x).detach().cpu().double() for x in (actual, expected))
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= tolerance * expected.norm() + 1e-6


def request_for(phase="word", **values):
    """A phase's settings by their flat names, with no checks and no defaults filled in."""
    return PHASES[phase]().changed(**values)


def splits_of(note=print, **values):
    request = request_for(**{"folds": 0} | values)
    load = RULES[request.data_rules].load_splits
    return load(request.labelled, Reading.of(request.files, note))


def documents_of(request):
    return list(find_source(request.corpus_request(), str).documents())
