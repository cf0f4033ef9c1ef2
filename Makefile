# ONNX Runtime has no build for Python 3.15, which is why .python-version names 3.14.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# FAISS's GPU wheel is for x86-64 Linux. It serves CPU runs too, so once installed it stays.
# On a login node that has no GPU, pass FAISS=gpu.
HAS_GPU = [ "$$(uname -sm)" = "Linux x86_64" ] && nvidia-smi -L >/dev/null 2>&1
FAISS ?= $(shell { [ -e .venv/faiss-gpu ] || { $(HAS_GPU); }; } && echo gpu || echo cpu)

.PHONY: train test lint pins setup gpu-check

train: setup
	$(BIN)/python -m engine.train --phase word $(ARGS)

test: setup .venv/dev-ready
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: setup .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# A CPU build of torch asks for no Triton and no CUDA libraries, which hides conflicts with them.
# This resolves the pins and the extras against PyPI's build, as a GPU machine would.
pins: .venv/dev-ready
	for faiss in cpu gpu; do \
	  $(BIN)/uv pip compile -q --system-certs --python-platform x86_64-manylinux_2_28 \
	    --extra $$faiss pyproject.toml requirements.txt \
	    requirements-$$faiss.txt requirements-dev.txt >/dev/null || exit; \
	done

# This installs nothing, so it needs no network. Without a .venv it takes the machine's packages.
gpu-check:
	$(if $(wildcard .venv/ready),$(BIN)/python,python3) scripts/gpu_check.py $(ARGS)

setup: .venv/faiss-$(FAISS)

# torch goes first, so that no other package's range picks a different build of it.
.venv/ready: .python-version requirements.txt pyproject.toml setup.py $(wildcard csrc/*.*)
	$(BIN)/python -V 2>/dev/null | grep -qF "$$($(PYTHON) -V)" || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install -q $(shell grep '^torch==' requirements.txt)
	$(BIN)/pip install -q -r requirements.txt
	$(BIN)/pip install -q --no-deps -e .
	$(BIN)/python -m sentiwsp_kernels.cpu
	touch $@

# The two FAISS wheels share their files, so the one that is there goes first.
.venv/faiss-%: requirements-%.txt .venv/ready
	rm -f .venv/faiss-*
	$(BIN)/pip uninstall -qqy faiss-cpu faiss-gpu
	$(BIN)/pip install -q -r requirements.txt -r $<
	touch $@

.venv/dev-ready: requirements-dev.txt .venv/ready
	$(BIN)/pip install -q -r requirements.txt -r requirements-dev.txt
	touch $@
