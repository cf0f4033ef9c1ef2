"""A model as its own generator, with all of its layers or with its first few."""

import json

import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine.errors import UserError
from sentiwsp_kernels import mlm_loss_and_sample

from ..ops.on_meta import TritonOnMeta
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


def test_the_layers_are_part_of_what_a_resume_must_keep(flags, models, tmp_path):
    chosen = f"{flags['word']} --model {models}/bert"
    run(chosen, tmp_path)
    record = json.loads((tmp_path / "run.json").read_text())
    del record["settings"]["generator_layers"]  # As in a run from before the setting.
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert "already finished" in run(chosen, tmp_path)
    with pytest.raises(UserError, match="--generator-layers was 0 and is now 1"):
        run(f"{chosen} --generator-layers 1", tmp_path)


def test_layers_are_refused_for_a_generator_that_is_not_the_model(flags):
    with pytest.raises(UserError, match=r"--generator-layers is for .*electra-generator"):
        loop_of(f"{flags['word']} --generator-layers 1")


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
