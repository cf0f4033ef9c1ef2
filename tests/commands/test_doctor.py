import pytest

from engine import doctor
from engine.errors import UserError
from engine.mining.search import ExactSearch
from sentiwsp_kernels import _chunked

from ..conftest import CUDA


def test_the_doctor_passes_each_form(form, device, capsys):
    interpreted = (
        form == "triton" and not CUDA
    )  # It is slow, and other tests take whole steps in it.
    rest = "--no-steps" if interpreted else "--precision=bf16"
    doctor.main(["--kernels", form, "--device", device.type, rest])
    printed = capsys.readouterr().out
    assert f"kernels: {form}" in printed and printed.count("\nok ") >= 10
    assert printed.count("of plain fp32") == (0 if interpreted else 5)
    assert ("a replayed graph matches" in printed) == (CUDA and form == "triton")


def test_the_doctor_fails_on_a_mismatch(monkeypatch):
    monkeypatch.setattr(ExactSearch, "__call__", lambda self, q, k: q.new_zeros(len(q), k).long())
    with pytest.raises(UserError, match=r"^exact search did not match"):
        doctor.main(["--device=cpu", "--precision=fp32"])


def test_on_an_fp32_cpu_an_op_is_not_compared_with_itself(monkeypatch, capsys):
    monkeypatch.setattr(_chunked, "scaled", lambda values, scale: -values * scale)
    with pytest.raises(UserError, match=r"^mlm_loss_and_sample, info_nce did not match"):
        doctor.main(["--device=cpu", "--precision=fp32", "--kernels=reference"])
    assert "skipped  word step" in capsys.readouterr().out
