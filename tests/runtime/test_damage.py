"""Stored bytes are checked, and what is damaged is made again or named."""

import errno
import json
import shutil

import pytest
import torch
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import engine
from engine.errors import UserError
from engine.tensor_files import Damaged, read_tensors, write_tensors

from ..support import run, snapshot, stop_before, weights


def zero(path, share=0.5, size=64):
    content = bytearray(path.read_bytes())
    start = int(len(content) * share)
    content[start : start + size] = bytes(len(content[start : start + size]))
    path.write_bytes(content)


@given(st.integers(0, 10**6), st.integers(0, 7))
def test_no_flipped_bit_goes_unnoticed(tmp_path, place, bit):
    tensors = {"a": torch.arange(40.0), "b": torch.tensor(3), "c": torch.ones(0, 2).bfloat16()}
    write_tensors(path := tmp_path / "a.safetensors", tensors, {"step": "12"})
    content = bytearray(path.read_bytes())
    torch.testing.assert_close(load_file(path), tensors)
    content[place % len(content)] ^= 1 << bit
    path.write_bytes(content)
    try:
        torch.testing.assert_close(read_tensors(path), tensors, rtol=0, atol=0)
    except Damaged as error:
        assert str(path) in str(error)


def test_equal_weights_give_equal_files(tmp_path):
    def written():
        write_tensors(tmp_path / "a", {"a": torch.ones(2)}, {"format": "pt", "more": '{"a": 1}'})
        return (tmp_path / "a").read_bytes()

    assert len({written() for _ in range(12)}) == 1


@pytest.fixture(scope="module")
def whole(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    run(f"{flags['word']} --save-every 2", folder)
    return folder


@pytest.mark.parametrize("share", [0, 0.0002, 0.5])
def test_a_damaged_checkpoint_gives_way(share, whole, flags, tmp_path, monkeypatch):
    chosen = f"{flags['word']} --save-every 2"
    with stop_before(monkeypatch, 5):
        run(chosen, tmp_path)
    zero(tmp_path / "checkpoints/step-0000000004.safetensors", share)
    zero(tmp_path / "metrics.jsonl", 0.1, 9)
    assert "resuming from step 2" in run(chosen, tmp_path)
    assert torch.equal(weights(tmp_path), weights(whole))


@pytest.mark.parametrize("name", ["codes.bin", "sentences.bin", "store.json"])
def test_a_damaged_store_is_built_again(name, whole, flags, tmp_path, monkeypatch):
    monkeypatch.setenv("SENTIWSP_CACHE", str(tmp_path / "cache"))
    run(f"{flags['word']} --steps 1", tmp_path / "first")
    zero(next(tmp_path.glob(f"cache/*/{name}")))
    assert "is damaged, so it is built again" in run(flags["word"], tmp_path / "run")
    assert torch.equal(weights(tmp_path / "run"), weights(whole))


@pytest.mark.parametrize("harm", [zero, lambda path: path.unlink()], ids=["damaged", "missing"])
@pytest.mark.parametrize(
    "name",
    [
        "model/model.safetensors",
        "model/tokenizer.json",
        "model/config.json",
        "generator/model.safetensors",
    ],
)
def test_a_broken_model_is_exported_again(name, harm, whole, flags, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    (folder / "model/README.md").write_text("My own card.")
    before = snapshot(folder)
    harm(folder / name)
    with pytest.raises(UserError):
        engine.load((folder / name).parent)
    said = run(flags["word"], folder)
    assert "exported again" in said and "resuming from step 8" in said
    assert snapshot(folder).keys() == before.keys()
    assert all(
        path.read_bytes() == before[path] for path in (folder / name, folder / "model/README.md")
    )


def test_damaged_records_give_no_traceback(whole, flags, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    zero(folder / "summary.json")
    assert "resuming from step 8" in run(flags["word"], folder)
    assert json.loads((folder / "summary.json").read_text())["steps"] == 8
    for content in ('{"format": 1, "settings": 3}', '{"form\0\0'):
        (folder / "run.json").write_text(content)
        with pytest.raises(UserError, match=r"run\.json is damaged"):
            run(flags["word"], folder)
    assert "done" in run(f"{flags['word']} --overwrite", folder)


@pytest.mark.parametrize("built", [True, False])
def test_a_read_only_cache(built, whole, flags, tmp_path, monkeypatch):
    monkeypatch.setenv("SENTIWSP_CACHE", str(tmp_path / "cache"))
    if built:
        run(f"{flags['word']} --steps 1", tmp_path / "first")
    acquire = FileLock.acquire

    def refused(self, *args, **options):
        if self.lock_file.startswith(str(tmp_path / "cache")):
            raise OSError(errno.EROFS, "Read-only file system")
        return acquire(self, *args, **options)

    monkeypatch.setattr(FileLock, "acquire", refused)
    assert ("reused from" if built else "is read-only") in run(flags["word"], tmp_path / "run")
    assert torch.equal(weights(tmp_path / "run"), weights(whole))
