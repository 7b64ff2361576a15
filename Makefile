# make demo    quantize a small chat model, generate from it beside the float model, and gate it
# make test    C++ tests, also under sanitizers; the C++ example, installed; Python tests
# make lint    clang-format, clang-tidy, ruff and mypy
# make wheel   build a wheel into dist/
# make check-installs OTHER_PYTHON=...   before a release: install every way, and run the main job
# make round-trips   exchange checkpoints with amd-quark and other producers, in .venv-producers
#
# CUDA kernels are built when nvcc is found; NARROWBIT_CUDA=OFF leaves them out. They are compiled
# once, in build/python, which the install, the wheel and clang-tidy share.

PYTHON ?= python3
VENV ?= .venv
PRODUCERS_VENV ?= .venv-producers
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
NARROWBIT_CUDA ?= AUTO
# pip, or uv, which is several times faster but reads none of pip's settings.
INSTALLER ?= pip
PYTEST_FLAGS ?=
PEER_CHECK ?=
OTHER_PYTHON ?=
INSTALL_KINDS ?= cpu $(if $(shell command -v nvcc),cuda)
DEMO_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# The reference writes the text to score, and a CPU takes minutes over windows of 512 tokens.
DEMO_GATE_FLAGS := --window 128 --max-tokens 2048

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
export NARROWBIT_CUDA
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

PIP := "$(BIN)/python" -m pip
INSTALL_WITH_pip := $(PIP) install --quiet
INSTALL_WITH_uv := "$(BIN)/uv" pip install --quiet --python "$(BIN)/python"
INSTALL := $(or $(INSTALL_WITH_$(INSTALLER)),$(error INSTALLER is $(INSTALLER), but must be pip or uv))
CMAKE := "$(BIN)/cmake"
# These tests use the CPU back end; the Python tests cover CUDA where there is a GPU.
CPP_TEST_FLAGS := -G Ninja -DNARROWBIT_TESTS=ON -DNARROWBIT_CUDA=OFF
# GCC leaves the last out of `undefined`, and quantizers are full of such casts.
SANITIZERS := address,undefined,float-cast-overflow
CTEST := "$(BIN)/ctest" --output-on-failure --no-tests=error --parallel $(JOBS)
# Isolation would put the headers of the build requirements at a new path, and recompile everything.
BUILD_FLAGS := --no-build-isolation --config-settings=build-dir=build/python
CPP_FOLDERS := $(wildcard benchmarks bindings examples include src tests)

.PHONY: demo install check-tools wheel check-installs clean
.PHONY: test configure-cpp test-cpp test-sanitizers test-example test-python test-peers
.PHONY: round-trips run-round-trips lint lint-format lint-tidy lint-python
# The targets share one environment and their build folders; each build is parallel inside.
.NOTPARALLEL:

demo: install
	"$(BIN)/narrowbit" quantize "$(DEMO_MODEL)" --scheme int8 --output build/demo-int8 --force
	"$(BIN)/python" scripts/compare_with_float.py "$(DEMO_MODEL)" build/demo-int8
	"$(BIN)/narrowbit" gate "$(DEMO_MODEL)" build/demo-int8 $(DEMO_GATE_FLAGS)

