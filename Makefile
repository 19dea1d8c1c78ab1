PYTHON ?= python3
BIN := .venv/bin
# The Pythons of `make versions` and `make demos`. Each is a version, or the name or path of an interpreter.
OLDEST ?= 3.11
NEWEST ?= 3.14
ENVS ?= .venv/versions
UV := $(ENVS)/uv/bin/uv
PYTEST := pytest -n 2 --dist worksteal
QUICK := -m "not slow and not long"
# The test dependencies are installed without bytecode, so each process would compile them again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demos test test-long quick versions oldest newest test-cuda benchmark-cuda lint docs

demo: .venv/installed
	$(BIN)/fedcv compare study/demo

test: .venv/installed-dev
	$(BIN)/$(PYTEST) -m "not long"

test-long: .venv/installed-dev
	$(BIN)/$(PYTEST) -m long

quick: .venv/installed-dev
	$(BIN)/$(PYTEST) $(QUICK)

# The quick tests with the lower bounds of pyproject.toml, and with the newest releases that it allows.
versions: oldest newest

oldest: $(UV)
	$(call environment,$(OLDEST),--resolution lowest-direct -e '.[dev]')
	$(ENVS)/$@/bin/$(PYTEST) $(QUICK)

newest: $(UV)
	$(call environment,$(NEWEST),--upgrade -e '.[dev]')
	$(ENVS)/$@/bin/$(PYTEST) $(QUICK)

# Both demos as a new user gets them: from a wheel, with the newest releases, outside the checkout, with an empty cache.
demos: $(UV)
	$(call environment,$(NEWEST),--upgrade --reinstall-package fedcv .)
	. $(ENVS)/$@/bin/activate && unset PYTHONPATH && export FEDCV_CACHE=cache && \
	folder=$$(mktemp -d) && trap 'rm -r "$$folder"' EXIT && cd "$$folder" && \
	fedcv compare study/demo --jobs 1 && fedcv fit --config demo_cluster

test-cuda: .venv/installed
	$(BIN)/pip install -c constraints.txt pytest
	$(BIN)/pytest --cuda tests/cuda

benchmark-cuda: .venv/installed
	$(BIN)/pip install -c constraints.txt -e '.[benchmarks]'
	$(BIN)/python benchmarks/speed.py --device cuda --precision bf16-mixed --compile_pfl
	$(BIN)/python benchmarks/precision.py $(FEDCV_DATA)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# The manual as a site that needs no network. A link to no page or no heading fails the build.
docs: .venv/installed-docs
	rm -rf build/pages && mkdir -p build/pages
	cp -R *.md CITATION.cff LICENSE docs build/pages
	$(BIN)/zensical build --clean --strict
	@echo "Open build/site/index.html"

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --no-compile -c constraints.txt -e '.[dev]'
	touch $@ .venv/installed .venv/installed-docs

.venv/installed-docs: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.[docs]'
	touch $@ .venv/installed

$(UV):
	$(PYTHON) -m venv $(ENVS)/uv
	$(ENVS)/uv/bin/pip install uv

# Makes the target's environment anew, from a Python and what to install. A Python that is not on this machine comes from
# conda-forge if there is micromamba, and otherwise uv downloads it.
define environment
	python="$(1)" && if ! $(UV) python find "$$python" >/dev/null 2>&1 && command -v micromamba >/dev/null; then \
	  python="$(ENVS)/python-$(1)"; \
	  test -x "$$python/bin/python" || micromamba create --quiet --yes --prefix "$$python" --channel conda-forge python=$(1); \
	fi && $(UV) venv --clear --python "$$python" $(ENVS)/$@
	$(UV) pip install --python $(ENVS)/$@ $(2)
endef
