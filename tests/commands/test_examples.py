import runpy

import pytest

from engine import checks, doctor
from engine.errors import UserError

from ..conftest import CUDA
from ..support import ROOT


@pytest.fixture
def example(models, monkeypatch, capsys):
    def printed(name):
        monkeypatch.setattr("sys.argv", [name, str(models / "bert")])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()[-2:]

    return printed


@pytest.mark.parametrize("name", ["electra_step.py", "sentence_transformers_loss.py"])
def test_the_fused_loss_is_the_stock_one(name, example):
    if name.startswith("sentence"):
        pytest.importorskip("sentence_transformers")
    fused, stock = (float(line.split()[1]) for line in example(name))
    assert fused == pytest.approx(stock, rel=1e-3) and stock > 0.1


def test_mining_for_another_encoder(example):
    for line, positive in zip(
        example("mine_negatives.py"), ("film was good", "meal was bad"), strict=True
    ):
        assert line.count(" was ") == 2 and positive not in line


def test_the_doctor_passes_each_form(form, device, capsys):
    doctor.main(["--kernels", form, "--device", device.type])
    printed = capsys.readouterr().out
    assert f"kernels: {form}" in printed and printed.count("\nok ") >= 8
    assert ("ok       graph replay" in printed) == (CUDA and form == "triton")


def test_the_doctor_fails_on_a_mismatch(monkeypatch):
    monkeypatch.setattr(
        checks.search.ExactSearch, "__call__", lambda self, q, k: q.new_zeros(len(q), k).long()
    )
    with pytest.raises(UserError, match=r"^exact search did not match"):
        doctor.main([])
