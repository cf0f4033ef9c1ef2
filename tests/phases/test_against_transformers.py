"""Each phase's loss and every gradient, for each family, against `transformers` in float64."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from engine.models.config import Config
from engine.models.families import family_of
from engine.models.stock_backbone import StockEncoder

from ..checkpoints import PADDING_FREE, STOCK
from ..support import assert_close, gradients, loop_of, metrics, run

EXACT = "--precision fp32 --dropout 0"
PUBLISHED = [
    "answerdotai/ModernBERT-base",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/xlm-roberta-base",
    "sentence-transformers/all-mpnet-base-v2",
    "albert/albert-base-v2",
]
SAME_KERNELS = ("xlm-roberta", "camembert", "deberta-v2", "mpnet", "albert", "xlnet")
every_model = pytest.mark.parametrize(
    "name", [*PADDING_FREE, *STOCK, *(pytest.param(n, marks=pytest.mark.slow) for n in PUBLISHED)]
)


@pytest.fixture
def chosen(name, models, form, device):
    """The flags for one model in one implementation of the ops. The interpreter gets less to do."""
    if device.type == "cpu" and form == "triton" and name in SAME_KERNELS:
        pytest.skip("another model takes the same kernels through the interpreter")
    folder = name if name in PUBLISHED else models / name
    size = "--batch-size 2" if form == "triton" or name in PUBLISHED else ""
    return f"{EXACT} --model {folder} --kernels {form} --device {device.type} {size}"


def double(kind, folder):
    """XLNet makes its position table in fp32 whatever its weights are, so it stays in fp32."""
    model = kind.from_pretrained(folder)
    return model if model.config.model_type == "xlnet" else model.double()


def tensors(sequences, pad_id=0):
    real = torch.arange(sequences.lengths.max()) < torch.from_numpy(sequences.lengths)[:, None]
    batch = {"real": real}
    for name, values in sequences.columns.items():
        flat = torch.from_numpy(values).long() if values.dtype.kind == "i" else torch.tensor(values)
        batch[name] = flat.new_zeros(real.shape).masked_scatter(real, flat)
    return batch | {"ids": batch["ids"].masked_fill(~batch["real"], pad_id)}


def one_by_one(model, tokenizer, sequences, ids=None):
    """The model's first output for each sequence by itself, where no padding can reach it."""
    ids = torch.from_numpy(sequences.columns["ids"]).long() if ids is None else ids
    types = tokenizer("").get("token_type_ids")
    outputs = []
    for row in ids.split(sequences.lengths.tolist()):
        extra = {}
        if types:
            extra["token_type_ids"] = F.pad(torch.tensor([types]), (len(row) - len(types), 0))
        outputs.append(model(input_ids=row[None], **extra)[0][0])
    return outputs


def assert_same_gradients(module, part, model):
    named = dict(model.named_parameters(remove_duplicate=False))
    if isinstance(module, StockEncoder):
        module, names, theirs = module.model, lambda name: [name], named
    elif hasattr(module, "dense") or part == "encoder":
        family = family_of(Config("", model.config.to_dict()))
        names = partial(family.stored_names, part)
        theirs = {name.removeprefix(f"{model.base_model_prefix}."): w for name, w in named.items()}
    else:  # A stock model holds its own head.
        return
    pairs = [
        (weight.grad, torch.cat([gradient_of(theirs[each]) for each in names(name)]))
        for name, weight in module.named_parameters()
    ]
    typical = torch.stack([expected.norm() for _, expected in pairs]).median()
    for actual, expected in pairs:  # Some cancel to zero, such as that of a key's bias.
        assert (actual.cpu() - expected).norm() <= 1e-3 * max(expected.norm(), typical / 10)


def gradient_of(weight):
    return torch.zeros_like(weight) if weight.grad is None else weight.grad


