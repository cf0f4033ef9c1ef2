"""Other programs' model folders are read as `transformers` and `sentence-transformers` read them."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import engine
from engine.data.files.opening import ASSETS
from engine.errors import UserError

from ..support import assert_close, loop_of, run
from .test_checkpoints import TEXTS, assert_same_embeddings


@pytest.fixture
def folder(models, tmp_path):
    return shutil.copytree(models / "bert", tmp_path / "bert")


def edit_config(folder, **change):
    config = json.loads((folder / "config.json").read_text()) | change
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if v is not None})
    )


@pytest.mark.parametrize("real", ["safetensors", "bin", "shards", "named"])
def test_stray_weights_are_not_read(real, folder):
    stored = load_file(folder / "model.safetensors")
    if real != "safetensors":
        model = hf.BertForPreTraining.from_pretrained(folder)
        (folder / "model.safetensors").unlink()
    if real == "bin":
        torch.save(stored, folder / "pytorch_model.bin")
    elif real == "shards":
        model.save_pretrained(folder, max_shard_size="30KB")
    elif real == "named":
        save_file(stored, folder / "mine.safetensors", {"format": "pt"})
        edit_config(folder, transformers_weights="mine.safetensors")
    stray = {name: torch.randn_like(weight) for name, weight in stored.items()}
    for name in ("model_old.safetensors", "model-00099-of-00099.safetensors"):
        save_file(stray, folder / name)
    torch.save(stray, folder / "pytorch_model_epoch1.bin")
    assert_same_embeddings(folder, TEXTS[:2])


def test_embeddings_that_are_stored_under_the_decoders_name(models, flags, tmp_path):
    folder = shutil.copytree(models / "roberta", tmp_path / "roberta")
    stored = load_file(folder / "model.safetensors")
    stored["lm_head.decoder.weight"] = stored.pop("roberta.embeddings.word_embeddings.weight")
    stored["lm_head.decoder.bias"] = stored.pop("lm_head.bias")
    save_file(stored, folder / "model.safetensors")
    a, b = (
        loop_of(f"{flags['word']} --model {f}").phase.model for f in (folder, models / "roberta")
    )
    torch.testing.assert_close(a.state_dict(), b.state_dict())


def classifier(folder, kind=hf.AutoModelForSequenceClassification, **config):
    kind.from_pretrained(folder, **config).save_pretrained(folder)
    return folder


def test_a_model_for_tokens_only_embeds(folder):
    model = engine.load(classifier(folder, hf.AutoModelForTokenClassification))
    with pytest.raises(UserError, match="not a classifier of whole texts"):
        model.predict(TEXTS)
    assert model.embed(TEXTS).shape == (3, 32)


def test_a_regression_with_several_outputs_gives_a_list(folder):
    classifier(folder, num_labels=2, problem_type="regression")
    (piped,) = hf.pipeline("text-classification", str(folder), device="cpu")(TEXTS[:1], top_k=None)
    expected = [each["score"] for each in sorted(piped, key=lambda each: each["label"])]
    (ours,) = engine.load(folder, precision="fp32").predict(TEXTS[:1])
    assert ours["value"] == pytest.approx(expected, abs=1e-4)


def test_repeated_label_names_lose_no_score(folder):
    classifier(folder, id2label={0: "bad", 1: "bad", 2: "good"})
    piped = hf.pipeline("text-classification", str(folder), device="cpu")(TEXTS[:2], top_k=None)
    for ours, theirs in zip(
        engine.load(folder, precision="fp32").predict(TEXTS[:2]), piped, strict=True
    ):
        assert ours["label"] == theirs[0]["label"] and list(ours["scores"]) == [
            "bad",
            "bad (2)",
            "good",
        ]
        assert sorted(ours["scores"].values()) == pytest.approx(
            sorted(s["score"] for s in theirs), abs=1e-5
        )


@pytest.mark.parametrize(
    "name",
    ["bert", "electra-discriminator", "roberta", "distilbert", "modernbert", "deberta-v3", "xlnet"],
)
def test_a_head_is_kept_by_label_name(name, models, flags, tmp_path):
    folder = shutil.copytree(models / name, tmp_path / name)
    classifier(folder, id2label={0: "POSITIVE", 1: "other", 2: "Negative"})
    said = run(
        f"{flags['finetune']} --model {folder} --lr 1e-9 --seed 2 --no-calibration", tmp_path / "a"
    )
    assert "head: kept for negative, positive; dropped for other" in said
    before = engine.load(folder, precision="fp32").scores(TEXTS)[:, [2, 0]]
    after = engine.load(tmp_path / "a/model", precision="fp32").scores(TEXTS)
    assert_close(after, before / before.sum(1, keepdims=True))

    rows = (f"Text {n},{['positive', 'mixed', 'negative'][n % 3]}\n" for n in range(12))
    (three := tmp_path / "three.csv").write_text("text,label\n" + "".join(rows))
    said = run(
        f"{flags['finetune']} --model {tmp_path}/a/model --lr 1e-9 --no-calibration --train {three}",
        tmp_path / "b",
    )
    grown = engine.load(tmp_path / "b/model", precision="fp32").scores(TEXTS)[:, 1:]
    assert "new for mixed" in said
    assert_close(grown / grown.sum(1, keepdims=True), after)


@pytest.mark.parametrize("mode", ["mean", "max", "cls", "mean_sqrt_len_tokens"])
@pytest.mark.parametrize("normalised", [False, True])
def test_pooling_is_read(mode, normalised, folder, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    steps = [modules.Transformer(str(folder), max_seq_length=40), modules.Pooling(32, mode)]
    theirs = library.SentenceTransformer(
        modules=steps + [modules.Normalize()] * normalised, device="cpu"
    )
    theirs.save(str(tmp_path / "saved"))
    assert_close(
        engine.load(tmp_path / "saved", precision="fp32").embed(TEXTS), theirs.encode(TEXTS)
    )


def test_pooling_is_exported(folder, flags, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    library.SentenceTransformer(str(folder), device="cpu").save(str(start := tmp_path / "mean"))
    for phase, mode in (("word", "mean"), ("sentence", "cls"), ("finetune", "cls")):
        run(f"{flags[phase]} --model {start}", tmp_path / phase)
        theirs = library.SentenceTransformer(str(tmp_path / phase / "model"), device="cpu")
        assert theirs[1].pooling_mode == mode
        assert_close(
            engine.load(tmp_path / phase / "model", precision="fp32").embed(TEXTS),
            theirs.encode(TEXTS),
        )


def test_a_tokenizer_that_is_only_a_sentencepiece_file(models, tmp_path):
    """DeBERTa-v3 is published so."""
    sentencepiece = pytest.importorskip("sentencepiece")
    folder = shutil.copytree(models / "deberta-v3", tmp_path / "deberta")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"vocab_type": "spm", "model_max_length": 130}')
    special = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    sentencepiece.SentencePieceTrainer.train(
        input=str(ASSETS / "mr/valid.tsv"),
        model_prefix=str(folder / "spm"),
        vocab_size=300,
        minloglevel=2,
        **{f"{role}_id": n for n, role in enumerate(special)},
        **{f"{role}_piece": piece for role, piece in special.items()},
    )
    assert_same_embeddings(folder)


def test_a_table_is_no_list_of_texts(folder):
    import datasets
    import pandas

    model, columns = engine.load(classifier(folder)), {"text": TEXTS}
    frame = pandas.DataFrame(columns, index=[7, 3, 5])
    for table in (columns, frame, datasets.Dataset.from_dict(columns), set(TEXTS)):
        for method in (model.predict, model.scores, model.embed):
            with pytest.raises(TypeError, match="expected a list of str"):
                method(table)
    assert model.predict(frame["text"]) == model.predict(np.array(TEXTS)) == model.predict(TEXTS)


def test_what_cannot_be_loaded_is_named(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("good 9\nfilm 8\n")
    (folder / "bpe.codes").write_text("g o 5\n")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertweetTokenizer"}')
    with pytest.raises(UserError, match="BertweetTokenizer, a slow tokenizer"):
        engine.load(folder)
    edit_config(folder, model_type=None)
    with pytest.raises(UserError, match='has no "model_type"'):
        engine.load(folder)
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match="PEFT adapter"):
        engine.load(folder)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("GatedRepoError", "gated.*hf auth login"),
        ("RevisionNotFoundError", "no revision v2"),
        ("RepositoryNotFoundError", "no model on the Hub"),
    ],
)
def test_a_refusal_by_the_hub_is_named(error, message):
    from huggingface_hub import errors

    raised = getattr(errors, error)("refused", response=mock.MagicMock(headers={}))
    with (
        mock.patch("huggingface_hub.snapshot_download", side_effect=raised),
        pytest.raises(UserError, match=message),
    ):
        engine.load("someone/model", revision="v2")


def test_every_file_comes_from_the_revision(folder, flags):
    with mock.patch("huggingface_hub.snapshot_download", return_value=folder) as download:
        loop_of(f"{flags['word']} --model someone/model --revision v2")
    assert {call.kwargs["revision"] for call in download.call_args_list} == {"v2"}


def test_a_cache_that_transformers_filled_is_enough_offline(folder):
    from huggingface_hub.errors import IncompleteSnapshotError

    incomplete = IncompleteSnapshotError("modules.json is missing", str(classifier(folder)))
    with mock.patch("huggingface_hub.snapshot_download", side_effect=incomplete):
        model = engine.load("someone/model")
    assert model.predict(TEXTS) == engine.load(folder).predict(TEXTS)
    with pytest.raises(UserError, match="pooling files"):
        model.embed(TEXTS)
