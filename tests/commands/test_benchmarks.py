"""That the benchmarks compare like with like and report honestly. Nothing here asserts a time."""

import json
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks import builds, parity, publish, quality, runs, tables
from benchmarks.__main__ import main
from benchmarks.measure import ENGINE, PADDED, STOCK, Case, Runner, measure
from benchmarks.options import SPEED, parse_options
from benchmarks.tasks import find_tasks, splits_of, write_corpus
from benchmarks.workload import Workload
from engine.config.presets import PRESETS
from engine.config.topics import Compute
from engine.data.files.opening import ASSETS
from engine.errors import UserError
from engine.runtime.backend import Backend

from ..support import assert_close

CPU = Compute(device="cpu")


def contender(result, backend):
    return Runner(lambda: sum(range(1000)), 1, [[1 / result]])


def test_a_baseline_that_fails_or_differs_is_listed_with_the_reason():
    values = {ENGINE: 1, "same": 1, "broken": 0, "other": 2}
    case = Case("case", "rows", {name: partial(contender, value) for name, value in values.items()})
    results = measure(case, CPU, 2)
    assert results["same"]["rounds"] == 2 and results["broken"] == {"failed": "division by zero"}
    stored = {"benchmark": "b", "name": "case", "unit": "rows", "flops": 0, "results": results}
    assert "not run: its result differs by 0.5" in tables.markdown(tables.speed_rows([stored], 1))
    with pytest.raises(UserError, match="was not timed against other"):
        measure(
            replace(case, contenders={n: case.contenders[n] for n in (ENGINE, "other")}), CPU, 1
        )


@pytest.mark.parametrize(
    ("name", "part"),
    [(name, "") for name in SPEED if name != "data"]
    + [
        ("finetune", "ModernBERT, IMDB"),
        ("finetune", "DistilBERT"),
        ("ops", "geglu"),
        ("ops", "rotary"),
    ],
)
def test_the_engine_and_its_baselines_agree(name, part, tmp_path):
    suite = pytest.importorskip(f"benchmarks.suites.{name}")
    load = Workload(parse_options(["--quick", "--preset=tiny"]), False, tmp_path)
    title, make = next(each for each in suite.plan(load) if part in each[0])
    case = make(title)
    runners = []
    for number, (contender, build) in enumerate(case.contenders.items()):
        if number < 2 or contender.startswith(STOCK):
            torch.manual_seed(0)
            runners.append(build(Backend.choose("cpu")))
    ours, *others = runners
    assert len(others) == (3 if name in ("word", "sentence", "finetune", "bilstm") else 1)
    for theirs in others:
        assert ours.units == theirs.units and ours.evidence
        for actual, expected in zip(ours.evidence, theirs.evidence, strict=True):
            assert_close(actual, expected, case.tolerance)


def test_the_first_ratio_is_against_the_fastest_stock():
    rates = {
        ENGINE: 12,
        f"{STOCK}packed": 8,
        PADDED: 3,
        f"{STOCK}compiled": 10,
        "other batches": 11,
    }
    results = {name: {"rate": rate} for name, rate in rates.items()}
    case = {"benchmark": "word", "name": "case", "unit": "tokens", "results": results}
    assert tables.summary_rows([case])[1][2:] == ["1.20×", "4.00×", "compiled"]
    results[f"{STOCK}compiled"] = {"failed": "out of memory"}
    assert tables.summary_rows([case])[1][2:] == [
        "1.50×",
        "4.00×",
        "packed (1 of the ways did not run)",
    ]


