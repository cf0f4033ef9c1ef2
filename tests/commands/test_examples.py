import runpy

import pytest

from ..support import ROOT


@pytest.fixture
def example(models, monkeypatch, capsys):
    def printed(name, *more):
        monkeypatch.setattr("sys.argv", [name, str(models / "bert"), *more])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()[-2:]

    return printed


@pytest.mark.parametrize("name", ["electra_step.py", "sentence_transformers_loss.py"])
def test_the_fused_loss_is_the_stock_one(name, example):
    if name.startswith("sentence"):
        pytest.importorskip("sentence_transformers")
        pytest.importorskip("datasets")
    fused, stock = (float(line.split()[1]) for line in example(name))
    assert fused == pytest.approx(stock, rel=1e-3) and stock > 0.1


def test_mining_for_another_encoder(example):
    for line, positive in zip(
        example("mine_negatives.py"), ("film was good", "meal was bad"), strict=True
    ):
        assert line.count(" was ") == 2 and positive not in line


def test_one_line_in_a_trainer_script(example):
    ours, stock = (float(line.split()[1]) for line in example("trainer.py", "3"))
    assert ours == pytest.approx(stock, rel=0.3) and stock > 0.1  # Their dropout masks differ.
