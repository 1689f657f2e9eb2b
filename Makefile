# Each target sets up the environment that it needs, under .venv*.
PYTHON ?= python3
TORCH ?= torch==2.13.0
SGLANG_TESTS := tests/integrations/sglang

# An NPU image keeps its own torch and Triton, and an NVIDIA machine uses the Triton that comes with torch.
# Anywhere else, triton-ascend supplies both the interpreter and Huawei's compiler.
NPU := $(shell command -v npu-smi)
GPU := $(shell command -v nvidia-smi)

# An extra's packages, to be installed on their own. Resolved together with a CUDA build of torch, which pins
# another Triton, they would make pip replace torch.
extra = $(shell sed -n 's/^$(1) = \[\(.*\)\]$$/\1/p' pyproject.toml | tr -d ,)

packages = $(CURDIR)/$(1)/$(shell $(PYTHON) -c "import sys; print('lib/python%d.%d/site-packages' % sys.version_info[:2])")

# What runs again on the lowered kernels.
LOWERED_TESTS := tests/lowered tests/properties $(patsubst %,tests/ops/test_%.py,field_faults block_op token_op select)

.PHONY: environments check test test-lowered test-lowered-3.6 test-lowered-3.2 test-lowered-950 test-sglang lint
.PHONY: lower lower-3.2 lower-950 lower-gpu tables

check: .venv/ready
	.venv/bin/triton-qsa check

test: .venv/ready
	.venv/bin/pytest -n 2 --dist loadgroup

test-lowered: test-lowered-3.2 test-lowered-3.6 test-lowered-950

test-lowered-3.6: .venv/ready
	.venv/bin/pytest -q --soc Ascend910_9362 $(LOWERED_TESTS)

test-lowered-3.2: .venv-3.2/ready
	.venv-3.2/bin/pytest -q --soc Ascend910_9362 $(LOWERED_TESTS)

test-lowered-950: .venv/ready
	.venv/bin/pytest -q --soc Ascend950PR_9579 $(LOWERED_TESTS)

test-sglang: .venv/ready .venv-sglang/ready
	.venv/bin/python -m tests.integrations.tiny_models build/tiny-qwen4
	.venv-sglang/bin/pytest $(SGLANG_TESTS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

lower: .venv/ready
	.venv/bin/python -m tune.lower

lower-3.2: .venv-3.2/ready
	.venv-3.2/bin/python -m tune.lower

lower-950: .venv/ready
	.venv/bin/python -m tune.lower --soc Ascend950PR_9579 --scope shipped

lower-gpu: .venv-gpu/ready
	.venv-gpu/bin/python -m tune.lower --soc sm_90 --scope shipped

tables: .venv/ready .venv-3.2/ready
	.venv/bin/python -m tune.tables
	.venv-3.2/bin/python -m tune.tables

environments: .venv-sglang/ready .venv/ready .venv-3.2/ready .venv-gpu/ready

.venv/ready: pyproject.toml
	$(PYTHON) -m venv $(if $(NPU),--system-site-packages) $(@D)
	$(if $(NPU),,$(@D)/bin/pip install -q '$(TORCH)')
	$(@D)/bin/pip install -q -e '.[test,dev]'
	$(if $(NPU)$(GPU),,$(@D)/bin/pip install -q $(call extra,ascend))
	touch $@

.venv-3.2/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q '$(TORCH)' -e '.[test]'
	$(@D)/bin/pip uninstall -q -y triton
	$(@D)/bin/pip install -q $(call extra,ascend-3-2)
	touch $@

.venv-gpu/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q '$(TORCH)' triton -e .
	touch $@

.venv-sglang/ready: pyproject.toml $(wildcard $(SGLANG_TESTS)/requirements*.txt)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q '$(TORCH)'
	$(@D)/bin/pip install -q -e . hypothesis pytest -r $(SGLANG_TESTS)/requirements.txt
	$(@D)/bin/pip install -q $(call extra,ascend)
	$(@D)/bin/pip install -q --no-deps -r $(SGLANG_TESTS)/requirements-no-deps.txt
	touch $@

# Each of these has its own AscendNPU-IR, and sees the packages of the environment that it is made from.
.venv-cann-9.0/ready .venv-cann-9.1/ready: .venv/ready
.venv-3.2-cann-9.0/ready: .venv-3.2/ready
.venv-cann-9.0/ready .venv-3.2-cann-9.0/ready: NPU_IR := 1.1.0
.venv-cann-9.1/ready: NPU_IR := 1.2.0
.venv-cann-9.0/ready .venv-cann-9.1/ready .venv-3.2-cann-9.0/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --ignore-installed ascendnpu-ir==$(NPU_IR)
	echo 'import site; site.addsitedir("$(call packages,$(<D))")' > '$(call packages,$(@D))/base.pth'
	touch $@
