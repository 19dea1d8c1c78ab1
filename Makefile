PYTHON ?= python3
BIN := .venv/bin
# The test dependencies are installed without bytecode, so each process would compile them again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-cuda benchmark-cuda lint

demo: .venv/installed
	$(BIN)/fedcv fit --config demo --config method/fedcvu

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

test-cuda: .venv/installed-dev
	$(BIN)/pytest --cuda tests/cuda

benchmark-cuda: .venv/installed
	$(BIN)/pip install -c constraints.txt -e '.[benchmarks]'
	$(BIN)/python benchmarks/speed.py --device cuda --precision bf16-mixed --compile_pfl
	$(BIN)/python benchmarks/precision.py $(FEDCV_DATA)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --no-compile -c constraints.txt -e '.[dev]'
	touch $@ .venv/installed
