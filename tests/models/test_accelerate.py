"""`engine.accelerate` against the same model without it."""

import copy
import inspect
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import engine
from engine.models.block import Block

from ..checkpoints import PADDING_FREE
from ..support import assert_close

pytestmark = pytest.mark.filterwarnings("error:engine.accelerate")
CLASSIFIER = hf.AutoModelForSequenceClassification


def pair(folder, kind=CLASSIFIER, **config):
    stock = kind.from_pretrained(folder, **config)
    return engine.accelerate(copy.deepcopy(stock)), stock


def batch_of(model, lengths=(19, 3, 11, 1)):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(5, 300, mask.shape).masked_fill(~mask, model.config.pad_token_id)
    return {"input_ids": ids, "attention_mask": mask.long()}


def gradient(model):
    weights = (w for w in model.parameters() if w.grad is not None)
    return torch.cat([w.grad.flatten().cpu() for w in weights])


def assert_same(ours, stock, batch, tolerance=2e-4):
    losses = []
    for model in (ours, stock):
        model.zero_grad()
        losses.append(model(**{n: v.to(model.device) for n, v in batch.items()}).loss)
        losses[-1].backward()
    assert_close(*losses, tolerance)
    assert_close(gradient(ours), gradient(stock), tolerance)


@pytest.fixture
def blocks(monkeypatch):
    """The rows that each call of one of our blocks finished."""
    calls, forward = [], Block.forward

    def counted(*args):
        calls.append(len((result := forward(*args))[0]))
        return result

    monkeypatch.setattr(Block, "forward", counted)
    return calls


@pytest.fixture
def bert(models):
    ours, stock = pair(models / "bert")
    return ours, stock, batch_of(stock) | {"labels": torch.tensor([0, 1, 1, 0])}


@pytest.mark.parametrize("name", PADDING_FREE)
@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "MaskedLM"])
def test_losses_and_gradients_are_stocks(name, head, models, blocks):
    ours, stock = pair(models / name, getattr(hf, f"AutoModelFor{head}"))
    batch = batch_of(stock)
    labels = (batch["input_ids"] % 2).masked_fill(batch["attention_mask"] == 0, -100)
    assert_same(ours, stock, batch | {"labels": labels[:, 0] if "Sequence" in head else labels})
    assert len(blocks) == stock.config.num_hidden_layers
    assert type(ours) is type(stock) and list(ours.state_dict()) == list(stock.state_dict())
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)


@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_every_form_of_the_ops(name, models, device):
    ours, stock = pair(models / name)
    batch = batch_of(stock, (5, 2)) | {"labels": torch.tensor([0, 1])}
    assert_same(ours.to(device), stock, batch)


@pytest.mark.parametrize(
    "name", ["bert", "roberta", "electra-discriminator", "distilbert", "modernbert"]
)
def test_a_base_model_gives_the_usual_outputs(name, models):
    ours, stock = pair(models / name, hf.AutoModel)

    @given(st.lists(st.integers(1, 24), min_size=1, max_size=4), st.booleans())
    @torch.inference_mode()
    def check(lengths, extras):
        batch = batch_of(stock, lengths)
        ids, real = batch["input_ids"], batch["attention_mask"].bool()
        if extras:
            batch["inputs_embeds"] = stock.get_input_embeddings()(batch.pop("input_ids"))
            batch["position_ids"] = 2 * torch.arange(1, ids.shape[1] + 1)[None]
            batch |= {"token_type_ids": ids % 2} if name == "bert" else {}
        found, expected = ours(**batch), stock(**batch)
        assert type(found) is type(expected) and found.keys() == expected.keys()
        assert_close(found[0][real], expected[0][real])
        assert not found[0][~real].any()
        assert_close(found.get("pooler_output", 0), expected.get("pooler_output", 0))

    check()
    ids = batch_of(stock, (4, 4))["input_ids"]
    found = ours(ids, return_dict=False)
    assert isinstance(found, tuple)
    assert_close(found[0], stock(ids)[0])


