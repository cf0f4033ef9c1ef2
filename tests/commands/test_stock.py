"""The stock baselines: their layouts, their sampler, and the path that only a GPU can time."""

from functools import partial
from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import best_stock, layouts, plain, stock, stock_models
from benchmarks.options import parse_options
from benchmarks.suites import finetune
from benchmarks.suites.word import WordSteps
from benchmarks.workload import Workload

from ..recorded_graphs import GpuShaped
from ..support import assert_close

LENGTHS = st.lists(st.integers(1, 150), min_size=1, max_size=12).map(np.array)
GPU_SHAPED = GpuShaped(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize(
    "layout", [layouts.pad, partial(layouts.group, count=3), partial(layouts.pack, width=64)]
)
@given(lengths=LENGTHS)
def test_every_token_has_a_cell_and_sees_its_own_sequence_only(layout, lengths):
    batch, owner = layout(lengths), np.repeat(np.arange(len(lengths)), lengths)
    count = sum(name.startswith("tokens") for name in batch)
    rows = [
        (tokens, positions, np.broadcast_to(mask, (1, len(tokens), len(tokens)))[0])
        for n in range(count)
        for tokens, positions, mask in zip(
            *(batch[f"{name}{n}"] for name in ("tokens", "positions", "mask")), strict=True
        )
    ]
    cells = [(t[i], p[i], t[seen[i]]) for t, p, seen in rows for i in range(len(t))]
    for token, place in enumerate(batch["places"]):
        own = np.flatnonzero(owner == owner[token])
        assert cells[place][:2] == (token, token - own[0])
        assert cells[place][2].tolist() == own.tolist()


@given(lengths=LENGTHS)
def test_groups_leave_the_least_padding(lengths):
    rising = sorted(lengths)
    least = min(
        sum((end - start) * rising[end - 1] for start, end in pairwise([0, *cuts, len(rising)]))
        for count in range(3)
        for cuts in combinations(range(1, len(rising)), count)
    )
    grids = [grid for name, grid in layouts.group(lengths, 3).items() if name.startswith("tokens")]
    assert sum(grid.size for grid in grids) == least


@given(lengths=LENGTHS, copies=st.integers(1, 40))
def test_a_flat_row_puts_its_filler_in_sequences_too(lengths, copies):
    lengths = np.tile(lengths, copies)
    batch = layouts.flat(lengths, GPU_SHAPED.round_tokens)
    sizes = np.diff(batch["offsets"])
    assert (
        sizes[: len(lengths)].tolist() == lengths.tolist() and sizes.sum() == batch["tokens0"].size
    )
    assert sizes.min() >= 0 and sizes.max() <= len(batch["longest"])


def test_the_cheap_sampler_follows_the_softmax():
    logits = torch.tensor([0.0, -200.0, 1.0, 2.0])
    counts = plain.sample(logits.expand(20_000, 4)).bincount(minlength=4)
    assert_close(counts / 20_000, logits.softmax(0), 0.03)
    assert plain.sample(logits.expand(2, 4), torch.tensor([0.0, 1.0])).tolist() == [0, 3]


def by_sequence(q, k, v, offsets, longest, dropout, window=None):
    """Stands in for flash attention, which writes nothing for a token that is in no sequence."""
    out = torch.full_like(q, torch.nan)
    for start, end in pairwise(offsets.tolist()):
        assert end - start <= longest
        parts = (each[start:end].transpose(0, 1) for each in (q, k, v))
        place = torch.arange(end - start, device=q.device)
        seen = (place[:, None] - place).abs() <= (longest if window is None else window)
        out[start:end] = F.scaled_dot_product_attention(*parts, seen, dropout).transpose(0, 1)
    return out


@pytest.fixture(scope="module")
def word_steps(tmp_path_factory):
    load = Workload(parse_options([]), False, tmp_path_factory.mktemp("benchmark"))
    return WordSteps(load, "tiny", [], 4, 1)


def test_the_flat_row_gives_the_padded_loss_and_gradient(word_steps, monkeypatch):
    monkeypatch.setattr(stock_models, "flash_attention", by_sequence)
    flat, padded = (
        stock.trainer(word_steps.make, word_steps.data, GPU_SHAPED, attention=attention)
        for attention in (stock_models.FLASH, "sdpa")
    )
    for actual, expected in zip(flat.evidence, padded.evidence, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("family", ["ModernBERT", "DistilBERT"])
def test_the_flat_row_serves_each_family(family, tmp_path, monkeypatch):
    monkeypatch.setattr(stock_models, "flash_attention", by_sequence)
    load = Workload(parse_options(["--quick", "--preset=tiny"]), False, tmp_path)
    title, make = next(each for each in finetune.plan(load) if f"{family}, IMDB" in each[0])
    build = make(title).contenders["stock: padded"]
    flat, padded = build(GPU_SHAPED, attention=stock_models.FLASH), build(GPU_SHAPED)
    for actual, expected in zip(flat.evidence, padded.evidence, strict=True):
        assert_close(actual, expected)


def test_the_flat_row_reads_nothing_on_the_host_and_compiles_whole(word_steps):
    """A CUDA graph needs both. This calls the real flash operator, on the meta device."""
    model = word_steps.make().train().to("meta", torch.bfloat16)
    for part in model.children():
        part.set_attn_implementation(stock_models.FLASH)
    arrays = word_steps.data.timed[0].laid_out(
        partial(layouts.flat, round_tokens=GPU_SHAPED.round_tokens)
    )
    batch = {name: torch.from_numpy(values).to("meta") for name, values in arrays.items()}
    torch.compile(model, fullgraph=True, backend="eager")(batch).backward()
    assert model.get_parameter(model.watched).grad.is_meta


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 4])
def test_flash_attention_matches_sdpa(window):
    q, k, v = torch.randn(3, 50, 2, 64, device="cuda", dtype=torch.bfloat16)
    arguments = q, k, v, torch.tensor([0, 7, 50, 50], dtype=torch.int32, device="cuda"), 128, 0.0
    assert_close(plain.flash_attention(*arguments, window), by_sequence(*arguments, window), 2e-2)


def test_stock_is_tuned_to_whatever_ran_fastest(word_steps, tmp_path, monkeypatch):
    def timed(case, *_):
        """SDPA wins, then the narrowest rows and the fewest groups, and packing wins overall."""
        ways = {name: build.keywords for name, build in case.contenders.items()}
        scores = {"sdpa": 1, "rows of the longest": 4, "one group": 2}
        return {
            name: {"high": sum(n for word, n in scores.items() if word in str(way))}
            for name, way in ways.items()
        }

    monkeypatch.setattr(best_stock, "measure", timed)
    load = Workload(parse_options([]), True, tmp_path)
    made = best_stock.contenders(load, word_steps.make, word_steps.data)
    assert {name: build.keywords.get("remark") for name, build in made.items()} == {
        "stock: packed": "rows of the longest, sdpa attention",
        "stock: length groups": "one group, sdpa attention",
        "stock: padded": None,
        "stock: compiled": "rows of the longest, sdpa attention",
        "stock: flash attention": None,
        "stock: flash attention, compiled with CUDA graphs": None,
    }
