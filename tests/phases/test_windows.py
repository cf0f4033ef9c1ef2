"""Which negatives the sentence phase trains on."""

import copy

import pytest
import torch
import torch.nn.functional as F

from engine.errors import UserError

from ..support import loop_of, metrics, run, weights


def embed(model, phase, sentences):
    batch = phase.backend.put(sentences.packed(phase.backend.round_tokens))
    return F.normalize(model.pooled(batch, torch.float32).double())


def test_a_window_uses_the_snapshot_from_the_start_of_the_one_before(flags):
    loop = loop_of(f"{flags['sentence']} --precision fp32 --lr 2e-2 --top-k 2")
    phase, at_start = loop.phase, []
    corpus = phase.pairs.sentences(torch.arange(len(phase.pairs.corpus)).numpy())
    for step in range(phase.steps):
        if step % 3 == 2:
            at_start.append(copy.deepcopy(phase.model))
        loop.step(step)
        if step >= 2:
            miner = at_start[max((step - 2) // 3 - 1, 0)]
            scores = embed(miner, phase, phase.pairs.queries(step)) @ embed(miner, phase, corpus).T
            scores[range(6), phase.pairs.rows(step)] = -2
            mined = scores.gather(1, torch.from_numpy(phase.windows.negatives(step)).long())
            assert torch.allclose(
                mined.sort(descending=True).values, scores.topk(2).values, atol=1e-5
            )


def test_overlap_changes_nothing_and_each_refresh_is_logged(flags, tmp_path):
    run(flags["sentence"], tmp_path / "a")
    run(f"{flags['sentence']} --no-overlap", tmp_path / "b")
    assert torch.equal(weights(tmp_path / "a"), weights(tmp_path / "b"))
    refreshes = [line for line in metrics(tmp_path / "a") if "refresh_s" in line]
    assert [line["step"] for line in refreshes] == [3, 6, 9]
    assert {"refresh_wait_s", "positive_similarity", "negative_similarity"} <= refreshes[0].keys()


def test_repeats_and_neutral_sentences_are_left_out(flags, tmp_path):
    lines = [f"{word} film {n}" for n in range(5) for word in ("good", "GOOD", "bad")] + [
        "the film"
    ]
    (tmp_path / "text.txt").write_text("\n".join(lines))
    (tmp_path / "words.txt").write_text("good\nbad")
    chosen = f"{flags['sentence']} --data {tmp_path}/text.txt --lexicon {tmp_path}/words.txt"
    assert len(loop_of(f"{chosen} --sentiment-share 0 1").phase.pairs.corpus) == 10
    with pytest.raises(UserError, match=r"Only 0 distinct sentences of 16.*--sentiment-share"):
        loop_of(f"{chosen} --sentiment-share 0.5 1")


def test_each_stage_has_its_own_schedule(flags):
    phase = loop_of(f"{flags['sentence']} --inbatch-steps 8 --steps 32").phase
    shares = [phase.lr(step) / 1e-3 for step in range(40)]
    assert shares[:4] == pytest.approx([0.5, 1, 1, 5 / 6])
    assert shares[8:] == pytest.approx([0.5, 1, *(n / 30 for n in range(30, 0, -1))])