def test_other_heads(models, blocks):
    ours, stock = pair(models / "bert", hf.AutoModelForMultipleChoice)
    batch = {name: values.view(2, 2, -1) for name, values in batch_of(stock).items()}
    assert_same(ours, stock, batch | {"labels": torch.tensor([0, 1])})
    assert blocks == [48, 4]
    ours, stock = pair(models / "electra-discriminator", hf.AutoModelForPreTraining)
    assert_same(ours, stock, (batch := batch_of(stock)) | {"labels": batch["input_ids"] % 2})


def test_a_loss_that_reads_the_padding_is_stocks(models):
    ours, stock = pair(models / "bert", hf.AutoModelForQuestionAnswering)
    answers = dict.fromkeys(("start_positions", "end_positions"), torch.tensor([1, 2]))
    assert_same(ours, stock, batch_of(stock, (6, 6)) | answers)
    with pytest.warns(match="states of the padding"):
        assert_same(ours, stock, batch_of(stock, (6, 3)) | answers)
    ours, stock = pair(models / "bert", hf.AutoModelForTokenClassification)
    with pytest.warns(match="states of the padding"):
        assert_same(ours, stock, (batch := batch_of(stock)) | {"labels": batch["input_ids"] % 2})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_autocast_and_half_weights(name, dtype, models):
    ours, stock = pair(models / name)
    batch = batch_of(stock) | {"labels": torch.tensor([0, 1, 1, 0])}
    stock(**batch).loss.backward()
    for cast in (True, False):
        ours.to(torch.float32 if cast else dtype).zero_grad()
        with torch.autocast("cpu", dtype, cast):
            ours(**batch).loss.backward()
        assert_close(gradient(ours), gradient(stock), 0.1)
        assert all(weight.grad.dtype == weight.dtype for weight in ours.parameters())


def test_dropout_follows_the_mode_and_the_seed_under_checkpointing_too(bert, blocks):
    ours, _, batch = bert

    def step(seed):
        torch.manual_seed(seed)
        ours.zero_grad()
        ours(**batch).loss.backward()
        return gradient(ours)

    assert torch.equal(step(0), step(1))
    ours.bert.encoder.train()
    assert not torch.equal(step(0), step(1))
    ours.train()
    plain = step(0)
    ours.activation_checkpointing_enable()
    blocks.clear()
    assert torch.equal(step(0), plain) and len(blocks) == 4


def test_autograd_sees_the_gradients(bert):
    ours, stock, batch = bert
    for model in (ours, stock):
        model.bert.embeddings.requires_grad_(False)
        model.bert.encoder.layer[0].attention.self.key.requires_grad_(False)
        loss = model(**batch).loss + model(batch["input_ids"][:1]).logits.square().sum()
        torch.autograd.grad(loss, model.bert.encoder.layer[1].output.dense.bias, retain_graph=True)
        assert all(weight.grad is None for weight in model.parameters())
        loss.backward()
    assert_close(gradient(ours), gradient(stock))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(
            ours(**batch).loss, ours.bert.encoder.layer[0].output.dense.bias, create_graph=True
        )


def test_copies_have_their_own_weights(bert, tmp_path, blocks):
    ours, stock, batch = bert
    twin, replica = copy.deepcopy(ours), ours.bert._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica
    ours.save_pretrained(tmp_path)
    unpickled = pickle.loads(pickle.dumps(ours))
    ours.bert.encoder.layer[0].output.dense.weight.data.zero_()
    for other in (twin, CLASSIFIER.from_pretrained(tmp_path), engine.accelerate(unpickled)):
        assert_same(other, stock, batch)
    assert len(blocks) == 4 and engine.accelerate(twin) is twin


class Adapted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x.flip(-1)


def _adapt(model):
    model.bert.encoder.layer[1].attention.self.query.__class__ = Adapted


def _hook(model):
    model.bert.encoder.layer[0].output.register_forward_hook(lambda _m, _i, y: 2 * y)


def _truncate(model):
    del model.bert.encoder.layer[1]


