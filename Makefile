PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup tools demo test lint bench fuzz opinfo models test-newest-torch clean

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt \
		--editable '.[bench,dev,examples,executorch,int8,tosa,zig]'
	touch $@

tools:
	@sh .ci/install-tools

demo: setup
	$(BIN)/python -m examples.voice_activity.detect $(WAV)

test: setup tools
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet -rs --numprocesses auto --maxprocesses 8 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks.peers $(WORKLOADS)

clean:
	rm -rf .venv .venv-newest build
