"""How texts are batched for scoring, and how close calls are scored again."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from engine.data.ragged import Ragged, by_token_budget
from engine.inference.scoring import scores_of
from engine.inference.torch_model import TorchModel
from engine.models.pretrained import Pretrained
from engine.runtime.graphs import Graphs
from engine.tasks import SingleLabel

from ..recorded_graphs import GpuShaped


@given(lengths=st.lists(st.integers(1, 40), max_size=60), budget=st.integers(1, 100))
def test_batches_are_full_but_within_the_budget(lengths, budget):
    lengths = np.array(lengths, np.int64)
    batches = by_token_budget(lengths, budget)
    assert sorted(row for rows in batches for row in rows) == list(range(len(lengths)))
    assert all(lengths[rows].sum() <= budget or len(rows) == 1 for rows in batches)
    for rows, following in pairwise(batches):
        assert lengths[rows].sum() + lengths[following[0]] > budget


@pytest.mark.parametrize("setting", ["none", "ieee", "tf32"])
def test_a_gpu_scores_close_calls_in_tf32_and_restores_the_setting(setting, request):
    matmul, seen = torch.backends.cuda.matmul, []
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = setting

    def undecided(batch, dtype):
        seen.append((dtype, matmul.fp32_precision, len(batch["ids"])))
        return torch.zeros(len(batch["first"]), 2)

    texts = Ragged.of(ids=[range(333)] * 98 * 2)
    undecided.encoder = mock.Mock(extra_arrays=lambda *_: {})
    scores_of(
        undecided, SingleLabel(["a", "b"]), texts, GpuShaped(torch.device("cpu"), torch.bfloat16)
    )
    assert seen == [(torch.bfloat16, setting, 32_768)] * 2 + [(torch.float32, "tf32", 32_768)] * 2
    assert matmul.fp32_precision == setting


@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_predictions_replay_graphs(name, graphed, models, tmp_path):
    hf.AutoModelForSequenceClassification.from_pretrained(models / name).save_pretrained(tmp_path)
    hf.AutoTokenizer.from_pretrained(models / name).save_pretrained(tmp_path)
    replayed, eager = (
        TorchModel(Pretrained.open(str(tmp_path)), replace(graphed, graphs=graphs))
        for graphs in (True, False)
    )
    before = Graphs.captures
    with torch.inference_mode():
        replayed.scores(["a film"])
    for texts in (["a good film"], ["so bad", "the story is not funny"], ["a"], ["so bad"]):
        assert np.array_equal(replayed.scores(texts), eager.scores(texts))
    assert 1 <= Graphs.captures - before <= 2  # The second is for close calls.
