"""Reading and exporting Hugging Face folders."""

import json
import os
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import engine
from engine.errors import UserError

from ..checkpoints import PADDING_FREE, STOCK
from ..support import assert_close, loop_of, run

TEXTS = ["A good, well-made film.", "dull", "Café [MASK] 12 " * 60]


def load_whole(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model


def assert_same_embeddings(folder, texts=TEXTS, pooling="cls"):
    batch = hf.AutoTokenizer.from_pretrained(folder)(
        texts, padding=True, truncation=True, return_tensors="pt"
    )
    states, mask = (
        hf.AutoModel.from_pretrained(folder)(**batch)[0],
        batch["attention_mask"][..., None],
    )
    expected = {
        "cls": states[:, 0],
        "last": states[:, -1],
        "mean": (states * mask).sum(1) / mask.sum(1),
    }[pooling]
    assert_close(engine.load(folder, precision="fp32").embed(texts), expected)


def assert_predicts_as_pipeline(folder):
    classify = hf.pipeline("text-classification", str(folder), device="cpu")
    piped = classify(TEXTS, top_k=None, truncation=True)
    for ours, theirs in zip(
        engine.load(folder, precision="fp32").predict(TEXTS), piped, strict=True
    ):
        assert ours["label"] == theirs[0]["label"]
        assert ours["scores"] == pytest.approx({s["label"]: s["score"] for s in theirs}, abs=2e-5)


@pytest.mark.parametrize("name", [*PADDING_FREE, *STOCK])
def test_each_phase_exports_what_transformers_loads(name, flags, models, tmp_path):
    start, pooling = models / name, "last" if name == "xlnet" else "cls"
    for phase in ("word", "sentence", "finetune"):
        said = run(f"{flags[phase]} --model {start}", tmp_path / phase)
        assert f"path: {'transformers' if name in STOCK else 'padding-free'}" in said
        start = tmp_path / phase / "model"
        if name == "modernbert" and phase != "word":
            pooling = "mean"
        assert_same_embeddings(start, pooling=pooling)
        assert str(tmp_path) not in (start / "README.md").read_text()
    assert "test accuracy" not in said and "valid accuracy" in said
    load_whole(hf.AutoModelForMaskedLM, tmp_path / "word/generator")
    (kept,) = json.loads((models / name / "config.json").read_text())["architectures"]
    load_whole(getattr(hf, kept), tmp_path / "sentence/model")
    load_whole(hf.AutoModelForSequenceClassification, start)
    assert_predicts_as_pipeline(start)


def test_bert_keeps_its_pooler_and_its_detection_head(flags, models, tmp_path):
    assert "detection head: new" in run(f"{flags['word']} --model {models}/bert", tmp_path / "a")
    before, after = (
        load_file(f / "model.safetensors") for f in (models / "bert", tmp_path / "a/model")
    )
    assert torch.equal(before["bert.pooler.dense.weight"], after["bert.pooler.dense.weight"])
    said = run(f"{flags['word']} --model {tmp_path}/a/model", tmp_path / "b")
    assert f"generator: {tmp_path}/a/generator, embeddings: shared, detection head: loaded" in said


@pytest.fixture
def folder(models, tmp_path):
    return shutil.copytree(models / "bert", tmp_path / "bert")


def test_bin_weights_load_and_pickled_code_does_not_run(folder, tmp_path):
    expected, stored = engine.load(folder).embed(TEXTS), load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    torch.save(stored, folder / "pytorch_model.bin")
    assert (engine.load(folder).embed(TEXTS) == expected).all()

    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(stored | {"extra": Code()}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="more than tensors"):
        engine.load(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "is a gpt2 model, which is a decoder"),
        ({"model_type": "t5"}, "is a t5 model, which is an encoder-decoder"),
        ({"model_type": "bart"}, "is a bart model, which is an encoder-decoder"),
        ({"model_type": "vit"}, "is not a plain text encoder"),
        ({"is_decoder": True}, "is set up as a decoder"),
        ({"model_type": "novel", "auto_map": {"AutoModel": "code.Model"}}, "never runs"),
        ({"model_type": "yoso"}, "never runs"),
        ({"model_type": "novel"}, "unknown to the installed version"),
        ({"quantization_config": {}}, "is quantised"),
        ({"position_embedding_type": "alibi"}, "position_embedding_type is alibi"),
        ({"hidden_act": "relu", "num_hidden_layers": 3}, r"encoder\.layer\.2.*has none"),
        ({"hidden_act": "relu", "intermediate_size": 8}, "do not fit its config"),
        ({"num_hidden_layers": 3}, r"encoder\.layer\.2.*has none"),
        ({"sentiwsp": {"format": 2}}, "format version 2"),
    ],
)
def test_other_models_are_refused_by_name(change, message, folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(UserError, match=message):
        engine.load(folder)


def test_half_a_head_is_an_error(folder, flags):
    stored = load_file(folder / "model.safetensors")
    del stored["cls.predictions.transform.LayerNorm.bias"]
    save_file(stored, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"transform\.LayerNorm\.bias"):
        loop_of(f"{flags['word']} --model {folder}")


def test_each_weight_has_its_lr_and_decay(flags):
    groups = loop_of(f"{flags['finetune']} --layer-decay 0.5").phase.groups()
    expected = {
        "head.out.weight": (0.01, 1),
        "encoder.layers.1.qkv.weight": (0.01, 0.5),
        "encoder.layers.0.norm_after_mlp.weight": (0, 0.25),
        "encoder.project.bias": (0, 0.125),
        "encoder.embeddings.words.weight": (0.01, 0.125),
    }
    assert {name: groups[name][:2] for name in expected} == expected
    word = loop_of(flags["word"]).phase
    assert len(word.groups()) == len({id(weight) for weight in word.model.parameters()})


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "answerdotai/ModernBERT-base",
        "albert/albert-base-v2",
    ],
)
def test_published_weights(name):
    assert_same_embeddings(name)


@pytest.mark.slow
def test_a_published_classifier():
    assert_predicts_as_pipeline("distilbert/distilbert-base-uncased-finetuned-sst-2-english")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
def test_published_pooling(name):
    name = f"sentence-transformers/{name}"
    expected = pytest.importorskip("sentence_transformers").SentenceTransformer(name).encode(TEXTS)
    assert_close(engine.load(name, precision="fp32").embed(TEXTS), expected)
