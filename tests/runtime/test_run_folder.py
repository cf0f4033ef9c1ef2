import os
import shutil
import tomllib

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from engine.errors import UserError
from engine.runtime.run_folder import RunFolder, as_toml

from ..support import request_for, run, snapshot, start, status, weights


@pytest.fixture
def finished(flags, reviews, tmp_path):
    data = shutil.copy(reviews, tmp_path / "mine.tsv")
    run(chosen := f"{flags['word']} --steps 2 --data {data}", tmp_path / "run")
    return chosen, tmp_path / "run"


def test_a_change_is_refused_by_name_and_touches_nothing(finished, tmp_path):
    chosen, folder = finished
    before = snapshot(folder)
    with pytest.raises(UserError, match=r"--lr was 0\.001 and is now 0\.5"):
        run(f"{chosen} --lr 0.5", folder)
    with pytest.raises(UserError, match="does not exist"):
        run(f"{chosen} --overwrite --data {tmp_path}/absent.txt", folder)
    with pytest.raises(UserError, match="was written by the run"):
        run(f"{chosen} --overwrite --model {folder}/model", folder)
    with (tmp_path / "mine.tsv").open("a") as file:
        file.write("positive\tone more\n")
    with pytest.raises(UserError, match=r"corpus \(.*mine\.tsv\) has changed"):
        run(chosen, folder)
    assert snapshot(folder) == before


def test_settings_that_leave_the_maths_alone_may_change(finished):
    chosen, folder = finished
    free = "--micro-batch-size 2 --activation-checkpointing --kernels reference --log-every 7"
    assert "already finished" in run(f"{chosen} {free}", folder)
    assert "already finished" in run(f"--config {folder}/config.toml", folder)


def test_overwrite_removes_only_what_a_run_wrote(finished):
    chosen, folder = finished
    mine = [
        folder / "notes.txt",
        folder / "model/notes.txt",
        folder / "checkpoints/best.safetensors",
    ]
    for path in mine:
        path.write_text("mine")
    run(f"{chosen} --steps 1 --overwrite", folder)
    assert all(path.read_text() == "mine" for path in mine)
    assert len(list(folder.glob("checkpoints/step-*"))) == 1


def test_a_folder_of_the_users_is_never_written_over(flags, tmp_path):
    (tmp_path / "config.toml").write_text("mine")
    with pytest.raises(UserError, match="not a run's folder"):
        run(f"{flags['word']} --overwrite", tmp_path)
    assert (tmp_path / "config.toml").read_text() == "mine"


def test_a_second_run_on_one_folder_is_refused(flags, tmp_path):
    (holder := RunFolder(tmp_path / "run")).claim(request_for(), [])
    assert status(start(flags["word"], tmp_path / "run")) == 1
    holder.release()
    assert "Another run is using" in (tmp_path / "run.log").read_text()


def test_two_runs_prepare_one_corpus_once(flags, tmp_path):
    both = [
        start(flags["word"], tmp_path / name, SENTIWSP_CACHE=str(tmp_path / "cache"))
        for name in "ab"
    ]
    assert [status(process) for process in both] == [0, 0]
    assert torch.equal(weights(tmp_path / "a"), weights(tmp_path / "b"))
    assert (
        "".join((tmp_path / f"{name}.log").read_text() for name in "ab").count("tokenised into")
        == 1
    )


_VALUES = st.text() | st.booleans() | st.integers(0, 2**63 - 1) | st.floats(0, 1e38)


@given(st.dictionaries(st.sampled_from(["data", "top_k"]), _VALUES | st.lists(_VALUES)))
@example({"data": 'C:\\a "b"\n\x7f\x00 é 😀', "lr": 2e-5, "share": [0.2, 1.0]})
def test_settings_come_back_from_their_toml(values):
    assert tomllib.loads(as_toml(values)) == values


@pytest.mark.parametrize(
    "record",
    ['{"format": 1}', '{"format": 1, "settings": {"lr": 1}, "inputs": {}}', "[1]", "", "not JSON"],
)
@pytest.mark.parametrize("overwrite", ["", "--overwrite"])
def test_another_tools_run_json_does_not_make_a_folder_ours(
    record, overwrite, flags, models, tmp_path
):
    shutil.copytree(models / "bert", tmp_path / "model")
    (tmp_path / "run.json").write_text(record)
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match="not a run's folder"):
        run(f"{flags['word']} {overwrite}", tmp_path)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_another_model_in_our_folder_is_not_replaced(name, finished, models):
    chosen, folder = finished
    shutil.copy(models / "bert" / name, folder / "model" / name)
    before = snapshot(folder)
    with pytest.raises(UserError, match=f"{name}, which no run wrote"):
        run(f"{chosen} --overwrite", folder)
    assert snapshot(folder) == before


def test_files_under_names_that_this_run_never_wrote_survive(flags, models, tmp_path):
    run(flags["finetune"], tmp_path)
    shutil.copytree(models / "bert", tmp_path / "generator")
    (tmp_path / "tensorboard").mkdir()
    names = ["trace.json", "checkpoints/step-best.safetensors", "tensorboard/events.out.tfevents.1"]
    for name in names:
        (tmp_path / name).write_text("mine")
    run(f"{flags['finetune']} --overwrite", tmp_path)
    assert all((tmp_path / name).exists() for name in [*names, "generator/config.json"])
    for chosen in (flags["word"], f"{flags['finetune']} --profile"):
        with pytest.raises(UserError, match="which no run wrote"):
            run(f"{chosen} --overwrite", tmp_path)


def test_what_a_kill_left_is_swept(finished):
    chosen, folder = finished
    before = snapshot(folder)
    for name in (
        "model/.tmpAb12Cd",
        "checkpoints/.tmpAb12Cd",
        "checkpoints/.step-0000000009.safetensors.partial/.tmpAb12Cd",
        ".export.partial/model/config.json",
    ):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("half")
    assert "already finished" in run(chosen, folder) and snapshot(folder) == before


def test_every_file_has_the_umasks_mode(flags, tmp_path):
    before = os.umask(0o027)
    try:
        run(f"{flags['word']} --steps 1", tmp_path)
    finally:
        os.umask(before)
    assert {p.stat().st_mode & 0o777 for p in snapshot(tmp_path) if p.name != ".lock"} == {0o640}
