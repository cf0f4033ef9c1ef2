import shutil
import tomllib

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from engine.errors import UserError
from engine.runtime.run_folder import RunFolder, as_toml

from ..support import run, snapshot, start, status, weights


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
    (holder := RunFolder(tmp_path / "run")).claim([])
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
