"""One refresh of the hard negatives, and a whole phase with and without the overlap."""

from __future__ import annotations

import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine.data.ragged import Ragged
from engine.mining.search import choose_search, has_faiss
from engine.runtime.backend import Backend
from engine.runtime.loop import Loop

from .. import layouts, ours, stock
from ..measure import ENGINE, Build, Case, Runner
from ..stock_models import Sentence, first_states
from ..workload import Plan, Workload, forward_flops

_BATCH, _WIDTH = 32, 768


def _engine(flags: list[str], backend: Backend) -> Runner:
    phase = ours.phase_of(flags, backend)

    def work() -> None:
        phase.windows.start(0)
        phase.windows.before(0)

    first = phase.pairs.sentences(np.arange(ours.CHECKED)).packed(backend.round_tokens)
    with torch.no_grad():
        evidence = phase.model.pooled(backend.put(first), torch.float32)
    return Runner(work, len(phase.pairs.corpus), [evidence])


def _stock(folder: Path, corpus: Ragged, queries: Ragged, sort: bool, backend: Backend) -> Runner:
    encoder, size = Sentence(folder).encoder.to(backend.device), 512 if backend.on_gpu else 32

    @torch.inference_mode()
    def states(texts: Ragged) -> Tensor:
        layout = partial(layouts.pad, width=0 if sort else 128)
        return first_states(encoder, backend.put(stock.Sample(texts).laid_out(layout))).float()

    def embed(texts: Ragged) -> Tensor:
        order = np.argsort(texts.lengths) if sort else np.arange(len(texts))
        parts = [states(texts.take(order[n : n + size])) for n in range(0, len(order), size)]
        return F.normalize(torch.cat(parts)[np.argsort(order)])

    evidence = states(corpus.take(np.arange(ours.CHECKED)))
    encoder.to(backend.dtype)
    # The authors search on the host. The sorted loop gets the device.
    where = backend.device if sort else torch.device("cpu")
    search = choose_search("auto", where, len(corpus), evidence.shape[1])

    def work() -> None:
        search.build(embed(corpus).to(where))
        found = search(embed(queries).to(where), 101).cpu().numpy()
        np.random.default_rng(0).permuted(found, axis=1)

    return Runner(work, len(corpus), [evidence], lambda: search.name)


def _flags(load: Workload, sentences: int) -> list[str]:
    text = next(iter(load.texts.values()))
    sizes = f"--max-sentences={sentences}", f"--batch-size={_BATCH}", "--inbatch-steps=0"
    return ["--phase=sentence", *text, *sizes]


def _one_refresh(load: Workload, preset: str, sentences: int, name: str) -> Case:
    """A window trains on a quarter of the corpus, as in the paper's `base` recipe."""
    steps, folder = sentences // 4 // _BATCH, load.model(preset) / "model"
    flags = [*_flags(load, sentences), f"--steps={steps}", f"--refresh-every={steps}"]
    pairs = load.batches(flags).pairs
    corpus = pairs.sentences(np.arange(len(pairs.corpus)))
    queries = [pairs.queries(step) for step in range(len(corpus) // _BATCH)]
    window, baseline = Ragged.join(queries[:steps]), partial(_stock, folder, corpus)
    contenders: dict[str, Build] = {
        ENGINE: partial(_engine, [*flags, f"--model={folder}"]),
        "the authors' way, in bf16": partial(baseline, Ragged.join(queries), False),
        "length-sorted stock, the window's queries": partial(baseline, window, True),
    }
    lengths = np.concatenate([corpus.lengths, window.lengths])
    flops = forward_flops(load.shape(preset), lengths, len(lengths))
    return Case(name, "sentences", contenders, flops / len(corpus))


def _phase(flags: list[str], backend: Backend) -> Runner:
    phase = ours.phase_of(flags, backend)
    loop, waiting = Loop(phase), [0.0]

    def work() -> None:
        began = time.perf_counter()
        waits = [loop.step(step).get("refresh_wait_s", 0) for step in range(phase.steps)]
        backend.synchronize()
        waiting[0] = sum(waits[1:]) / (time.perf_counter() - began)

    work()
    evidence = [phase.windows.negatives(phase.steps - 1).copy()]
    return Runner(work, phase.steps, evidence, lambda: f"waits {waiting[0]:.1%}", warm=True)


def _whole_phase(load: Workload, preset: str, sentences: int, window: int, name: str) -> Case:
    flags = [*_flags(load, sentences), f"--steps={4 * window}", f"--refresh-every={window}"]
    flags.append(f"--model={load.model(preset) / 'model'}")
    stopping = partial(_phase, [*flags, "--no-overlap"])
    return Case(name, "steps", {ENGINE: partial(_phase, flags), "stop and refresh": stopping})


def _search(choice: str, size: int, count: int, backend: Backend) -> Runner:
    if choice == "faiss" and not has_faiss(backend.device):
        raise RuntimeError("FAISS is not installed for this device")
    dtype = torch.float16 if backend.on_gpu else torch.float32
    bank = torch.randn(size, _WIDTH, device=backend.device, dtype=dtype)
    search, queries = choose_search(choice, backend.device, size, _WIDTH), bank[:count]
    search.build(bank)
    scores = (bank[search(queries, 101)].float() * queries[:, None]).sum(2)

    def host_held() -> str:
        """A search that holds the host until the device is done can't overlap with training."""
        began = time.perf_counter()
        search(queries, 101)
        queued = time.perf_counter() - began
        backend.synchronize()
        return f"holds the host {queued / (time.perf_counter() - began):.0%} of the time"

    remark = host_held if backend.on_gpu else str
    return Runner(lambda: search(queries, 101), count, [scores], remark, warm=True)


def _large_search(load: Workload, size: int, name: str) -> Case:
    """One slice of a refresh's queries, in each of the two exact searches."""
    count = 1024 if load.on_gpu else 256
    searches: dict[str, Build] = {
        "exact PyTorch": partial(_search, "torch", size, count),
        "FAISS": partial(_search, "faiss", size, count),
    }
    return Case(name, "queries", searches)


def plan(load: Workload) -> Plan:
    preset, corpus = load.presets[0], next(iter(load.texts))
    sentences = 4096 if load.on_gpu else 256 if load.options.quick else 512
    yield (
        f"{preset}, {corpus}, {sentences:,} sentences",
        partial(_one_refresh, load, preset, sentences),
    )
    preset, window = (preset, 32) if load.on_gpu else ("tiny", 4)
    yield f"{preset}, a phase of 4 windows", partial(_whole_phase, load, preset, sentences, window)
    size = 50_000 if load.options.quick and not load.on_gpu else 500_000
    yield f"search among {size:,} × {_WIDTH}", partial(_large_search, load, size)
