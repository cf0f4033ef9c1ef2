import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from sentiwsp_kernels.embedding import add_rows

from ..support import assert_close


@given(
    count=st.sampled_from([0, 1, 15, 16, 17, 70]),
    width=st.sampled_from([1, 5, 128, 130]),
    size=st.sampled_from([1, 3, 40]),
    skip=st.sampled_from([None, 0, 1]),
    dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_rows_are_added_to_what_the_table_holds(device, count, width, size, skip, dtype):
    table, rows, ids = (
        torch.randn(size, width),
        torch.randn(width, count).T,
        torch.randint(size, (count,)),
    )
    chosen = F.one_hot(ids, size).double() * (ids != (-1 if skip is None else skip))[:, None]
    expected = table.double() + chosen.T @ rows.double()
    table = table.to(device)
    add_rows(table, ids.to(device, dtype), rows.to(device), skip)
    assert_close(table, expected, 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["triton", "reference"])
def test_every_run_gives_the_same_bits(kernels, monkeypatch):
    monkeypatch.setenv("SENTIWSP_KERNELS", kernels)
    rows, ids = torch.randn(16_384, 768, device="cuda"), torch.randint(9, (16_384,), device="cuda")
    tables = rows.new_zeros(5, 9, 768)
    for table in tables:
        add_rows(table, ids, rows)
    assert (tables == tables[0]).all()
    assert_close(tables[0], F.one_hot(ids).double().T @ rows.double(), 1e-5)
