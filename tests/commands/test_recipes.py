"""The recipes of docs/architecture.md: its code for a new family and a new phase runs as it stands."""

import re
import shutil
from dataclasses import FrozenInstanceError

import pytest
import transformers as hf

from engine.config.arguments import parse
from engine.config.settings import DataFacts, ModelFacts, resolve

from ..checkpoints import SIZES
from ..models.test_checkpoints import assert_predicts_as_pipeline
from ..support import ROOT, loop_of, python, summary

PAGE = (ROOT / "docs/architecture.md").read_text("utf-8")


def test_a_new_family_and_a_new_phase(models, reviews, tmp_path):
    for folder in ("engine", "kernels"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("build"))
    files = re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL)
    assert len(files) == 3
    for name, code in files:
        (tmp_path / name).write_text(code)
    with (tmp_path / "engine/phases/__init__.py").open("a") as registry:
        registry.write(
            'from .steady_settings import SteadySettings\nPHASES["steady"] = SteadySettings\n'
        )
    tokenizer = hf.AutoTokenizer.from_pretrained(models / "roberta")
    config = hf.Data2VecTextConfig(vocab_size=len(tokenizer), **SIZES)
    hf.Data2VecTextForMaskedLM(config).save_pretrained(tmp_path / "start")
    tokenizer.save_pretrained(tmp_path / "start")
    commands = [
        f"--phase steady --model start --data {reviews} --strength 2".split(),
        f"--phase finetune --model runs/steady/model --train {reviews} --steps 2 --no-comparison".split(),
    ]
    code = f"from engine.train import main\nfor each in {commands}: main(each)"
    said = python("-c", code, cwd=tmp_path).stdout
    assert said.count("path: padding-free") == 2 and summary(tmp_path / "runs/steady")["steps"]
    assert_predicts_as_pipeline(tmp_path / "runs/finetune/model")


@pytest.mark.parametrize("phase", ["word", "sentence", "polarity", "finetune", "bilstm", "stock"])
def test_every_key_of_a_batch_is_listed(phase, flags, models):
    given = flags.get(phase, f"{flags['word']} --model {models}/albert --head-steps 1")
    for key in loop_of(given).phase.batch(0).passes[0]:
        assert f"`{re.sub('[0-9]+$', 'N', key)}`" in PAGE


def test_settings_are_frozen_and_what_the_user_gives_wins():
    (request,) = parse(["--phase=word", "--lr=0.5"])
    settings = resolve(request, ModelFacts("m", 256, 2, 64, 64), DataFacts(1280))
    training = settings.training
    assert (training.lr, training.batch_size, training.max_length, training.steps) == (
        0.5,
        128,
        64,
        100,
    )
    assert settings.start.preset == "small" and request.training.steps is None
    with pytest.raises(FrozenInstanceError):
        training.lr = 1
