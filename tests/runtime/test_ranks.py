"""Real processes on loopback."""

import os
import shlex
import socket
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from engine.checks.cases import info_nce_formula
from engine.checks.step import check_run
from engine.errors import UserError
from engine.mining import Refresher
from engine.models.block import Block
from engine.runtime.backend import Backend
from engine.runtime.loop import Loop
from engine.runtime.ranks import Ranks
from engine.runtime.shards import Shards
from sentiwsp_kernels import info_nce

from ..recorded_graphs import GpuShaped, recorded_graphs
from ..support import (
    FORKS,
    ROOT,
    assert_close,
    loop_of,
    metrics,
    run,
    start,
    status,
    summary,
    weights,
)

EXACT = "--precision fp32 --log-every 1 --save-every 1"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def ranks_of(size):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]


def assert_same_training(a, b):
    for name in ("step", "loss", "grad_norm"):
        assert_close([line[name] for line in metrics(a)], [line[name] for line in metrics(b)], 1e-3)
    assert_close(weights(a), weights(b), 1e-4)


@pytest.mark.parametrize(
    ("phase", "extra"),
    [
        ("word", ""),
        ("word", "--batch-size 1"),
        ("word", "--head-steps 2 --micro-batch-size 2 --weight-decay 0"),
        ("sentence", "--micro-batch-size 5"),
        ("polarity", ""),
        ("finetune", ""),
        ("finetune", "--folds 2"),
        ("bilstm", ""),
    ],
)
def test_two_ranks_train_like_one(phase, extra, flags, tmp_path):
    chosen = f"{flags[phase]} {EXACT} {extra}"
    both = [start(chosen, tmp_path / "two", **rank) for rank in ranks_of(2)]
    assert [status(process) for process in both] == [0, 0]
    run(chosen, tmp_path / "one")
    assert_same_training(tmp_path / "two", tmp_path / "one")
    assert summary(tmp_path / "two").get("valid") == summary(tmp_path / "one").get("valid")
    assert (tmp_path / "two.log").read_text().count("ranks: 2") == 1


def watch_the_traffic(environment):
    os.environ.update(environment)
    backend = replace(Backend.choose("cpu", "fp32"), ranks=Ranks.join(torch.device("cpu")))
    given = "--phase word --from-scratch --preset small --batch-size 6 --max-length 8"
    loop, events = loop_of(given, replace(backend, micro_batch_size=1)), []

    def noting(event, function):
        return lambda *args, **options: events.append(event) or function(*args, **options)

    Block.backward = noting("b", Block.backward)
    dist.reduce_scatter_tensor = noting("S", dist.reduce_scatter_tensor)
    loop.step(0)
    passes = len(loop.phase.batch(0).passes)
    assert passes > 1 and "".join(events) == "b" * 24 * (passes - 1) + "bbbbS" * 6 + "S"
    assert loop.optimizer._moments.numel() * 3 == 2 * loop.optimizer.grads.numel()
    weights = torch.cat([weight.detach().flatten() for weight in loop.phase.model.parameters()])
    assert_close(backend.ranks.sum(weights.clone()) / 3, weights, 1e-7)


def test_buckets_go_out_during_the_last_backward_pass_and_each_rank_holds_a_shard():
    three = [FORKS.Process(target=watch_the_traffic, args=(rank,)) for rank in ranks_of(3)]
    for process in three:
        process.start()
    assert [status(process) for process in three] == [0, 0, 0]


def check_with_graphs(given, early, environment):
    os.environ.update(environment)
    device = torch.device("cpu")
    with recorded_graphs():
        loop = loop_of(given, GpuShaped(device, torch.bfloat16, True, Ranks.join(device)))
        if not early:
            assert "a replayed graph matches" in check_run(loop)
            return
        shards, overlapping = loop.optimizer.shards, Shards.overlapping

        def too_early(self, passes):
            shards._send_next()
            shards._sent[0].wait()
            return overlapping(self, passes)

        Shards.overlapping = too_early
        with pytest.raises(UserError, match=r"sum over the ranks .*--no-cuda-graphs"):
            check_run(loop)


@pytest.mark.parametrize(("early", "extra"), [(False, ""), (False, "--head-steps 8"), (True, "")])
def test_the_check_finds_a_bucket_that_leaves_too_early(early, extra, flags):
    """With `--head-steps`, the discriminator's buckets are rightly all zeros."""
    both = [
        FORKS.Process(target=check_with_graphs, args=(f"{flags['word']} {extra}", early, rank))
        for rank in ranks_of(2)
    ]
    for process in both:
        process.start()
    assert [status(process) for process in both] == [0, 0]


