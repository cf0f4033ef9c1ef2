"""Takes a GPU machine through the whole product in under ten minutes, and writes one report.

It needs no network and installs nothing. Each step is a process with a time limit, so a failure or
a hang costs only that step. This file imports nothing but the standard library, so that it still
reports on a machine where the rest does not start.
"""

from __future__ import annotations

import argparse
import os
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# When each stage must be over, as a share of the time allowed. What one leaves, the next gets.
_PREPARED_BY, _CHECKED_BY = 0.15, 0.6
_LOG_KEPT = 40_000  # Characters from each step.
_FACTS = """
import platform, sys, torch
from importlib.metadata import distributions
print(platform.platform(), "python", platform.python_version(), "CUDA", torch.version.cuda)
print(*sorted({f"{each.name}=={each.version}" for each in distributions()}, key=str.lower))
if sys.argv[1] != "cpu" and not torch.cuda.is_available():
    sys.exit("PyTorch sees no GPU. PyPI's build for CUDA 13 needs NVIDIA driver 580 or later.")
"""


@dataclass
class Step:
    name: str
    command: list[str]
    expected: tuple[str, ...] = ()  # What its output must say, so that no fallback passes unseen.
    skip: str = ""  # Why it can't run on this machine.
    outcome: str = "not reached"
    seconds: float = 0
    log: str = ""

    @property
    def failed(self) -> bool:
        return not self.outcome.startswith(("ok", "skipped"))

    def run(self, deadline: float, environment: dict[str, str]) -> None:
        began = time.monotonic()
        if self.skip:
            self.outcome = f"skipped: {self.skip}"
        elif began >= deadline:
            self.outcome = "FAILED: no time was left for it"
        else:
            try:
                self.outcome = self._outcome(deadline - began, environment)
            except OSError as error:
                self.outcome = f"FAILED: {error}"
        self.seconds = time.monotonic() - began
        print(self.line(), flush=True)

    def _outcome(self, limit: float, environment: dict[str, str]) -> str:
        with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
            process = subprocess.Popen(
                self.command,
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
            _running.add(process.pid)
            try:
                status = process.wait(limit)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                _end(process.pid)
                process.wait()
            log.seek(0)
            self.log = log.read()
        if status != 0:
            return "FAILED: timed out" if status is None else f"FAILED: exit status {status}"
        missing = [words for words in self.expected if words not in self.log]
        return f'FAILED: it did not say "{missing[0]}"' if missing else "ok"

    def line(self) -> str:
        return f"{self.name:<24}{self.seconds:>5.0f} s  {self.outcome}"


_running: set[int] = set()


def _end(group: int) -> None:
    """Its workers go with it, or they would hold the GPU while the next step is timed."""
    _running.discard(group)
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _python(arguments: str) -> list[str]:
    return [sys.executable, *shlex.split(arguments)]


def plan(on_gpu: bool, folder: Path) -> tuple[list[Step], list[Step], list[Step]]:
    """The steps that prepare, those that check, and those that time."""
    device, preset = ("cuda", "base") if on_gpu else ("cpu", "tiny")
    nvcc = runpy.run_path(str(ROOT / "csrc/build.py"))["NVCC"]
    beside_nvcc = nvcc and shutil.which(Path(nvcc).resolve().with_name("compute-sanitizer"))
    sanitizer = shutil.which("compute-sanitizer") or beside_nvcc
    no_git = not (shutil.which("git") and (ROOT / ".git").exists())
    preparing = [
        Step("versions", [sys.executable, "-c", _FACTS, device]),
        Step("commit", ["git", "describe", "--always", "--dirty"], skip="no git" if no_git else ""),
        Step("driver", ["nvidia-smi"], skip="" if shutil.which("nvidia-smi") else "no nvidia-smi"),
        Step("extension", _python("csrc/build.py"), skip="" if nvcc else "no nvcc"),
    ]

    def train(name: str, flags: str, *also: str) -> Step:
        shared = f"--device {device} --precision bf16 --self-check on --log-every 10"
        command = [*_python(f"-m engine.train {shared} {flags}"), f"--output={folder / name}"]
        fast = ("kernels: triton, CUDA graphs: on", *also) if on_gpu else ()
        return Step(f"train: {name}", command, ("precision: bf16", "self-check: a step's", *fast))

    def sanitize(tool: str, flags: str) -> Step:
        # PyTorch's allocator would hide an overrun inside one of its large blocks.
        command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", str(sanitizer), f"--tool={tool}"]
        command += ["--error-exitcode=1", "--report-api-errors=no", *shlex.split(flags)]
        command += _python("-m engine.doctor --device cuda --no-cuda-graphs --no-steps")
        skip = "no GPU" if not on_gpu else "" if sanitizer else "no compute-sanitizer"
        return Step(f"sanitizer: {tool}", command, skip=skip)

    model = f"--from-scratch --preset {preset} --lr 1e-4"
    mining = "--inbatch-steps 8 --steps 24 --refresh-every 8 --max-sentences 2048"
    refresher = ("on a side stream", *(["refresher: CUDA extension"] if nvcc else []))
    # With no GPU every test of that mark skips, so a rehearsal runs their twins for the CPU.
    tests = (
        "-m 'gpu and not slow' -n 4" if on_gpu else "tests/runtime/test_graphs.py -k 'not triton'"
    )
    checking = [
        Step("doctor", _python(f"-m engine.doctor --device {device}")),
        Step(
            "tests",
            _python(f"-m pytest {tests} -q -rfEs --tb=short -p no:cacheprovider"),
            ("passed",),
        ),
        train("word", f"--phase word {model} --steps 40 --profile"),
        train("sentence", f"--phase sentence {model} {mining}", *refresher),
        train("polarity", f"--phase polarity {model} --steps 40"),
        train("finetune", f"--phase finetune {model} --steps 40"),
        train("bilstm", "--phase finetune --model bilstm-attention --steps 20"),
        sanitize("memcheck", ""),
        sanitize(
            "racecheck", "--kernel-name=regex=^_[a-z_]*kernel"
        ),  # The names of our Triton kernels.
    ]

    def timed(name: str, case: str) -> Step:
        flags = f"{name} --quick --device {device} --preset {preset} --case '{case}'"
        return Step(f"speed: {name}", _python(f"-m benchmarks {flags}"))

    timing = [timed("word", "MR"), timed("sentence", "warm-up"), timed("finetune", "short")]
    return preparing, checking, timing


def report(steps: list[Step]) -> str:
    parts = ["\n".join(step.line() for step in steps)]
    for step in steps:
        if log := step.log.strip():
            half = _LOG_KEPT // 2
            log = log if len(log) <= _LOG_KEPT else f"{log[:half]}\n[cut]\n{log[-half:]}"
            command = shlex.join(step.command).replace(shlex.quote(_FACTS), "...")
            parts.append(f"==== {step.name}: {step.outcome}\n$ {command}\n{log}")
    # The file is meant to be sent, and these paths often hold the user's name.
    text = "\n\n".join(parts).replace(f"{ROOT}{os.sep}", "")
    return text.replace(f"{Path.home()}{os.sep}", f"~{os.sep}") + "\n"


def run(
    stages: tuple[list[Step], list[Step], list[Step]], seconds: float, folder: Path, output: Path
) -> list[Step]:
    """Checks share the machine, and each timing has it alone. The report is kept current."""
    began, (preparing, checking, timing) = time.monotonic(), stages
    steps = [*preparing, *checking, *timing]
    environment = os.environ | {
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "SENTIWSP_CACHE": str(folder / "cache"),
    }

    def together(group: list[Step], deadline: float, **changed: str) -> None:
        with ThreadPoolExecutor(max(len(group), 1)) as pool:
            try:
                list(pool.map(lambda step: step.run(deadline, environment | changed), group))
            finally:  # Ctrl-C reaches only this process.
                for process in list(_running):
                    _end(process)

    threads = str(max((os.cpu_count() or 1) // max(len(checking), 1), 1))
    groups = [(preparing, _PREPARED_BY), (checking, _CHECKED_BY)]
    try:
        for group, share in groups:
            output.write_text(report(steps), encoding="utf-8")
            together(group, began + share * seconds, OMP_NUM_THREADS=threads)
        for number, step in enumerate(timing):
            output.write_text(report(steps), encoding="utf-8")
            now = time.monotonic()
            together([step], now + (began + seconds - now) / (len(timing) - number))
    finally:
        output.write_text(report(steps), encoding="utf-8")
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=str(__doc__).partition("\n")[0])
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses on a tiny model")
    add("--output", type=Path, default=Path("gpu-check.txt"), help="the report (gpu-check.txt)")
    add("--seconds", type=int, default=570, help="the most that it may take (570)")
    options = parser.parse_args()
    if not os.access(options.output.parent, os.W_OK) or options.output.is_dir():
        parser.error(f"{options.output} can't be written. Choose another --output.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as name:
        stages = plan(options.device == "cuda", Path(name))
        try:
            steps = run(stages, options.seconds, Path(name), options.output)
        except KeyboardInterrupt:
            sys.exit(f"Stopped. What had run is in {options.output}.")
    if failed := [step.name for step in steps if step.failed]:
        sys.exit(f"These failed: {', '.join(failed)}. Please send us {options.output}.")
    print(f"Nothing failed. The report is {options.output}.")


if __name__ == "__main__":
    main()
