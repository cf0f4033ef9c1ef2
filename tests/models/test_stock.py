"""Encoders that run as `transformers` has them."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import engine
from engine.data.ragged import length_groups
from engine.runtime.backend import Backend

from ..checkpoints import SIZES, STOCK
from ..support import assert_close, gradients, loop_of, run, stop_before, weights
from .test_checkpoints import TEXTS, assert_predicts_as_pipeline
from .test_third_party import classifier, edit_config


@given(
    st.lists(st.integers(1, 200), min_size=1, max_size=30), st.integers(1, 4), st.integers(0, 300)
)
def test_groups_hold_each_row_once_and_cost_no_more_than_one(lengths, most, cost):
    lengths = np.array(lengths)
    groups = length_groups(lengths, most, cost)
    assert len(groups) <= most and sorted(np.concatenate(groups)) == list(range(len(lengths)))
    price = sum(len(rows) * lengths[rows].max() + cost for rows in groups)
    assert price <= len(lengths) * lengths.max() + cost


@pytest.mark.parametrize(
    ("phase", "name"), [("word", "albert"), ("sentence", "xlnet"), ("finetune", "deberta-v3")]
)
def test_a_resume_is_exact_with_dropout_on(phase, name, flags, models, tmp_path, monkeypatch):
    chosen = f"{flags[phase]} --model {models / name} --save-every 1 --dropout 0.2"
    assert "self-check: " in run(f"{chosen} --self-check on", tmp_path / "whole")
    with stop_before(monkeypatch, 6):
        run(chosen, tmp_path / "broken")
    torch.manual_seed(1)
    before = torch.get_rng_state()
    assert "resuming from step 6" in run(chosen, tmp_path / "broken")
    assert weights(tmp_path / "whole").equal(weights(tmp_path / "broken"))
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize("name", STOCK)
def test_saving_memory_keeps_the_gradient(name, flags, models):
    chosen = f"{flags['sentence']} --model {models / name} --precision fp32"
    for dropout, saving in ((0.2, "--activation-checkpointing"), (0, "--micro-batch-size 5")):
        whole, saved = (
            gradients(loop_of(f"{chosen} --dropout {dropout} {f}"))[1] for f in ("", saving)
        )
        assert_close(saved, whole)


def test_a_pass_drops_the_same_values_each_time_and_none_without_keys(flags, models):
    phase = loop_of(f"{flags['sentence']} --model {models}/mpnet").phase
    batch = phase.backend.put(phase.batch(0).passes[0])
    embed = partial(phase.model.pooled, dtype=phase.backend.dtype)
    plain = {name: values for name, values in batch.items() if name != "keys"}
    assert embed(batch).equal(embed(batch))
    assert not embed(batch).equal(embed(batch | {"keys": batch["keys"] + 1}))
    assert embed(plain).equal(embed(plain)) and not embed(plain).equal(embed(batch))


def test_it_turns_cuda_graphs_off_and_says_so(flags, models):
    backend = Backend(torch.device("cpu"), torch.float32, graphs=True)
    phase = loop_of(f"{flags['finetune']} --model {models}/albert", backend).phase
    assert "CUDA graphs: off" in phase.backend.describe()


def test_layers_have_their_own_lr(flags, models):
    groups = loop_of(f"{flags['finetune']} --model {models}/xlnet --layer-decay 0.5").phase.groups()
    expected = {
        "logits_proj.weight": (0.01, 1),
        "transformer.layer.1.ff.layer_1.weight": (0.01, 0.5),
        "transformer.layer.0.rel_attn.r_r_bias": (0, 0.25),
        "transformer.word_embedding.weight": (0.01, 0.125),
    }
    assert {name: groups[f"encoder.model.{name}"][:2] for name in expected} == expected


def test_a_bert_that_our_encoder_cannot_compute_takes_this_path(models, flags, tmp_path):
    folder = shutil.copytree(models / "bert", tmp_path / "bert")
    edit_config(folder, hidden_act="relu")
    said = run(f"{flags['finetune']} --model {folder}", tmp_path / "run")
    assert "path: transformers" in said and "its hidden_act is relu" in said
    assert_predicts_as_pipeline(tmp_path / "run/model")


@pytest.mark.parametrize("kind", ["fnet", "deberta"])
def test_models_that_notice_padding_or_fail_in_bf16(kind, models, tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(models / "distilbert")
    config = hf.AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), pooler_hidden_size=32, **SIZES
    )
    hf.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    tokenizer_config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps(tokenizer_config | {"model_max_length": 130})
    )
    assert_predicts_as_pipeline(tmp_path)
    exact = engine.load(tmp_path, precision="fp32").scores(TEXTS)
    assert_close(engine.load(tmp_path, precision="bf16").scores(TEXTS), exact, 0.1)


def test_code_that_a_model_names_is_never_run(models, tmp_path):
    folder = classifier(shutil.copytree(models / "albert", tmp_path / "albert"))
    expected = engine.load(folder).predict(TEXTS)
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    kinds = ("AutoConfig", "AutoModel", "AutoModelForSequenceClassification")
    edit_config(
        folder, auto_map=dict.fromkeys(kinds, "custom.Model"), attn_implementation="someone/kernel"
    )
    assert engine.load(folder).predict(TEXTS) == expected
    assert not (tmp_path / "ran").exists()


def test_heads_that_did_not_train_go_on_with_no_stale_copy_of_the_word_table(
    models, flags, tmp_path
):
    folder = shutil.copytree(models / "mpnet", tmp_path / "mpnet")
    model = hf.AutoModelForMaskedLM.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")  # This holds both tied names.
    run(f"{flags['sentence']} --model {folder}", tmp_path / "run")
    after = hf.AutoModelForMaskedLM.from_pretrained(tmp_path / "run/model")
    assert after.lm_head.dense.weight.equal(model.lm_head.dense.weight)
    assert after.lm_head.decoder.weight.equal(after.get_input_embeddings().weight)
    assert not after.lm_head.decoder.weight.equal(model.lm_head.decoder.weight)


@pytest.mark.parametrize("name", ["deberta-v3", "albert"])  # One bare encoder, and one with heads.
def test_the_detection_head_lasts_through_later_phases(name, flags, models, tmp_path):
    run(f"{flags['word']} --model {models / name}", tmp_path / "word")
    run(f"{flags['sentence']} --model {tmp_path}/word/model", tmp_path / "sentence")
    again = loop_of(f"{flags['word']} --model {tmp_path}/sentence/model").phase.model
    stored = load_file(tmp_path / "word/model/detection_head.safetensors")
    assert again.detection_head.dense.weight.equal(stored["discriminator_predictions.dense.weight"])
