import gc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from engine.errors import UserError
from engine.mining import Refresher
from engine.mining.search import ExactSearch, has_faiss


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    return torch.device(request.param)


@pytest.fixture(params=["torch", "faiss"])
def search(request, where):
    if request.param == "faiss" and not has_faiss(where):
        pytest.skip("no FAISS for this device")
    return request.param


def mine(corpus, queries, positives, seed=0, **options):
    refresher = Refresher(*corpus.shape, device=corpus.device, **options)
    refresher.start(corpus.__getitem__, queries.__getitem__, positives, seed)
    refresher.advance(0.4)
    return refresher.finish()


@pytest.mark.parametrize("similarity", ["cosine", "dot"])
def test_negatives_are_distinct_and_from_the_top_k(similarity, search, where):
    corpus = torch.randn(700, 16, device=where) * torch.rand(700, 1, device=where).mul(4).exp()
    queries, positives = corpus[:90] + torch.randn(90, 16, device=where), np.arange(90)
    options = {"top_k": 10, "negatives": 7, "batch_size": 64, "similarity": similarity}
    mined = mine(corpus, queries, positives, search=search, **options)
    unit = F.normalize if similarity == "cosine" else torch.clone
    scores = (unit(queries.double()) @ unit(corpus.double()).T).cpu()
    assert mined.positive_similarity == pytest.approx(scores.diagonal().mean().item(), rel=2e-3)
    found = scores.fill_diagonal_(-torch.inf).gather(1, torch.from_numpy(mined.negatives))
    assert (
        found >= scores.topk(10).values[:, -1:] * (0.997 if where.type == "cuda" else 0.99999)
    ).all()
    assert all(len(set(row)) == 7 for row in mined.negatives) and not mined.filled
    assert mined.negative_similarity == pytest.approx(found.mean().item(), rel=2e-3)


def test_the_seed_alone_decides_and_draws_are_even(search, where):
    corpus = torch.randn(11, 8, device=where)
    arguments = corpus, corpus[[0] * 2000], [0] * 2000
    first = mine(*arguments, negatives=3, search="torch").negatives
    again = mine(*arguments, negatives=3, search=search, overlap=False, batch_size=77).negatives
    assert (first == again).all() and (
        first != mine(*arguments, seed=1, negatives=3).negatives
    ).any()
    counts = np.bincount(first.ravel())
    assert counts[0] == 0 and np.abs(counts[1:] - 600).max() < 80


def test_copies_zero_vectors_and_nan(search, where):
    corpus = torch.randn(6, 8, device=where).repeat(3, 1)
    corpus[1], corpus[2] = 0, torch.nan
    mined = mine(corpus, corpus, np.arange(18), ids=list("abcdef") * 3, negatives=5, search=search)
    for positive, row in enumerate(mined.negatives):
        assert sorted(row) == [other for other in range(6) if other != positive % 6]
    assert mined.filled > 0


def test_an_index_reports_its_recall(where):
    if not has_faiss(where):
        pytest.skip("no FAISS for this device")
    corpus = torch.randn(2000, 16, device=where)
    recalls = [
        mine(corpus, corpus, np.arange(40), index="IVF16,Flat", nprobe=n).recall for n in (1, 16)
    ]
    assert recalls[0] < 0.8 and recalls[1] > 0.99
    for index in ("IVF4096,Flat", "nonsense"):
        with pytest.raises(UserError, match=f"--index {index}"):
            Refresher(2000, 16, device=where, index=index)
    with pytest.raises(UserError, match="needs 16 sentences to train on, and there are 10"):
        Refresher(2000, 16, device=where, index="IVF16,Flat", ids=np.arange(2000) % 10)


def test_what_cannot_work_is_refused():
    with pytest.raises(UserError, match=r"GiB.*--max-sentences"):
        Refresher(10**10, 1024)
    with pytest.raises(UserError, match=r"7 negatives.*of 5 distinct"):
        Refresher(5, 8)


def test_memory_is_flat_over_fifty_refreshes(search, where):
    def held():
        gc.collect()
        return sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor)

    corpus, sizes = torch.randn(300, 16, device=where), []
    refresher = Refresher(300, 16, device=where, search=search)
    for number in range(50):
        refresher.start(corpus.__getitem__, corpus.__getitem__, np.arange(50), number)
        refresher.finish()
        sizes += [held()] if number in (1, 49) else []
    assert sizes[1] <= sizes[0]


def test_half_a_million_sentences_are_scored_in_tiles():
    class Largest(TorchDispatchMode):
        values = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            self.values = max(self.values, result.numel() if torch.is_tensor(result) else 0)
            return result

    searcher, bank = ExactSearch(torch.device("cpu")), torch.randn(500_000, 4)
    searcher.build(bank)
    with Largest() as largest:
        found = searcher(bank[:64], 5)
    assert largest.values <= 2**22
    assert torch.equal(found[:4], (bank[:4] @ bank.T).topk(5).indices)


@pytest.mark.gpu
def test_a_late_side_stream_gives_the_same_negatives():
    corpus = torch.randn(3000, 64, device="cuda")

    class Late:
        shape, device = corpus.shape, corpus.device

        def __getitem__(self, rows):
            torch.cuda._sleep(10**8)
            return corpus[int(rows[0]) : int(rows[-1]) + 1]

    late, blocking = (
        mine(Late(), Late(), np.arange(99)),
        mine(corpus, corpus, np.arange(99), overlap=False),
    )
    assert (late.negatives == blocking.negatives).all()