$(VENV)/build-tools.stamp: pyproject.toml scripts/requirements.py
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	  "narrowbit needs Python 3.11 or newer; name one with make PYTHON=...")'
	test -x "$(BIN)/pip" || $(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" scripts/requirements.py build > "$(VENV)/build-tools.txt"
	$(PIP) install --quiet --requirement "$(VENV)/build-tools.txt"
	touch $@

$(VENV)/check-tools.stamp: $(VENV)/build-tools.stamp
	"$(BIN)/python" scripts/requirements.py check > "$(VENV)/check-tools.txt"
	$(INSTALL) --requirement "$(VENV)/check-tools.txt"
	touch $@

check-tools: $(VENV)/check-tools.stamp

# Always runs: CMake knows best what is out of date.
install: $(VENV)/build-tools.stamp
	@echo "Building narrowbit. The first build downloads PyTorch and compiles the kernels."
	$(PIP) install --quiet $(BUILD_FLAGS) .

wheel: $(VENV)/build-tools.stamp
	$(PIP) wheel $(BUILD_FLAGS) --no-deps --wheel-dir dist .

check-installs: $(VENV)/build-tools.stamp
	$(if $(OTHER_PYTHON),,$(error name a newer Python than $(PYTHON) with OTHER_PYTHON=...))
	for kind in $(INSTALL_KINDS); do \
	  scripts/check-installs.sh $$kind "$(BIN)/python" "$(OTHER_PYTHON)" || exit; done

# Tests run side by side, so their idle threads must not spin.
test-cpp test-sanitizers test-python test-peers: export OMP_WAIT_POLICY := passive

test: test-cpp test-sanitizers test-example test-python $(if $(PEER_CHECK),test-peers)

configure-cpp: $(VENV)/build-tools.stamp
	$(CMAKE) -S . -B build/cpp $(CPP_TEST_FLAGS)

test-cpp: configure-cpp
	$(CMAKE) --build build/cpp
	$(CTEST) --test-dir build/cpp

test-sanitizers: $(VENV)/build-tools.stamp
	$(CMAKE) -S . -B build/sanitizers $(CPP_TEST_FLAGS) -DNARROWBIT_SANITIZE=$(SANITIZERS) \
	  -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG="-O1 -g1"
	$(CMAKE) --build build/sanitizers
	UBSAN_OPTIONS=print_stacktrace=1 $(CTEST) --test-dir build/sanitizers

test-example: configure-cpp
	$(CMAKE) --build build/cpp --target narrowbit
	rm -rf build/prefix build/example
	$(CMAKE) --install build/cpp --prefix build/prefix
	$(CMAKE) -S examples/cpp -B build/example -G Ninja -DCMAKE_PREFIX_PATH="$(CURDIR)/build/prefix"
	$(CMAKE) --build build/example
	build/example/linear_layer

# Most tests keep one core busy, so files run side by side, and the workers share out the cores.
test-python: check-tools install
	OMP_NUM_THREADS=$$((($(JOBS) + 3) / 4)) "$(BIN)/python" -m pytest --numprocesses $(JOBS) \
	  --maxprocesses 4 --dist loadfile --no-loadscope-reorder --durations 20 $(PYTEST_FLAGS)

# PEER_CHECK is a script that compares narrowbit.compat with other libraries' recorded outputs.
test-peers: install
	$(if $(PEER_CHECK),,$(error name the script with PEER_CHECK=...))
	"$(BIN)/python" "$(PEER_CHECK)"

# The producers pin older releases than the other targets use, so they have their own environment.
round-trips:
	$(MAKE) VENV="$(PRODUCERS_VENV)" run-round-trips

$(VENV)/producers.stamp: $(VENV)/build-tools.stamp $(wildcard tests/round_trips/requirements*.txt)
	$(PIP) install --quiet --requirement tests/round_trips/requirements.txt
	$(PIP) install --quiet --no-deps --requirement tests/round_trips/requirements-no-deps.txt
	touch $@

# Nothing here uses a GPU, so this builds the CPU kernels alone.
run-round-trips: $(VENV)/producers.stamp
	NARROWBIT_CUDA=OFF $(PIP) install --quiet --no-build-isolation \
	  --config-settings=build-dir=build/producers .
	"$(BIN)/python" -m pytest -s tests/round_trips $(PYTEST_FLAGS)
	"$(BIN)/python" tests/round_trips/generation_speed.py build/quark-int8

lint: lint-format lint-python lint-tidy

lint-format:
	find $(CPP_FOLDERS) \( -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh' \) -print0 \
	  | xargs -0 clang-format --dry-run --Werror

lint-python: check-tools install
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

lint-tidy: install configure-cpp
	"$(BIN)/python" scripts/clang_tidy.py --jobs $(JOBS) --builds build/cpp build/python -- $(CPP_FOLDERS)

clean:
	rm -rf build dist
