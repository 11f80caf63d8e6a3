PYTHON ?= python3
PROGRAMS ?= 2000
SEED ?= 0
RELEASE ?= c92e6d0
BIN := .venv/bin
IN_PARALLEL := --numprocesses auto --maxprocesses 8 --dist worksteal
CORE_TESTS := $(addprefix tests/,bundle c/test_corpus.py capture cli frontend graph ir runtime/test_model.py streaming)

.PHONY: setup tools demo test lint openvino bench bench-large bench-scaling bench-cortex-m bench-speech bench-files bench-web wine fuzz fuzz-crossed opinfo onnx-tests models test-released test-newest-torch clean

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt \
		--editable '.[bench,dev,examples,executorch,int8,onnx,tflite,tosa,wasm,zig]'
	touch $@

tools:
	@sh .ci/install-tools

demo: setup
	$(BIN)/python -m examples.voice_activity.detect $(WAV)

test: setup tools
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet -rs $(IN_PARALLEL)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# OpenVINO's only dependency that we lack is its telemetry.
openvino: setup
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps openvino

bench: openvino
	$(BIN)/python -m benchmarks.peers $(WORKLOADS)

bench-large: openvino
	$(BIN)/python -m benchmarks.large_networks $(WORKLOADS)

bench-scaling: setup
	$(BIN)/python -m benchmarks.scaling

bench-cortex-m: setup tools
	$(BIN)/python -m benchmarks.cortex_m

bench-files: setup
	$(BIN)/python -m benchmarks.model_files $(GTCRN)

bench-web: setup
	npm install --silent --prefix build/web onnxruntime-web@1.31.1
	$(BIN)/python -m benchmarks.web build/web

# It needs the program espeak-ng.
bench-speech: setup tools
	$(BIN)/python -m benchmarks.quantized_speech

fuzz: setup
	$(BIN)/python -m tests.fuzz.campaign --programs $(PROGRAMS) --seed $(SEED)
	$(BIN)/python -m tests.fuzz.varying --seed $(SEED)

fuzz-crossed: setup tools
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.fuzz.crossed.campaign --programs $(PROGRAMS) --seed $(SEED)

# With WINDOWS_PYTHON=python.exe, rushlight itself also runs there. See tests/windows.py.
wine: setup
	@sh .ci/install-tools wine
	$(BIN)/pytest --quiet -rs tests/windows.py

opinfo: setup
	$(BIN)/python -m tests.frontend.opinfo

onnx-tests: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.importers.onnx_suite

# llama.cpp is built from source, so that it uses all that this machine has.
models: setup
	$(BIN)/python -m benchmarks.published_models
	$(BIN)/python -m benchmarks.language_models
	CMAKE_ARGS=-DLLAVA_BUILD=OFF $(BIN)/pip install --quiet --constraint constraints.txt \
		--no-binary llama-cpp-python llama-cpp-python gguf
	$(BIN)/python -m benchmarks.beside_llama_cpp

# The manual and the examples of the last release, unchanged, against today's package.
test-released: setup tools
	rm -rf build/released && mkdir -p build/released
	git archive $(RELEASE) -- . ':!src' | tar -x -C build/released
	MANUAL=build/released $(BIN)/pytest --quiet tests/test_docs.py -k examples_run
	cd build/released && for example in voice_activity.detect keyword_stream.spot custom_operator.int8_linear; \
		do ../../$(BIN)/python -m examples.$$example || exit 1; done

# PyPI's torch brings several gigabytes of CUDA libraries on Linux.
test-newest-torch:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --upgrade torch --editable '.[dev,examples,int8,zig]'
	CI= OMP_NUM_THREADS=1 .venv-newest/bin/pytest --quiet $(IN_PARALLEL) $(CORE_TESTS)

clean:
	rm -rf .venv .venv-newest build
