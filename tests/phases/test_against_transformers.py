"""Each phase's loss and every gradient, against `transformers` in float64."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from engine.models.config import Config
from engine.models.families import family_of
from engine.models.pretrained import detection_names

from ..support import assert_close, gradients, loop_of, metrics, run

EXACT = "--precision fp32 --dropout 0"
FAMILIES = {"electra": "electra-discriminator", "bert": "bert", "roberta": "roberta"}


def tensors(sequences, pad_id=0):
    real = torch.arange(sequences.lengths.max()) < torch.from_numpy(sequences.lengths)[:, None]
    batch = {"real": real}
    for name, values in sequences.columns.items():
        flat = torch.from_numpy(values).long() if values.dtype.kind == "i" else torch.tensor(values)
        batch[name] = flat.new_zeros(real.shape).masked_scatter(real, flat)
    return batch | {"ids": batch["ids"].masked_fill(~batch["real"], pad_id)}


def assert_same_gradients(module, part, model):
    family = family_of(Config("", model.config.to_dict()))
    names = detection_names if part == "detection" else partial(family.stored_names, part)
    named = model.named_parameters(remove_duplicate=False)
    theirs = {name.removeprefix(f"{model.base_model_prefix}."): weight for name, weight in named}
    for name, weight in module.named_parameters():
        expected = torch.cat([theirs[each].grad for each in names(name)])
        assert_close(weight.grad, expected, 3e-4)


def test_word_step(flags, models):
    loop = loop_of(f"{flags['word']} {EXACT}")
    loss, ours, batch = gradients(loop)[0], loop.phase.model, tensors(loop.phase.masked(0))
    generator = hf.ElectraForMaskedLM.from_pretrained(models / "electra-generator").double()
    discriminator = hf.ElectraForPreTraining.from_pretrained(
        models / "electra-discriminator"
    ).double()
    discriminator.electra.embeddings = generator.electra.embeddings
    chosen, original = batch["chosen"], batch["original"]
    generated = generator(batch["ids"], batch["real"], labels=original.masked_fill(~chosen, -100))
    samples = (generated.logits.softmax(-1).cumsum(-1) <= batch["uniform"][..., None]).sum(-1)
    corrupted = torch.where(chosen, samples, original)
    detected = discriminator(corrupted, batch["real"], labels=corrupted != original)
    (expected := generated.loss + 50 * detected.loss).backward()
    assert_close(loss, expected)
    assert_same_gradients(ours.generator, "encoder", generator)
    assert_same_gradients(ours.generator_head, "generator", generator)
    assert_same_gradients(ours.discriminator, "encoder", discriminator)
    assert_same_gradients(ours.detection_head, "detection", discriminator)


def contrast(vectors, ids, size, loss, similarity):
    vectors = F.normalize(vectors) if similarity == "cosine" else vectors
    losses = []
    for n, query in enumerate(vectors[:size]):
        scores, each = vectors[size:] @ query, len(ids) // size - 1
        near, far = scores[n], scores[size + n * each :][:each]
        if loss == "nll":
            counted = [m for m in range(len(ids)) if m == n or ids[m] != ids[n]]
            scale = 20 if similarity == "cosine" else 1
            losses.append((scale * scores[counted]).logsumexp(0) - scale * near)
        elif loss == "triplet":
            losses.append((0.2 - near + far).clamp_min(0).mean())
        else:
            losses.append(-((1 + near) / 2).log() - (1 - (1 + far) / 2).log().sum())
    return sum(losses) / size


@pytest.mark.parametrize(
    ("family", "step", "loss", "similarity"),
    [
        ("electra", 0, "nll", "cosine"),
        ("roberta", 2, "nll", "cosine"),
        ("bert", 2, "nll", "dot"),
        ("electra", 2, "triplet", "cosine"),
        ("electra", 2, "pairwise", "cosine"),
    ],
)
def test_sentence_step(family, step, loss, similarity, flags, models):
    folder = models / FAMILIES[family]
    loop = loop_of(
        f"{flags['sentence']} {EXACT} --model {folder} --loss {loss} --similarity {similarity}"
    )
    actual, (sequences, ids) = gradients(loop, step)[0], loop.phase.sequences(step)
    assert len(sequences) == 6 * (2 if step == 0 else 4)
    model = hf.AutoModel.from_pretrained(folder).double()
    batch = tensors(sequences, model.config.pad_token_id)
    expected = contrast(model(batch["ids"], batch["real"])[0][:, 0], ids, 6, loss, similarity)
    expected.backward()
    assert_close(actual, expected)
    assert_same_gradients(loop.phase.model, "encoder", model)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("aspects", [False, True])
def test_finetune_step(family, aspects, flags, models, reviews, tmp_path):
    header, *rows = reviews.read_text("utf-8").splitlines()
    data = tmp_path / "aspects.tsv"
    data.write_text(
        "\n".join([f"aspect\t{header}", *(f"the plot\t{row}" for row in rows)]), "utf-8"
    )
    chosen = f"--model {models / FAMILIES[family]} --train {data if aspects else reviews}"
    loop = loop_of(f"{flags['finetune']} {EXACT} {chosen} --max-length 24")
    loss, phase = gradients(loop)[0], loop.phase
    phase.export(tmp_path)
    model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model").double()
    examples = [phase.splits.train[row] for row in phase.rows(0)]
    texts = [[e.aspect for e in examples]] * aspects + [[e.text for e in examples]]
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "model")
    cut = "only_second" if aspects else True
    batch = tokenizer(*texts, padding=True, truncation=cut, return_tensors="pt")
    expected = model(
        **batch, labels=torch.tensor([model.config.label2id[e.label] for e in examples])
    ).loss
    expected.backward()
    assert_close(loss, expected)
    assert_same_gradients(phase.model.encoder, "encoder", model)
    assert_same_gradients(phase.model.head, "classifier", model)


def test_whole_updates_match_torch_adamw(flags, tmp_path):
    chosen = f"{flags['finetune']} {EXACT}"
    phase = loop_of(chosen).phase
    phase.export(tmp_path)
    model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model").double()
    groups = [{"params": [w], "weight_decay": 0.01 * (w.dim() > 1)} for w in model.parameters()]
    optimizer, losses = torch.optim.AdamW(groups, eps=1e-6), []
    for step, share in enumerate([1, *np.arange(9, 0, -1) / 9]):
        texts, labels = phase.encoded["train"]
        batch, labels = tensors(texts.take(phase.rows(step))), labels[phase.rows(step)]
        loss = model(batch["ids"], batch["real"], labels=torch.from_numpy(labels)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * share
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    run(f"{chosen} --log-every 1", tmp_path / "run")
    assert_close([line["loss"] for line in metrics(tmp_path / "run")], losses)
