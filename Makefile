PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Installed before the project, to hold a library at one version: PINS="torch==2.11.0".
PINS ?=
EXTRAS ?= megatron,hf,dev

.PHONY: bench builds gpu-check install run test quick lint gallery lab notebooks

install: $(VENV)/.installed

# The tests run TransformerEngine's Python code without its native core. It is kept off the import
# path, where Megatron would trip over it.
$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(PINS) --editable ".[$(EXTRAS)]"
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/te-python \
		"transformer-engine>=2.21,<2.22"
	touch $@

run: install
	OMP_NUM_THREADS=1 $(BIN)/torchrun --nnodes 1 --nproc-per-node 2 \
		--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
		parallel/train_megatron.py $(ARGS)

# tests/conftest.py groups the tests that share a launch.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadgroup

test: install
	$(PYTEST) $(ARGS)

quick: install
	$(PYTEST) -m "not slow" $(ARGS)

# Compiles kernels for GPUs, which needs none but takes minutes. `make test` leaves it out.
builds: install
	$(PYTEST) tests/builds $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gallery: install
	$(BIN)/python -m tools.gallery

$(VENV)/.lab: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet $(PINS) --editable ".[notebooks]"
	touch $@

# JupyterLab opens nothing above its root, and the notebooks link to ../docs.
lab: $(VENV)/.lab
	$(BIN)/jupyter-lab --ServerApp.root_dir=. --LabApp.default_url=/lab/tree/notebooks $(ARGS)

notebooks: install
	$(BIN)/python notebooks/execute.py $(ARGS)

# Measures every CPU suite, or SUITES="sparse planner", and rewrites docs/benchmarks.md's tables.
bench: install
	$(BIN)/python -m tools.record $(SUITES)

# Installs nothing. PARTS=1, 2 or 3 runs one round of under 9 minutes; PARTS=list names the parts.
gpu-check:
	$(if $(OUT),,$(error name a folder for the results: make gpu-check OUT=dir))
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m tools.gpu_check "$(OUT)" $(PARTS)
