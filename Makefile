PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt
VLLM_INSTALL := $(BIN)/uv pip install --quiet --no-compile --python .venv/vllm/bin/python
SHELL := bash

TOOLING_TESTS := $(addprefix tests/installation/,test_lowest_versions.py test_static_checks.py)

.PHONY: test-tooling test-vllm test-vllm-short refit accuracy demo test soak check constraints bench golden wheels

demo: .venv/.user
	$(BIN)/tilefwk demo

# Three workers keep two cores busy, since many tests wait for a server or a schedule.
test: .venv/.dev .venv/.python3.10 .venv/.torch .venv/.torch-npu .venv/.tritons
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(addprefix --ignore=,$(TOOLING_TESTS))

# These test the declared versions and the linters, not the product, and take over a minute.
test-tooling: .venv/.dev
	$(BIN)/pytest --numprocesses 2 $(TOOLING_TESTS)

soak: .venv/.dev .venv/.torch .venv/.tritons
	TILEFWK_SOAK=1 $(BIN)/pytest --numprocesses 2 tests/faults/test_kills.py tests/faults/test_races.py \
		tests/autotune

# The plugin and `tune-server` in real servers on the CPU. `.ci/run` runs the short form.
test-vllm: vllm-0.23.0 vllm-0.35.0 .venv/.tritons
	$(BIN)/pytest -s tests/integrations/against_vllm.py tests/tuning/server_against_vllm.py

test-vllm-short: vllm-0.23.0
	$(BIN)/pytest -s tests/integrations/against_vllm.py -k short

check: .venv/.dev
	$(BIN)/python tools/check.py

refit: .venv/.user
	$(BIN)/python tools/refit.py

accuracy: .venv/.bench
	$(BIN)/python tools/accuracy.py

bench: .venv/.dev .venv/.bench .venv/.torch .venv/.tritons
	$(BIN)/python -m benchmarks $(PARTS)

golden: .venv/.dev
	$(BIN)/python tests/golden/test_golden.py

wheels: $(BIN)/uv
	$(BIN)/uv build --quiet --out-dir dist .
	$(BIN)/uv build --quiet --out-dir dist runtime

constraints: $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --quiet --all-extras --universal --python-version 3.11 \
		--no-header --no-annotate --output-file constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.user: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	@touch $@

# By pip, whose settings may offer the CPU build. The default one brings gigabytes of CUDA.
.venv/.torch: | .venv/.dev
	$(BIN)/python -m pip install --quiet --no-compile torch==2.13.0
	@touch $@

# In a folder of its own, since torch would load it into every test.
.venv/.torch-npu: | $(BIN)/uv
	$(INSTALL) --no-deps --target .venv/torch-npu torch-npu==2.13.0
	@touch $@

# Each in a folder of its own, since all import as `triton`. The constraints hold triton-ascend 3.2.0.
.venv/.tritons: | $(BIN)/uv
	$(INSTALL) --no-deps --target .venv/upstream-triton triton==3.9.0
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target .venv/triton-ascend-3.6 \
		triton-ascend==3.6.0.post4
	@touch $@

# For the tests of tilefwk-runtime, which skip where there is neither Python 3.10 nor micromamba.
.venv/.python3.10: | $(BIN)/uv
	$(BIN)/uv python find 3.10 >/dev/null 2>&1 || ! command -v micromamba >/dev/null || \
		micromamba create --quiet --yes --prefix $(CURDIR)/.venv/python3.10 --channel conda-forge python=3.10
	@touch $@

# A serving machine: what `vllm serve` imports and tilefwk-runtime. It borrows the CPU build of torch.
.venv/vllm/.imports: tests/support/vllm/requirements.txt | .venv/.torch
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv/vllm
	cd .venv/vllm/lib/*/site-packages && ln -sf ../../../../lib/*/site-packages/{torch,torch-*,torchgen,functorch} .
	$(VLLM_INSTALL) --requirement $<
	$(VLLM_INSTALL) --no-deps xgrammar apache-tvm-ffi==0.1.11 compressed-tensors loguru
	@touch $@

.venv/vllm/0.%: | .venv/vllm/.imports
	$(VLLM_INSTALL) --no-deps --target $@ vllm==0.$*

.PRECIOUS: .venv/vllm/0.%
vllm-%: .venv/vllm/%
	$(VLLM_INSTALL) --reinstall-package tilefwk-runtime ./runtime

.venv/.%: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[$*]'
	@touch $@
