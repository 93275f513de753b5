PYTHON ?= python3
NEWEST ?= python3.13
SLOW ?= slow
BIN := .venv/bin
QUICK := pytest -q -n 2 --dist=loadfile -m "not slow"

.PHONY: demo test test-newest test-slow docs notebooks dist

# First the paper's maps. Then the command for a table of your own, on a table of ours.
demo: .venv/.base
	mkdir -p out
	$(BIN)/ppd-icl demo --plot=out/sacramento.png
	$(BIN)/ppd-icl predict --data=ppd_icl/data/homes.csv --target=price \
	    --queries=ppd_icl/data/new_homes.csv --output=out/prices.csv --plot=out/prices.png
	@$(BIN)/python -c 'import pandas; homes = pandas.read_csv("out/prices.csv", nrows=8); \
	    print(homes[["city", "sqft", "price", "q0.05", "q0.5", "q0.95"]].convert_dtypes())'
	@echo "All the intervals are in out/prices.csv, and their picture is out/prices.png."

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy ppd_icl launch
	$(BIN)/$(QUICK)

# Newer Pythons get newer releases of JAX, so the quick tests run on those too.
test-newest:
	$(NEWEST) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet --upgrade --upgrade-strategy=eager --editable '.[dev]'
	.venv-newest/bin/$(QUICK)

# The notebooks, the manual's examples, the longer measurements, and the built package.
test-slow: .venv/.dev .venv/.llama
	$(BIN)/pytest -q -n 2 -m "$(SLOW)"

# Any broken link, or any docstring that does not parse, is an error.
docs: .venv/.docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . out/manual
	@echo "The manual starts at out/manual/docs/index.html."

# Runs the notebooks, and stores their outputs in them.
notebooks: .venv/.dev
	$(BIN)/jupyter execute --inplace --NotebookClient.record_timing=False notebooks/*.ipynb

dist: .venv/.dev
	$(BIN)/python -m build

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ .venv/.base

# One slow test runs the compiled weights in Hugging Face's code.
.venv/.llama: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[llama]' torch==2.13.0
	touch $@ .venv/.base

.venv/.docs: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[docs]'
	touch $@ .venv/.base
