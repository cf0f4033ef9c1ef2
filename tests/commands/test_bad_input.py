"""One clear message and a non-zero exit, before anything is written."""

import resource
from unittest import mock

import psutil
import pytest

from engine.config.arguments import parse
from engine.errors import UserError

from ..support import ROOT, python, run, start, status


@pytest.mark.parametrize(
    ("phase", "extra", "message"),
    [
        ("word", "--data {}/absent.txt", "absent.txt does not exist"),
        ("word", "--data {}/empty.txt", "is empty"),
        ("word", "--data {}/latin.txt", "--encoding"),
        ("word", "--encoding nonsense", "not a text encoding"),
        ("word", "--text-column body", 'no column "body". It has: label, text'),
        ("word", "--lexicon {}/empty.txt", "holds no words"),
        ("word", "--generator {models}/roberta", "another vocabulary"),
        ("word", "--model {}", "no config.json"),
        ("word", "--p-w 1.5", "--p-w is 1.5"),
        ("word", "--lr nan", "--lr is nan"),
        ("word", "--steps 0", "nothing to train"),
        ("word", "--max-length 131", "130 positions"),
        ("word", "--top-k 3", "is for --phase sentence"),
        ("word", "--device cuda:99", "GPU 99"),
        ("word", "--phase all", "differs by phase"),
        ("word", "--config {}/typo.toml", "Did you mean batch_size"),
        ("sentence", "--negatives 9", "above --top-k 8"),
        ("sentence", "--batch-size 500", "training needs 500"),
        ("finetune", "--train {}/one.csv", "1 distinct labels"),
        ("finetune", "--train {}/empty.txt", "no row"),
    ],
)
def test_refused_before_training(phase, extra, message, flags, models, tmp_path):
    files = {
        "empty.txt": b"\n",
        "latin.txt": b"caf\xe9",
        "typo.toml": b"batchsize = 3",
        "one.csv": b"text,label\na,x\nb,x",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        run(f"{flags[phase]} {extra.format(tmp_path, models=models)}", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_failed_download_names_the_ways_out(tmp_path):
    with (
        mock.patch("huggingface_hub.snapshot_download", side_effect=ConnectionError("no route")),
        pytest.raises(UserError, match=r"no route.*pass its folder.*--from-scratch"),
    ):
        run("--phase word", tmp_path)


def cap_memory():
    limit = psutil.Process().memory_info().data + 2**30
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))


@pytest.mark.parametrize(
    ("name", "piece", "times", "message"),
    [
        ("line.txt", b"word ", 20_000_000, "over 10,000,000 characters"),
        ("binary.txt", bytes(range(256)), 4000, "is binary"),
        ("cut.txt.gz", b"\x1f\x8b\x08\0\0\0\0\0", 1, "not a whole gzip file"),
        (
            "nested.xml",
            f'<!DOCTYPE s [<!ENTITY e0 "a">{ENTITIES}]><s>&e9;</s>'.encode(),
            1,
            "XML entities",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_huge_and_damaged_files_under_a_memory_cap(name, piece, times, message, flags, tmp_path):
    (tmp_path / name).write_bytes(piece * times)
    assert (
        status(start(f"{flags['word']} --data {tmp_path / name}", tmp_path / "run", cap_memory))
        == 1
    )
    log = (tmp_path / "run.log").read_text()
    assert message in log and "Traceback" not in log
    (tmp_path / name).unlink()


@pytest.mark.parametrize(
    "command", ["engine.train", "engine.evaluate", "engine.predict", "engine.doctor", "benchmarks"]
)
def test_help_loads_no_torch(command):
    done = python("-X", "importtime", "-m", command, "--help")
    assert "usage:" in done.stdout and "torch" not in done.stderr


@pytest.mark.parametrize(("size", "batches"), [("base", [512, 256]), ("large", [256, 128])])
def test_the_papers_configs(size, batches):
    word, sentence, _ = parse(["--config", str(ROOT / f"configs/paper-{size}.toml")])
    assert [
        word.training.batch_size,
        sentence.training.batch_size,
    ] == batches and word.training.warmup * word.training.steps == 1500
    assert sentence.sentiment_share == (0.2, 0.3)