@every_model
def test_word_step(name, chosen, flags, tmp_path):
    loop = loop_of(f"{flags['word']} {chosen} --mask-share 0.3")
    loss, ours, sentences = gradients(loop)[0], loop.phase.model, loop.phase.masked(0)
    loop.phase.export(tmp_path)
    generator = double(hf.AutoModelForMaskedLM, tmp_path / "generator")
    discriminator = double(hf.AutoModel, tmp_path / "model")
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "model")
    if isinstance(ours.generator, StockEncoder):
        generator.get_input_embeddings().weight = discriminator.get_input_embeddings().weight
        generator.get_output_embeddings().weight = discriminator.get_input_embeddings().weight
    elif "embeddings: shared" in ours.description:
        discriminator.embeddings = generator.base_model.embeddings
    columns = {name: torch.from_numpy(values) for name, values in sentences.columns.items()}
    picked, original = columns["chosen"], columns["original"].long()
    plain = tokenizer if isinstance(ours.generator, StockEncoder) else lambda _: {}
    logits = torch.cat(one_by_one(generator, plain, sentences))[picked]
    # Rounding could tip a draw to the next id, so ours are checked against their share and reused.
    with torch.no_grad():
        batch = loop.phase.backend.put(loop.phase.batch(0).passes[0])
        corrupted = loop.phase.generate_and_replace(batch)[1][: sentences.tokens].cpu().long()
    running = F.pad(logits.detach().softmax(1).cumsum(1), (1, 0))
    below, above = running.gather(1, corrupted[picked, None] + torch.arange(2)).unbind(1)
    draws = columns["uniform"][picked]
    assert ((below - 1e-3 < draws) & (draws < above + 1e-3)).all()
    assert corrupted[~picked].equal(original[~picked])

    states = torch.cat(one_by_one(discriminator, tokenizer, sentences, corrupted))
    head = {
        n: w.detach().cpu().to(states.dtype).requires_grad_()
        for n, w in ours.detection_head.named_parameters()
    }
    hidden = F.gelu(F.linear(states, head["dense.weight"], head["dense.bias"]))
    detected = F.linear(hidden, head["out.weight"], head["out.bias"])[:, 0]
    expected = F.cross_entropy(logits, original[picked]) + 50 * F.binary_cross_entropy_with_logits(
        detected, (corrupted != original).to(detected.dtype)
    )
    expected.backward()
    assert_close(loss, expected)
    assert_same_gradients(ours.generator, "encoder", generator)
    assert_same_gradients(ours.generator_head, "generator", generator)
    assert_same_gradients(ours.discriminator, "encoder", discriminator)
    for name, weight in ours.detection_head.named_parameters():
        assert_close(weight.grad, head[name].grad, 1e-3)


def test_electras_own_detection_head(flags, models):
    phase = loop_of(f"{flags['word']} {EXACT}").phase
    theirs, sentences = (
        double(hf.ElectraForPreTraining, models / "electra-discriminator"),
        phase.masked(0),
    )
    batch, padded = phase.backend.put(phase.batch(0).passes[0]), tensors(sentences)
    expected = theirs(padded["ids"], padded["real"], labels=padded["ids"] != padded["original"])
    assert_close(phase.detect(batch, batch["ids"])[0] / sentences.tokens, expected.loss)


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


def check_sentence_step(flags, folder, step, loss, similarity):
    loop = loop_of(f"{flags} --loss {loss} --similarity {similarity}")
    actual, (sequences, ids) = gradients(loop, step)[0], loop.phase.sequences(step)
    size = loop.phase.settings.training.batch_size
    assert len(sequences) == size * (2 if step == 0 else 4)
    model, tokenizer = double(hf.AutoModel, folder), hf.AutoTokenizer.from_pretrained(folder)
    pool = {"xlnet": lambda x: x[-1], "modernbert": lambda x: x.mean(0)}.get(
        model.config.model_type, lambda x: x[0]
    )
    vectors = torch.stack([pool(states) for states in one_by_one(model, tokenizer, sequences)])
    (expected := contrast(vectors, ids, size, loss, similarity)).backward()
    assert_close(actual, expected, 3e-4)
    assert_same_gradients(loop.phase.model, "encoder", model)


@pytest.mark.parametrize("name", [*PADDING_FREE, *STOCK])
def test_sentence_step(name, flags, models):
    given = f"{flags['sentence']} {EXACT} --model {models / name}"
    check_sentence_step(given, models / name, 2, "nll", "cosine")


@pytest.mark.parametrize(
    ("step", "loss", "similarity"),
    [(0, "nll", "cosine"), (2, "nll", "dot"), (2, "triplet", "cosine"), (2, "pairwise", "cosine")],
)
def test_each_sentence_loss(step, loss, similarity, flags, models):
    folder = models / "electra-discriminator"
    check_sentence_step(f"{flags['sentence']} {EXACT}", folder, step, loss, similarity)


@every_model
@pytest.mark.parametrize("aspects", [False, True])
def test_finetune_step(name, aspects, chosen, form, flags, reviews, tmp_path):
    if aspects and form == "triton" and name != "bert":
        pytest.skip("aspects reach the kernels only through BERT's token types")
    header, *rows = reviews.read_text("utf-8").splitlines()
    data = tmp_path / "aspects.tsv"
    data.write_text(
        "\n".join([f"aspect\t{header}", *(f"the plot\t{row}" for row in rows)]), "utf-8"
    )
    loop = loop_of(
        f"{flags['finetune']} {chosen} --train {data if aspects else reviews} --max-length 24"
    )
    loss, phase = gradients(loop)[0], loop.phase
    phase.export(tmp_path)
    model = double(hf.AutoModelForSequenceClassification, tmp_path / "model")
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "model")
    examples = [phase.splits.train[row] for row in phase.rows(0)]
    texts = [[e.text for e in examples]]
    if aspects:
        texts.insert(0, [e.aspect for e in examples])
    cut = "only_second" if aspects else True
    batch = tokenizer(*texts, padding=True, truncation=cut, return_tensors="pt")
    labels = torch.tensor([model.config.label2id[e.label] for e in examples])
    (expected := model(**batch, labels=labels).loss).backward()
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
