# PYTHON names the interpreter.
# TORCH=cpu installs torch without CUDA. TORCH_INDEX=URL takes torch from any other package index.
PYTHON ?= python3
TORCH ?=
TORCH_INDEX ?=

ifneq ($(filter-out cpu,$(TORCH)),)
$(error TORCH is "$(TORCH)", but must be cpu or empty. For another build of torch, set TORCH_INDEX=URL)
endif
# On macOS, torch's default build has no CUDA.
ifeq ($(TORCH) $(shell uname -s),cpu Linux)
CPU_INDEX := https://download.pytorch.org/whl/cpu
endif
# .venv remembers its index, so that a newer pin of torch does not bring CUDA with it.
REMEMBERED_INDEX := $(shell cat .venv/torch-index 2>/dev/null)
INDEX := $(or $(TORCH_INDEX),$(CPU_INDEX),$(REMEMBERED_INDEX))

BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt
LIBP2P_EXTRA := ["project"]["optional-dependencies"]["libp2p"]

.PHONY: demo test test-slow test-gpu lint pins docs install libp2p vllm openenv verifiers prerequisites

demo: .venv/installed
	$(BIN)/rollswarm demo

test: .venv/installed-dev
	$(PYTEST)

test-slow: .venv/installed-dev libp2p vllm openenv verifiers
	$(PYTEST) -m slow

# ARGS passes options on, as in ARGS="--device cpu".
test-gpu: .venv/installed
	$(BIN)/python -m benchmarks.gpu.checks $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports

pins: .venv/installed-dev
	$(BIN)/python .ci/check_pins.py

docs: .venv/installed
	$(BIN)/python docs/generate.py

install: .venv/installed

libp2p: .venv-libp2p/installed

vllm: .venv-vllm/installed

openenv: .venv-openenv/installed

verifiers: .venv-verifiers/installed

prerequisites:
	@case "$$(uname -s)" in Linux|Darwin) ;; \
	*) echo "rollswarm runs on Linux and macOS. On Windows, use WSL." >&2; exit 1;; esac
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	echo "rollswarm needs Python 3.11 or newer, and $(PYTHON) is older or missing." >&2; \
	echo "Name another, as in: make demo PYTHON=python3.11" >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip, sqlite3, venv' 2>/dev/null || { \
	echo "$(PYTHON) lacks venv or sqlite3. On Debian or Ubuntu: apt install python3-venv" >&2; exit 1; }

.venv/installed: pyproject.toml constraints.txt | prerequisites
	$(PYTHON) -m venv .venv
ifneq ($(INDEX),)
	$(INSTALL) --no-deps --index-url "$(INDEX)" torch
	@echo "$(INDEX)" > .venv/torch-index
endif
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	touch $@

# The extra alone, without rollswarm. py-libp2p wants protobuf below 7, and builds fastecdsa from source.
.venv-libp2p/installed: pyproject.toml constraints-libp2p.txt | prerequisites
	@echo '#include <gmp.h>' | $(CC) $(CPPFLAGS) $(CFLAGS) -E - >/dev/null 2>&1 || { \
	echo "py-libp2p needs a C compiler and GMP's headers. On Debian or Ubuntu: apt install gcc libgmp-dev" >&2; \
	exit 1; }
	$(PYTHON) -m venv $(@D)
	$(PYTHON) -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)$(LIBP2P_EXTRA), sep="\n")' \
	< pyproject.toml > $(@D)/requirements.txt
	$(@D)/bin/python -m pip install --disable-pip-version-check \
	--constraint constraints-libp2p.txt --requirement $(@D)/requirements.txt
	touch $@

# For tests alone: the official wheels of vLLM, OpenEnv or verifiers, whose pins conflict with ours.
# Everything else, such as torch, rollswarm and pip itself, is borrowed from .venv.
.venv-%/installed: .venv/installed-dev constraints-%.txt
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	> "$$(echo $(@D)/lib/*/site-packages)/borrowed.pth"
	$(@D)/bin/python -m pip install --disable-pip-version-check --no-deps --no-compile \
	--requirement constraints-$*.txt
	touch $@
