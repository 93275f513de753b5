PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow dist

demo: .venv/.base
	mkdir -p out
	$(BIN)/ppd-icl demo --plot=out/sacramento.png

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy ppd_icl launch
	$(BIN)/pytest -q -n 2 --dist=loadfile -m "not slow"

# The notebooks, the manual's examples, the longer measurements, and the built package.
test-slow: .venv/.dev
	$(BIN)/pytest -q -n 2 -m slow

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