def test_the_command_prints_both_ratios_and_stores_the_machine(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("benchmarks.machine.matrix_rate", lambda *_: 1e11)
    chosen = ["--quick", "--preset=tiny", "--device=cpu", f"--json={tmp_path}/a.json"]
    main(["sentence", *chosen, "--case=warm-up"])
    printed, stored = capsys.readouterr().out, json.loads((tmp_path / "a.json").read_text())
    assert "against best stock | against padded stock" in printed
    assert printed.splitlines()[-1].count("×") == 2 and "neither tuned nor compiled" in printed
    assert "torch" in stored["machine"]["versions"] and stored["machine"]["hardware"]


def test_against_times_only_the_named_baselines_and_tunes_no_other(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("benchmarks.machine.matrix_rate", lambda *_: 1e11)
    monkeypatch.setattr("benchmarks.best_stock.measure", None)
    chosen = ["--preset=tiny", "--device=cpu", "--case=tiny, batch 1", f"--json={tmp_path}/a.json"]
    main(["word", *chosen, "--against", "padded"])
    (case,) = json.loads((tmp_path / "a.json").read_text())["cases"]
    assert list(case["results"]) == [ENGINE, "stock: padded"]
    assert "best stock may be faster" in capsys.readouterr().out


@pytest.mark.slow
def test_every_rung_of_the_ladder(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("benchmarks.machine.matrix_rate", lambda *_: 1e11)
    main(["ladder", "--quick", "--preset=tiny", "--device=cpu", f"--json={tmp_path}/a.json"])
    stored = json.loads((tmp_path / "a.json").read_text())
    *rungs, graphs = stored["cases"][0]["results"].values()
    assert len(rungs) == 15 and all("rate" in rung for rung in rungs) and "failed" in graphs
    assert "not run: needs a GPU" in capsys.readouterr().out


def test_the_docs_hold_the_committed_results():
    pages = [page.read_text("utf-8") for page in publish.PAGES]
    assert any("<!-- speed" in page for page in pages) and all(
        publish.filled(p) == p for p in pages
    )


def test_held_out_sentences_of_any_task_stay_out_of_pretraining(tmp_path):
    files = {
        "a": "Keep this.\tx\nA (fine) film. Keep that.\ty\n",
        "b": "Other.\tx\nMore.\ty\n",
        "held": "a -LRB- fine -RRB- film .\tx\n",
        "rest": "Unseen.\tx\n",
        "valid": "Unread.\tx\n",
    }
    for name, rows in files.items():
        (tmp_path / f"{name}.tsv").write_text(f"text\tlabel\n{rows}")
    tasks = {
        train: [
            f"--train={tmp_path}/{train}.tsv",
            f"--valid={tmp_path}/valid.tsv",
            f"--test={tmp_path}/{test}.tsv",
        ]
        for train, test in (("a", "rest"), ("b", "held"))
    }
    assert write_corpus(tmp_path / "corpus.txt", tasks, None) == 1
    assert (tmp_path / "corpus.txt").read_text().splitlines() == [
        "Keep this.",
        "Keep that.",
        "Other.",
        "More.",
    ]


def test_the_ablation_runs_sweeps_and_resumes(models, reviews, tmp_path, capsys, monkeypatch):
    header, *rows = reviews.read_text("utf-8").splitlines()
    (task := tmp_path / "tasks/mine").mkdir(parents=True)
    for name, part in (("train", rows[::2]), ("test", rows[1::2])):
        (task / f"{name}.tsv").write_text("\n".join([header, *part]), "utf-8")
    config = tmp_path / "short.toml"
    config.write_text("steps = 1\nbatch_size = 4\n[sentence]\ninbatch_steps = 1")
    arguments = (
        f"quality --model {models}/bert --config {config} --task-folder {task.parent} --tasks mine"
    )
    arguments += f" --seeds 2 --negatives 3 --device cpu --output {tmp_path}/out"
    main(arguments.split())
    first = capsys.readouterr().out
    assert all(name in first for name in (*quality.ABLATION, "negatives = 3", "±"))
    monkeypatch.setattr(runs, "train", None)
    main(arguments.split())
    assert capsys.readouterr().out == first


def test_an_interval_is_students():
    """With two degrees of freedom, the table's 97.5% point is 4.303."""
    assert runs.interval([1.0, 2.0, 3.0]) == pytest.approx((2, 4.303 / 3**0.5), rel=1e-3)


def test_a_fine_tune_is_compared_with_trainers(models, reviews, tmp_path, capsys):
    pytest.importorskip("accelerate")
    header, *rows = reviews.read_text("utf-8").splitlines()
    for name, part in (("train", rows[::2]), ("test", rows[1::2])):
        (tmp_path / f"{name}.tsv").write_text("\n".join([header, *part]), "utf-8")
    stored = tmp_path / "out/parity.json"
    stored.parent.mkdir()
    data = f"--train {tmp_path}/train.tsv --test {tmp_path}/test.tsv"
    parity.main(f"--model {models}/distilbert {data} --rows 40 --seeds 2 --json {stored}".split())
    (result,) = json.loads(stored.read_text())["parity"]
    assert result["train"] == 40 and len(result["engine"]) == len(result["Trainer"]) == 2
    assert capsys.readouterr().out.splitlines()[-1].count("±") == 2


def test_the_counts_of_a_gpu_step(capsys):
    pytest.importorskip("triton")
    main(["counts", "--quick", "--preset=tiny", "--device=cpu"])
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines()[2:]]
    found = {what.strip(): count.strip() for what, count, _ in rows}
    assert found["sentence step: launches outside its graphs"] == "0"
    assert found["info_nce, batch 1,024: launches"] == "3"
    assert found["rtd_loss with a masked mean: launches"] == "4"


@pytest.mark.parametrize(
    ("registers", "shared", "warps", "expected"),
    [
        (128, 0, 4, 0.25),
        (129, 0, 4, 0.1875),
        (32, 0, 8, 1),
        (32, 60_000, 4, 0.125),
        (16, 0, 1, 0.5),
    ],
)
def test_occupancy_by_each_of_its_limits(registers, shared, warps, expected):
    assert builds.occupancy(registers, shared, warps, 80) == expected


def test_few_labels_with_every_signal(models, reviews, tmp_path, capsys):
    (task := tmp_path / "tasks/mine").mkdir(parents=True)
    header, *rows = reviews.read_text("utf-8").splitlines()
    for name, part in (("train", rows[::2]), ("test", rows[1::2])):
        (task / f"{name}.tsv").write_text("\n".join([header, *part]), "utf-8")
    (config := tmp_path / "short.toml").write_text("steps = 1\nbatch_size = 4")
    arguments = (
        f"quality --model {models}/bert --config {config} --task-folder {task.parent} --tasks mine"
    )
    arguments += f" --labels 20 --seeds 1 --only polarity shuffled --teacher {models}/distilbert"
    main(
        f"{arguments} --ratings {ASSETS}/mr/test.tsv label --output {tmp_path}/out --json {tmp_path}/r.json".split()
    )
    found = json.loads((tmp_path / "r.json").read_text())["few_labels"]["accuracy"]["20"]
    assert len(found) == 7 and all(name in capsys.readouterr().out for name in list(found)[-1:])
    (corpus,) = (tmp_path / "out").glob("corpus-*.txt")
    assert not {row.split("\t")[1] for row in rows[1::2]} & set(
        corpus.read_text("utf-8").splitlines()
    )


def test_each_domain_of_a_table_is_a_task(tmp_path):
    (tmp_path / "data/shop").mkdir(parents=True)
    rows = "".join(
        f"{d},{n % 3},A {d} review number {n}.\n" for d in ("books", "toys") for n in range(40)
    )
    (tmp_path / "data/shop/all.csv").write_text(f"domain,label,text\n{rows}")
    tasks = find_tasks(tmp_path / "data", None, tmp_path / "out")
    toys = splits_of(tasks["shop-toys"])
    assert list(tasks) == ["mr", "shop-books", "shop-toys"] and len(toys.test) == 10
    assert len(toys.train + toys.valid) == 30 and all("toys" in each.text for each in toys.train)


@pytest.mark.slow
def test_exports_and_a_student_are_timed_on_trained_weights(models, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(models / "bert", PRESETS["tiny"].discriminator)
    main(["predict", f"--model={models}/bert", "--device=cpu"])
    printed = capsys.readouterr().out
    assert "plain int8" in printed and printed.count("% right") == 4 and "not run" not in printed