@pytest.mark.parametrize(
    ("change", "arguments", "reason"),
    [
        (_adapt, {}, r"layer.1.attention.self.query \(.*Adapted\)"),
        (_hook, {}, "layer.0.output has a hook"),
        (_truncate, {}, "fewer layers"),
        (nn.Module.double, {}, "float64"),
        (id, {"output_attentions": True}, "attention maps"),
        (id, {"output_hidden_states": True}, "every layer's states"),
        (id, {"attention_mask": torch.ones(4, 19).tril(2).flip(1)}, "not all at the end"),
        (id, {"attention_mask": None, "position_ids": torch.arange(19)[None] % 7}, "packed"),
    ],
)
def test_the_rest_runs_the_stock_way_and_says_so_once(change, arguments, reason, models):
    ours, stock = pair(models / "bert", attn_implementation="eager")
    change(ours), change(stock)
    batch = batch_of(stock) | arguments
    with pytest.warns(match=reason):
        ours(**batch)
    found, expected = ours(**batch), stock(**batch)
    assert found.keys() == expected.keys() and torch.equal(found.logits, expected.logits)
    if arguments:
        ours(**batch_of(stock))


def test_a_hook_on_the_base_model_sees_every_token(bert):
    *both, batch = bert
    seen = []
    for model in both:
        model.bert.register_forward_hook(lambda _m, _i, out: seen.append(out[0][0]))
        model(**batch)
    assert_close(*seen)


def test_other_models_and_other_things(models):
    for name, config in (
        ("mpnet", {}),
        ("bert", {"hidden_act": "relu"}),
        ("bert", {"is_decoder": True}),
    ):
        model = hf.AutoModel.from_pretrained(models / name, **config)
        state = torch.get_rng_state()
        with pytest.warns(match="runs the stock way, since .*(mpnet|relu|decoder)"):
            assert engine.accelerate(model) is model and "forward" not in vars(model)
        assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(TypeError, match="model is a str"):
        engine.accelerate("bert-base-uncased")


def test_trainer_takes_the_same_steps(models, tmp_path, blocks):
    both = pair(models / "bert", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    tokenizer = hf.AutoTokenizer.from_pretrained(models / "bert")
    rows = [{**tokenizer("the film " * n), "label": n % 2, "note": "unused"} for n in range(8)]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "optim": "sgd"}
    arguments = hf.TrainingArguments(tmp_path, learning_rate=0.1, use_cpu=True, **options)
    logits = []
    for model in both:
        trainer = hf.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
        trainer.train()
        logits.append(trainer.predict(rows).predictions)
    assert_close(*logits, 1e-3)
    assert len(blocks) == 26


def test_sentence_transformers(models, blocks):
    stock = pytest.importorskip("sentence_transformers").SentenceTransformer(str(models / "bert"))
    texts = ["a fine film", "it is not what the story was about"]
    assert_close(engine.accelerate(copy.deepcopy(stock)).encode(texts), stock.encode(texts))
    assert blocks


def test_ddp_reduces_every_gradient(bert, tmp_path):
    ours, stock, batch = bert

    def halved(_, bucket):
        (done := torch.futures.Future()).set_result(bucket.buffer() / 2)
        return done

    dist.init_process_group("gloo", (tmp_path / "group").as_uri(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(ours)
        wrapped.register_comm_hook(None, halved)
        for _ in range(2):
            wrapped.zero_grad()
            wrapped(**batch).loss.backward()
    finally:
        dist.destroy_process_group()
    stock(**batch).loss.backward()
    assert_close(2 * gradient(ours), gradient(stock))


def test_compiling_and_tracing(bert, blocks):
    ours, stock, batch = bert
    assert_close(torch.compile(ours, backend="eager")(**batch).loss, stock(**batch).loss)
    assert blocks
    del batch["labels"]
    with warnings.catch_warnings(action="ignore"):
        exported = torch.export.export(ours, (), batch).module()
    other = batch_of(stock, (2, 19, 19, 7))
    assert_close(exported(**other).logits, stock(**other).logits)
