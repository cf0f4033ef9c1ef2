"""The searches. With no GPU, FAISS's GPU calls go to a stand-in that follows its source."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine.errors import UserError
from engine.mining import Refresher, refresher, search

GPU = torch.device("cuda", 0)


@pytest.fixture
def faiss_gpu(monkeypatch):
    faiss = pytest.importorskip("faiss")

    def clone(resources, device, index):
        """`ToGpuCloner` hands these two kinds to the CPU's cloner."""
        wrapper = isinstance(index, faiss.IndexPreTransform | faiss.IndexIDMap)
        return index if wrapper else mock.Mock(spec=["getDevice"])

    def knn(resources, queries, vectors, k, **_):
        """`runDistance` takes two tiles of scores, and two of hits, from the scratch memory."""
        rows = 1024 if vectors.shape[1] <= 32 else 512
        columns = min(2**30 // (2 * 2) // rows, len(vectors))
        needed = 2 * rows * (4 * columns + 12 * k * -(-len(vectors) // columns))
        assert needed <= min(resources.setTempMemory.call_args.args[0], 3 * 2**29)
        return queries.new_empty(len(queries), k), queries.new_empty(len(queries), k).long()

    stand_ins = {"StandardGpuResources": mock.Mock, "index_cpu_to_gpu": clone, "knn_gpu": knn}
    for name, stand_in in (stand_ins | {"get_num_gpus": lambda: 1}).items():
        monkeypatch.setattr(faiss, name, stand_in, raising=False)


@pytest.mark.parametrize("size", [3000, 70_000, 500_000, 5_000_000])
@pytest.mark.parametrize(("width", "k"), [(32, 2048), (768, 101)])
def test_faiss_never_needs_more_than_its_scratch_memory(size, width, k, faiss_gpu):
    searcher, bank = (
        search.choose_search("faiss", GPU, size, width),
        torch.empty(size, width, device="meta"),
    )
    searcher.build(bank)
    assert searcher(bank[:1024], k).shape == (1024, k)


def test_the_scratch_memory_must_fit_too(faiss_gpu, monkeypatch):
    bank, scratch = 500_000 * 768 * 2, search.choose_search("faiss", GPU, 500_000, 768).scratch
    monkeypatch.setattr(refresher.torch, "empty", lambda *_, device: mock.Mock(device=device))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (bank + scratch - 1, 0))
    with pytest.raises(UserError, match=r"Searching 500,000 sentences needs 1\.3 GiB"):
        Refresher(500_000, 768, device=GPU)


@pytest.mark.parametrize("index", ["OPQ16,IVF64,PQ16", "PCA32,Flat", "IDMap,Flat"])
def test_an_index_that_would_stay_on_the_host_is_refused_at_once(index, faiss_gpu):
    with pytest.raises(UserError, match=f"--index {index} starts with {index.split(',')[0]}"):
        search.choose_search("auto", GPU, 10_000, 64, index)
    assert "IVF64,PQ16" in search.choose_search("auto", GPU, 10_000, 64, "IVF64,PQ16").name


def test_a_cpu_takes_a_transform_and_refuses_what_would_fail_later():
    pytest.importorskip("faiss")
    cpu, bank = torch.device("cpu"), torch.nn.functional.normalize(torch.randn(300, 16))
    searcher = search.choose_search("faiss", cpu, 300, 16, "RR16,Flat")
    searcher.build(bank)
    assert searcher(bank[:9], 1)[:, 0].tolist() == list(range(9))
    for index, cause in (("IDMap,Flat", "starts with IDMap"), ("PQ4x10", "needs 1,024 sentences")):
        with pytest.raises(UserError, match=cause):
            search.choose_search("faiss", cpu, 300, 16, index)


@pytest.mark.parametrize("choice", ["torch", "faiss"])
@given(size=st.integers(1, 90), k=st.integers(1, 40))
def test_tiles_merge_to_what_brute_force_finds(choice, size, k):
    if choice == "faiss":
        pytest.importorskip("faiss")
    bank, queries = torch.randn(size, 8), torch.randn(3, 8)
    with mock.patch.multiple(search, _FAISS_TILE=16, _CPU_SCORES=48):
        searcher = search.choose_search(choice, bank.device, size, 8)
        searcher.build(bank)
        found = searcher(queries, k)
    assert torch.equal(found, (queries.double() @ bank.double().T).topk(min(k, size)).indices)


@pytest.mark.gpu
@pytest.mark.parametrize("choice", ["torch", "faiss"])
def test_searching_half_a_million_does_not_wait_for_another_stream(choice):
    if choice == "faiss" and not search.has_faiss(GPU):
        pytest.skip("no FAISS for this device")
    bank = torch.randn(500_000, 768, dtype=torch.float16, device=GPU)
    searcher, training = search.choose_search(choice, GPU, *bank.shape), torch.cuda.Stream()
    searcher.build(bank)
    searcher(bank[:1024], 101)  # The first search allocates.
    torch.cuda.synchronize()
    with torch.cuda.stream(training):
        torch.cuda._sleep(4 * 10**9)
    found = searcher(bank[:1024], 101)
    assert not training.query()
    assert found[:, 0].tolist() == list(range(1024))
