PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
EXPORTED := model_repository/starter.manifest.json

# A file name reaches the recipe through the environment, so neither make nor the shell reads it.
export DEMO_IMAGE := $(value IMAGE)
unexport IMAGE
export BANKING77 ?= $(wildcard $(or $(TRIPTYCH_TEST_DATA),../shared/data)/text/banking77_test.csv)

.PHONY: demo test test-slow test-long soak test-install test-gpu test-models install tensorrt export engines engines-large serve check bench bench-engine bench-full gpu-report perf

demo: $(EXPORTED)
	@$(BIN)/triptych demo --repository model_repository $${DEMO_IMAGE:+--image "$$DEMO_IMAGE"}

test: $(INSTALLED)
	$(BIN)/python -m pytest

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -m "slow and not long"

test-long: $(INSTALLED)
	$(BIN)/python -m pytest -m long -rP

soak: $(INSTALLED)
	$(BIN)/python -m pytest -m soak -rP

test-install: $(INSTALLED)
	$(BIN)/python -m pytest -m install

test-models: $(INSTALLED)
	$(BIN)/python -m pytest -m models -rP

test-gpu: tensorrt
	$(BIN)/python -m pytest -m gpu

install: $(INSTALLED)

# TensorRT proper is several GB, and of use only beside a GPU. Without it, the torch runtime runs.
tensorrt: $(INSTALLED)
	-@if nvidia-smi -L >/dev/null 2>&1; then \
	  $(BIN)/python -m pip install --constraint constraints.txt --editable '.[tensorrt]'; fi

export: $(INSTALLED)
	$(BIN)/triptych export starter --out model_repository

engines: tensorrt
	$(BIN)/triptych export starter --out model_repository --runtime tensorrt

engines-large: $(INSTALLED)
	$(BIN)/python -m pytest -m large --capture=no

serve: $(EXPORTED)
	$(BIN)/triptych serve model_repository

check: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: tensorrt
	$(BIN)/triptych bench --out bench.json $${BANKING77:+--texts "$$BANKING77"}

bench-engine: $(INSTALLED)
	$(BIN)/python -m benchmarks.engine $${BASELINE:+--baseline "$$BASELINE"}

# It installs nothing, so that it also runs offline, in an environment that BIN names.
gpu-report:
	$(BIN)/python -m benchmarks.gpu_report --out gpu-report.json

perf: $(EXPORTED)
	$(BIN)/triptych perf model_repository

bench-full: $(INSTALLED)
	$(BIN)/triptych bench --only captions
	$(BIN)/triptych bench --only pages

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m pip install --no-deps kserve  # For its schema alone.
	touch $@

$(EXPORTED): $(wildcard python_backend/triptych_contract/*.py) | $(INSTALLED)
	$(BIN)/triptych export starter --out model_repository