def test_ranks_resume_to_the_same_bits_in_bf16(flags, tmp_path):
    chosen = f"{flags['finetune']} --precision bf16 --save-every 3 --layer-decay 0.9"
    ended = []
    for _ in range(2):
        both = [start(chosen, tmp_path / "run", **rank) for rank in ranks_of(2)]
        assert [status(process) for process in both] == [0, 0]
        ended.append(weights(tmp_path / "run"))
        (tmp_path / "run/summary.json").unlink()
        max((tmp_path / "run/checkpoints").iterdir()).unlink()
    assert "resuming from step" in (tmp_path / "run.log").read_text() and torch.equal(*ended)


def die_at(number):
    step = Loop.step
    dying = os.environ["RANK"] == "1" and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    Loop.step = lambda self, at: os._exit(9) if dying and at == number else step(self, at)


def test_a_dead_rank_stops_the_others_and_fewer_ranks_resume(flags, tmp_path):
    chosen = f"{flags['sentence']} {EXACT}"
    three = [start(chosen, tmp_path / "a", partial(die_at, 6), **rank) for rank in ranks_of(3)]
    assert [status(process) for process in three] == [1, 9, 1]
    assert "Another rank has stopped" in (tmp_path / "a.log").read_text()
    assert "resuming from step 6" in run(chosen, tmp_path / "a")
    run(chosen, tmp_path / "b")
    assert_same_training(tmp_path / "a", tmp_path / "b")


def torchrun(options, flags):
    command = [sys.executable, "-m", "torch.distributed.run", *shlex.split(f"{options} {flags}")]
    return subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def test_two_launchers_as_two_machines(flags, tmp_path):
    chosen = f"{flags['word']} {EXACT}"
    options = f"--nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {free_port()}"
    both = [
        torchrun(f"{options} --node-rank {n} -m engine.train", f"{chosen} --output {tmp_path}/two")
        for n in (0, 1)
    ]
    said = [launcher.communicate(timeout=200)[0] for launcher in both]
    assert [launcher.returncode for launcher in both] == [0, 0], said
    run(chosen, tmp_path / "one")
    assert_same_training(tmp_path / "two", tmp_path / "one")


def test_the_launcher_restarts_and_finishes(flags, tmp_path):
    chosen = f"{flags['word']} {EXACT}"
    options = (
        f"--nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1 --master-port {free_port()}"
    )
    launcher = torchrun(f"{options} -m {__name__}", f"{chosen} --overwrite --output {tmp_path}/two")
    said = launcher.communicate(timeout=200)[0]
    assert launcher.returncode == 0 and "resuming from step 4" in said, said
    run(chosen, tmp_path / "one")
    assert_same_training(tmp_path / "two", tmp_path / "one")


@given(st.lists(st.integers(3, 128), max_size=200), st.integers(1, 8))
def test_ranks_share_out_tokens_evenly(lengths, size):
    lengths = np.array(lengths, np.int64)
    shares = [Ranks(rank, size).share(lengths) for rank in range(size)]
    assert sorted(np.concatenate(shares)) == list(range(len(lengths)))
    assert np.ptp([lengths[rows].sum() for rows in shares]) <= lengths.max(initial=0)


def use_as_a_library(environment):
    os.environ.update(environment)
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    mine = slice(5 * dist.get_rank(), 5 * dist.get_rank() + 5)
    whole = [torch.randn(shape, requires_grad=True) for shape in ((10, 8), (10, 8), (10, 3, 8))]
    ids = {"positive_ids": torch.randint(7, (10,)), "negative_ids": torch.randint(7, (10, 3))}
    loss = info_nce(
        *(x[mine] for x in whole),
        **{k: v[mine] for k, v in ids.items()},
        symmetric=True,
        gather=True,
    )
    expected = torch.autograd.grad(info_nce_formula(*whole, **ids, symmetric=True), whole)
    for ours, theirs in zip(torch.autograd.grad(loss, whole), expected, strict=True):
        assert_close(ours[mine] / 2, theirs[mine])

    _, best = info_nce(whole[0][mine], whole[0][mine], gather=True, return_predictions=True)
    assert best.tolist() == list(range(5))

    corpus, results = torch.randn(256, 8), []
    for distributed in (False, True):
        seen, refresher = (
            [],
            Refresher(256, 8, batch_size=16, search="torch", distributed=distributed),
        )

        def encode(rows, seen=seen):
            seen.extend(rows)
            return corpus[rows]

        refresher.start(encode, encode, np.arange(64))
        results.append((refresher.finish().negatives, len(seen)))
    assert (results[0][0] == results[1][0]).all() and results[0][1] == 2 * results[1][1]


def test_gathered_negatives_and_a_shared_refresh():
    both = [FORKS.Process(target=use_as_a_library, args=(rank,)) for rank in ranks_of(2)]
    for process in both:
        process.start()
    assert [status(process) for process in both] == [0, 0]


if __name__ == "__main__":  # A worker of the restart test.
    from engine.train import main

    die_at(4)
    main()
