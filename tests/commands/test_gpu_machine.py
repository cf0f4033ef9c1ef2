"""What a GPU machine meets first: the install, a bare checkout, and `make gpu-check`."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest

from benchmarks.options import parse_options
from engine.config.arguments import parse
from scripts import gpu_check
from scripts.gpu_check import Step

from ..support import ROOT, python

# A bare GPU machine has torch and transformers, but none of these.
LACKING = ("faiss", "numba", "nltk", "datasets", "openpyxl", "pydantic", "tomli_w", "defusedxml")


def program(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


@pytest.mark.parametrize(
    ("machine", "has_gpu", "installed", "faiss"),
    [
        ("x86_64", True, "cpu", "gpu"),
        ("x86_64", False, "cpu", "cpu"),
        ("x86_64", False, "gpu", "gpu"),
        ("aarch64", True, "cpu", "cpu"),
    ],
)
def test_make_installs_the_faiss_that_fits(machine, has_gpu, installed, faiss, tmp_path):
    for file in [
        ROOT / ".python-version",
        ROOT / "Makefile",
        ROOT / "pyproject.toml",
        ROOT / "setup.py",
        *ROOT.glob("req*.txt"),
    ]:
        shutil.copy(file, tmp_path)
    (tmp_path / ".venv").mkdir()
    (tmp_path / f".venv/faiss-{installed}").touch()
    program(tmp_path, "nvidia-smi", "true" if has_gpu else "false")
    program(tmp_path, "uname", f"echo Linux {machine}")
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    command = ["make", "--dry-run", "train"]
    planned = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert f"-r requirements-{faiss}.txt" in planned
    assert f"\nfaiss-{faiss}==" in (ROOT / f"requirements-{faiss}.txt").read_text()
    assert "faiss-" not in (ROOT / "requirements.txt").read_text()


def test_a_plain_checkout_trains_without_the_optional_packages(reviews, tmp_path):
    for part in ("engine", "kernels", "benchmarks"):
        shutil.copytree(ROOT / part, tmp_path / part, ignore=shutil.ignore_patterns("*.so"))
    code = f"""
import sys
sys.modules.update(dict.fromkeys({LACKING}))
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in str(finder)]
import benchmarks.speed, benchmarks.suites.word, engine.train, sentiwsp_kernels
from engine.errors import run_command
print(sentiwsp_kernels.__file__)
shared = "--phase sentence --from-scratch --device cpu --steps 1 --inbatch-steps 1 --max-sentences 40"
engine.train.main(shared.split())
run_command(lambda: engine.train.main([*shared.split(), "--data={reviews}", "--output=other"]))
"""
    own_cache = os.environ | {"SENTIWSP_CACHE": str(tmp_path / "cache")}
    done = python("-c", code, cwd=tmp_path, check=False, env=own_cache)
    assert str(tmp_path / "kernels") in done.stdout and "search: exact PyTorch" in done.stdout
    assert (tmp_path / "runs/sentence/summary.json").is_file()
    assert "needs the module nltk" in done.stderr and "Traceback" not in done.stderr


def script(name, code, **options):
    return Step(name, [sys.executable, "-c", code], **options)


def test_the_check_carries_on_past_every_kind_of_failure(tmp_path):
    hang = (
        "import subprocess, time; print('worker', subprocess.Popen(['sleep', '99']).pid); "
        "time.sleep(99)"
    )
    stages = (
        [script("crash", "import os; os.abort()"), Step("absent", [str(tmp_path / "none")])],
        [
            script("hang", hang),
            script("fallback", "print('graphs: off')", expected=("graphs: on",)),
            script("unavailable", "1 / 0", skip="no nvcc"),
        ],
        [script("last", "import pathlib; print(pathlib.Path.home() / 'secret')")],
    )
    steps = gpu_check.run(stages, 8, tmp_path, tmp_path / "report.txt")
    assert [step.name for step in steps if step.failed] == ["crash", "absent", "hang", "fallback"]
    report = (tmp_path / "report.txt").read_text()
    for words in ("timed out", 'did not say "graphs: on"', "skipped: no nvcc", "\n~/secret"):
        assert words in report
    worker = int(steps[2].log.split()[1])
    assert not psutil.pid_exists(worker) or psutil.Process(worker).status() == "zombie"


@pytest.mark.parametrize("on_gpu", [True, False])
def test_every_command_of_the_check_is_one_that_we_accept(on_gpu, tmp_path, monkeypatch):
    program(tmp_path, "compute-sanitizer", "")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    _, checking, timing = gpu_check.plan(on_gpu, tmp_path)
    trained = [parse(step.command[3:])[0] for step in checking if "engine.train" in step.command]
    assert [each.phase for each in trained] == [
        "word",
        "sentence",
        "polarity",
        "finetune",
        "finetune",
    ]
    assert all(
        each.compute.precision == "bf16" and not each.compute.no_cuda_graphs for each in trained
    )
    timed = [parse_options(step.command[3:]).names for step in timing]
    assert timed == [["word"], ["sentence"], ["finetune"]]
    assert [not step.skip for step in checking if "sanitizer" in step.name] == [on_gpu] * 2
