PYTHON ?= python3
VENV ?= .venv
# Extra arguments for pip, such as a pin of torch.
PIP_ARGS ?=
# A folder with KubeRay's and Prometheus Operator's CRDs, for the chart's tests.
CRDS ?= $(wildcard ../shared/crds)
# A checkout of AMD's AITER, for the tests of its adapters, and the GPU that it is told it has.
AITER ?=
AITER_GPU ?= gfx942
AITER_ARGS = $(if $(AITER),--aiter=$(AITER)) --aiter-gpu=$(AITER_GPU)
# The release that test-triton installs beside the environment's own. By default, the newest.
TRITON ?= triton
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PROTOC = $(BIN)/python -m grpc_tools.protoc -Iprotos protos/disagg/v1/*.proto \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1)

.PHONY: install demo test test-faults test-slow test-triton test-build test-deploy test-gpu \
	test-8-gpus lint dashboards settings protos check-protos

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/disagg demo

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow and not faults and not deploy"

test-faults: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadfile -m faults

test-slow: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal -m "slow and not build" $(AITER_ARGS)

test-triton: $(INSTALLED)
	rm -rf $(VENV)/triton
	$(BIN)/pip install --quiet --no-compile --no-deps --target $(VENV)/triton "$(TRITON)"
	PYTHONPATH=$(abspath $(VENV)/triton) \
	$(BIN)/pytest -n 2 -m "not slow" -k "not reference-" tests/kernels

test-build: $(INSTALLED)
	$(BIN)/pytest -n 2 --maxschedchunk 1 -m build tests/hardware $(AITER_ARGS)

test-deploy: $(INSTALLED)
	PATH="$$PATH:/usr/sbin" tests/deploy/isolated $(BIN)/pytest -m deploy $(if $(CRDS),--crds=$(CRDS))

test-gpu: $(INSTALLED)
	$(BIN)/pytest --gpu

test-8-gpus: $(INSTALLED)
	$(BIN)/pytest --gpu -s tests/service/test_eight_gpus.py

lint: $(INSTALLED) check-protos
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

dashboards: $(INSTALLED)
	$(BIN)/python deploy/grafana/generate.py

settings: $(INSTALLED)
	$(BIN)/python scripts/generate_settings.py

protos: $(INSTALLED)
	$(call PROTOC,.)

check-protos: $(INSTALLED)
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(call PROTOC,$$fresh) && \
	diff -r -x __init__.py -x __pycache__ disagg/v1 $$fresh/disagg/v1 || \
	{ echo "The generated stubs are out of date: run make protos"; exit 1; }

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]" $(PIP_ARGS)
	touch $@
