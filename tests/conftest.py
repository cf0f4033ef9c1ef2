import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

CUDA = torch.cuda.is_available()
if not CUDA:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # One core each, for the commands that tests start too.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile(
    "quick",
    max_examples=20,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if not CUDA and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SENTIWSP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def clean_state(monkeypatch):
    monkeypatch.setenv("SENTIWSP_KERNELS", "auto")
    torch.manual_seed(0)


@pytest.fixture(
    params=["reference", "numba", pytest.param("triton", marks=[pytest.mark.gpu] * CUDA)]
)
def form(request, monkeypatch, clean_state):
    """Each form of the ops. Triton runs on the GPU if there is one, and else in the interpreter."""
    from sentiwsp_kernels._backend import HAS_NUMBA

    if request.param == "triton":
        pytest.importorskip("triton")
    if request.param == "numba" and not HAS_NUMBA:
        pytest.skip("the Numba kernels do not run here")
    monkeypatch.setenv("SENTIWSP_KERNELS", request.param)
    return request.param


@pytest.fixture
def device(form):
    return torch.device("cuda" if CUDA and form == "triton" else "cpu")


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu) if CUDA else "recorded"])
def graphed(request, clean_state, monkeypatch):
    """A bf16 backend that replays graphs: CUDA's on a GPU, and otherwise recorded ones."""
    from engine.config.topics import Compute
    from engine.runtime.backend import Backend

    from .recorded_graphs import GpuShaped, recorded_graphs

    if request.param == "cuda":
        yield Backend.for_command(Compute(device="cuda", precision="bf16"))
    else:
        # A CPU without bf16 would take minutes over a Bi-LSTM of the full width.
        monkeypatch.setattr("engine.models.families.bilstm.WIDTH", 32)
        monkeypatch.setattr("engine.models.families.bilstm.BiLSTM.width", 64)
        with recorded_graphs():
            yield GpuShaped(torch.device("cpu"), torch.bfloat16, graphs=True)


@pytest.fixture
def real_data():
    folder = os.environ.get("SENTIWSP_TEST_DATA")
    if not folder:
        pytest.skip("SENTIWSP_TEST_DATA names no folder of real data")
    return Path(folder)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder of very small random checkpoints, saved by `transformers`."""
    from .checkpoints import save_models

    return save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def reviews(tmp_path_factory):
    """120 labelled sentences. Pre-training reads their text."""
    lines = (
        (Path(__file__).parents[1] / "engine/assets/mr/valid.tsv").read_text("utf-8").split("\n")
    )
    short = [line for line in lines[1:] if 0 < len(line) < 90 and '"' not in line]
    path = tmp_path_factory.mktemp("reviews") / "reviews.tsv"
    path.write_text("\n".join([lines[0], *short[:60], *short[-60:], ""]), "utf-8")
    return path


@pytest.fixture(scope="session")
def flags(models, reviews):
    """For each phase, the flags of a run of a few steps."""
    shared = f"--model {models}/electra-discriminator --device cpu --lr 1e-3 --phase"
    text = f"--data {reviews} --no-split --batch-size 6"
    chosen = {
        "word": f"{shared} word {text} --steps 8",
        "sentence": f"{shared} sentence {text} --inbatch-steps 2 --steps 9 --refresh-every 3 "
        "--top-k 8 --negatives 2 --search torch",
        "polarity": f"{shared} polarity {text} --steps 8",
        "finetune": f"{shared} finetune --train {reviews} --batch-size 25 --epochs 2 --folds 0",
        "bilstm": f"--phase finetune --device cpu --model bilstm-attention --train {reviews} "
        "--batch-size 25 --steps 6 --max-length 12 --folds 0",
    }
    # ModernBERT has no dropout of its own.
    modern = f"--model {models}/modernbert --dropout 0.1"
    return chosen | {
        f"modern {phase}": f"{chosen[phase]} {modern}" for phase in ("word", "sentence", "finetune")
    }
