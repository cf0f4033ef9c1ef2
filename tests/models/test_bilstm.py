import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine.data.ragged import Ragged
from engine.errors import UserError
from engine.models.config import Config
from engine.models.families.bilstm import WIDTH, Lstm, new_config, time_major
from engine.models.weights import Weights

from ..support import assert_close, run, weights


def alone(classifier, ids):
    model, head = classifier.encoder, classifier.head
    states, (last, _) = model.lstm(model.words.weight[ids])
    pooled = last[-2:].reshape(2 * WIDTH)
    if model.weighs_tokens:
        pooled = model.score(states)[:, 0].softmax(0) @ states
    return head.out(head.dense(pooled).relu())


@pytest.mark.parametrize("attention", [False, True])
@given(
    texts=st.lists(st.lists(st.integers(0, 49), min_size=1, max_size=20), min_size=1, max_size=6),
    gpu_layout=st.booleans(),
)
def test_each_text_matches_nn_lstm_on_that_text_alone(attention, texts, gpu_layout):
    family, ragged = Lstm(Config("", new_config(50, attention))), Ragged.of(ids=texts)
    model = family.classifier(Weights("", {}, from_scratch=True), 3, seed=0)
    arrays = ragged.packed(lambda tokens: tokens + 3, len(texts) + 2 * gpu_layout)
    arrays |= time_major(ragged, len(arrays["ids"]), len(arrays["first"]), gpu_layout)
    actual = model({n: torch.from_numpy(a) for n, a in arrays.items()}, torch.float32)[: len(texts)]
    expected = torch.stack([alone(model, torch.tensor(ids)) for ids in texts])
    assert_close(actual, expected)
    grads = []
    for logits in (actual, expected):
        model.zero_grad()
        logits.sin().sum().backward()
        grads.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
    assert_close(*grads)


def test_a_trained_one_is_fine_tuned_further_but_not_pre_trained(flags, tmp_path):
    run(flags["bilstm"], tmp_path / "a")
    start = f"--model {tmp_path}/a/model"
    assert "head: kept for negative, positive" in run(
        f"{flags['bilstm']} {start} --lr 1e-9", tmp_path / "b"
    )
    assert_close(weights(tmp_path / "b"), weights(tmp_path / "a"))
    with pytest.raises(UserError, match="only for --phase finetune"):
        run(f"{flags['word']} {start}", tmp_path / "c")
