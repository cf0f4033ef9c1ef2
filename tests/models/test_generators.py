"""A model as its own generator, with all of its layers or with its first few."""

import json

import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.on_meta import TritonOnMeta
from engine.errors import UserError
from sentiwsp_kernels import mlm_loss_and_sample

from ..support import assert_close, loop_of, run
from .test_checkpoints import load_whole


@pytest.mark.parametrize("name", ["bert", "distilbert", "modernbert", "deberta-v2", "albert"])
def test_a_shallow_generator_is_the_model_without_its_last_layers(name, flags, models, tmp_path):
    phase = loop_of(f"{flags['word']} --model {models / name} --generator-layers 1").phase
    assert "the first 1 of the " in phase.model.description
    assert "embeddings: shared" in phase.model.description
    phase.export(tmp_path)
    exported = load_whole(hf.AutoModelForMaskedLM, tmp_path / "generator")
    fewer = {"num_hidden_layers": 1}
    if name == "modernbert":
        fewer["layer_types"] = ["full_attention"]
    expected = hf.AutoModelForMaskedLM.from_pretrained(models / name, **fewer)
    ids = torch.arange(5, 25)[None]
    assert exported.config.num_hidden_layers == 1
    assert_close(exported(ids).logits, expected(ids).logits)


def test_layers_are_refused_for_another_generator(flags, models):
    with pytest.raises(UserError, match="--generator-layers is for a model that is its own"):
        loop_of(f"{flags['word']} --generator {models}/bert --generator-layers 1")


def test_a_large_model_keeps_a_third_unless_its_run_began_with_all(
    flags, models, tmp_path, monkeypatch
):
    folder = tmp_path / "deep"
    config = hf.AutoConfig.from_pretrained(models / "bert", num_hidden_layers=12)
    hf.BertForMaskedLM(config).save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(models / "bert").save_pretrained(folder)
    chosen = f"{flags['word']} --model {folder} --steps 1"
    assert "layers of" not in run(chosen, tmp_path / "run")
    record = json.loads((tmp_path / "run/run.json").read_text())
    del record["settings"]["generator_layers"]
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    monkeypatch.setattr("engine.phases.word_settings._BASE_WIDTH", 32)
    assert "already finished" in run(chosen, tmp_path / "run")
    with pytest.raises(UserError, match="--generator-layers was 0 and is now 1"):
        run(f"{chosen} --generator-layers 1", tmp_path / "run")
    assert "the first 4 of the 12 layers" in run(f"{chosen} --overwrite", tmp_path / "run")


class Largest(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        self.values = max([self.values, *sizes])
        return result


def test_the_loss_over_250_000_tokens_holds_nothing_larger_than_the_table():
    pytest.importorskip("triton")
    hidden, table = (
        torch.empty(rows, 768, dtype=torch.bfloat16, device="meta", requires_grad=True)
        for rows in (16_384, 250_002)
    )
    labels = torch.empty(len(hidden), dtype=torch.int64, device="meta")
    with Largest() as largest, TritonOnMeta():
        mlm_loss_and_sample(hidden, table, None, labels)[0].backward()
    assert table.numel() <= largest.values < 1.01 * table.numel()
