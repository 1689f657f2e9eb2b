# Each target sets up the environment that it needs, under .venv*.
PYTHON ?= python3
TORCH ?= torch
# SGLang and the compilers of CANN 9.0 and 9.1 have no build for Python 3.14. They get what their NPU images have.
OLDER_PYTHON ?= python3.11
OLDER_TORCH ?= torch==2.13.0
OLDEST_PYTHON ?= python3.10
# Stock Triton has a build for the newest Python, and triton-ascend has none.
NEWEST_PYTHON ?= python3.15
SGLANG_TESTS := tests/integrations/sglang
VLLM_TESTS := tests/integrations/vllm

# An NPU image keeps its own torch and Triton, and an NVIDIA machine uses the Triton that comes with torch.
# Anywhere else, triton-ascend supplies both the interpreter and Huawei's compiler.
NPU := $(shell command -v npu-smi)
GPU := $(shell command -v nvidia-smi)

# An extra's packages, to be installed on their own. Resolved together with a CUDA build of torch, which pins
# another Triton, they would make pip replace torch.
extra = $(shell sed -n 's/^$(1) = \[\(.*\)\]$$/\1/p' pyproject.toml | tr -d ,)

packages = $(CURDIR)/$(1)/$(shell $(OLDER_PYTHON) -c "import sys; print('lib/python%d.%d/site-packages' % sys.version_info[:2])")
# Lets a new environment see the packages of the one that it is made from.
see = echo 'import site; site.addsitedir("$(call packages,$(<D))")' > '$(call packages,$(@D))/base.pth'

# Python compiles only the modules that get used, which saves minutes. It must be allowed to keep what it compiled.
PIP := pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

# One target for each compiler lowers the kernels, and runs what the compiler made. $(1) is the environment.
910C := Ascend910_9362
950 := Ascend950PR_9579
lower = $(1)/bin/python -m tune.lower --soc $(2) --scope $(3)
lowered = $(1)/bin/python -m pytest -q --soc $(2) $(3)
ON_CORES := $(patsubst %,tests/lowered/test_%.py,kernels races on_chip)
ATTENTION := tests/lowered/test_kernels.py::test_attention
INDEXER := tests/lowered/test_kernels.py::test_the_indexer
RANDOM_BLOCKS := tests/properties/test_attention.py::test_the_block_op
CONTRACT := tests/properties $(patsubst %,tests/ops/test_%.py,field_faults block_op token_op select)
TRAINING := tests/ops/test_packed_op.py tests/ops/test_backward.py

COMPILERS := cann-9.3 cann-9.0 cann-9.1 3.2.0 950 gpu 3.2.0-cann-9.0  # The slowest comes first.

.PHONY: environments check test test-compilers test-sglang test-vllm test-transformers test-python-3.10 lint
.PHONY: sweep sweep-interpreter sweep-sglang sweep-transformers tables
.PHONY: $(COMPILERS:%=test-%) $(COMPILERS:%=sweep-%)

check: .venv/ready
	.venv/bin/triton-qsa check

test: .venv/ready
	.venv/bin/pytest -n 2 --dist loadgroup

test-compilers: $(COMPILERS:%=test-%)

test-cann-9.0: .venv-cann-9.0/ready
	$(call lower,$(<D),$(910C),quick)
	$(call lowered,$(<D),$(910C),-vv $(ON_CORES))

test-cann-9.1: .venv-cann-9.1/ready
	$(call lowered,$(<D),$(910C),-vv -k 'not tuner and not split' $(ON_CORES))

test-cann-9.3: .venv/ready
	$(call lower,$(<D),$(910C),quick)
	$(call lowered,$(<D),$(910C),-k 'not (test_kernels and schedule)' tests/lowered $(RANDOM_BLOCKS))

test-3.2.0: .venv-3.2/ready
	$(call lowered,$(<D),$(910C),-k 'not split' $(ATTENTION) $(INDEXER) tests/lowered/test_front_end.py)

test-3.2.0-cann-9.0: .venv-3.2-cann-9.0/ready
	$(call lowered,$(<D),$(910C),-k 'not split' $(ATTENTION))

test-950: .venv/ready
	$(call lower,$(<D),$(950),quick)
	$(call lowered,$(<D),$(950),tests/lowered/test_guards.py)

test-gpu: .venv-gpu/ready
	$(call lower,$(<D),sm_90,quick)
	$(<D)/bin/triton-qsa check --heads 4,1

test-sglang sweep-sglang: .venv/ready .venv-sglang/ready
	.venv/bin/python -m tests.integrations.tiny_models build/tiny-qwen4
	.venv-sglang/bin/pytest $(if $(filter sweep-%,$@),-m sweep) $(SGLANG_TESTS)

test-vllm: .venv-vllm/ready
	$(<D)/bin/python -m pytest $(VLLM_TESTS)

# The oldest transformers that we support is the one that SGLang pins. `make test` has the newest.
test-transformers sweep-transformers: .venv-sglang/ready
	$(<D)/bin/python -m pytest -q $(if $(filter sweep-%,$@),-m sweep) tests/integrations/test_transformers.py

test-python-3.10: .venv-python-3.10/ready
	$(<D)/bin/pytest -q --noconftest tests/test_without_torch.py

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# All that is too slow for CI. Run it after a kernel changes.
sweep: $(COMPILERS:%=sweep-%) sweep-interpreter sweep-sglang sweep-transformers

sweep-cann-9.0 sweep-cann-9.1: sweep-%: .venv-%/ready
	$(call lower,$(<D),$(910C),all)
	$(call lowered,$(<D),$(910C),-m '' $(ON_CORES))

sweep-cann-9.3: .venv/ready
	$(call lower,$(<D),$(910C),all)
	$(call lower,$(<D),Ascend910B4,shipped)
	$(call lowered,$(<D),Ascend910B4,-k stream $(ATTENTION))
	$(call lowered,$(<D),$(910C),-m '' tests/lowered $(CONTRACT) $(TRAINING))

sweep-3.2.0: .venv-3.2/ready
	$(call lower,$(<D),$(910C),all)
	$(call lowered,$(<D),$(910C),-m '' tests/lowered $(CONTRACT))

sweep-3.2.0-cann-9.0: .venv-3.2-cann-9.0/ready
	$(call lower,$(<D),$(910C),shipped)
	$(call lowered,$(<D),$(910C),$(ON_CORES))

sweep-950: .venv/ready
	$(call lower,$(<D),$(950),shipped)
	$(call lowered,$(<D),$(950),tests/lowered $(CONTRACT) $(TRAINING))

sweep-gpu: .venv-gpu/ready
	$(call lower,$(<D),sm_90,shipped)

sweep-interpreter: .venv/ready
	.venv/bin/pytest -q -m sweep

tables: .venv/ready .venv-cann-9.1/ready
	.venv/bin/python -m tune.tables
	.venv-cann-9.1/bin/python -m tune.tables

environments: .venv-sglang/ready .venv/ready .venv-3.2/ready .venv-gpu/ready .venv-python-3.10/ready
environments: .venv-cann-9.0/ready .venv-cann-9.1/ready .venv-3.2-cann-9.0/ready .venv-vllm/ready

# An environment is always made anew. Over an old one, torch would put its own Triton over triton-ascend's files.
.venv/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(if $(NPU),--system-site-packages) $(@D)
	$(if $(NPU),,$(@D)/bin/$(PIP) '$(TORCH)')
	$(@D)/bin/$(PIP) -e '.[test,dev]'
	$(if $(NPU)$(GPU),,$(@D)/bin/$(PIP) $(call extra,ascend))
	touch $@

.venv-3.2/ready: pyproject.toml
	$(OLDER_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/$(PIP) '$(OLDER_TORCH)' -e '.[test]'
	$(@D)/bin/pip uninstall -q -y triton
	$(@D)/bin/$(PIP) $(call extra,ascend-3-2)
	touch $@

.venv-gpu/ready: pyproject.toml
	$(NEWEST_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/$(PIP) torch triton -e .
	touch $@

.venv-sglang/ready: pyproject.toml $(wildcard $(SGLANG_TESTS)/requirements*.txt)
	$(OLDER_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/$(PIP) '$(OLDER_TORCH)'
	$(@D)/bin/$(PIP) -e . hypothesis pytest -r $(SGLANG_TESTS)/requirements.txt
	$(@D)/bin/$(PIP) $(call extra,ascend)
	$(@D)/bin/$(PIP) --no-deps -r $(SGLANG_TESTS)/requirements-no-deps.txt
	touch $@

.venv-vllm/ready: .venv-sglang/ready $(wildcard $(VLLM_TESTS)/requirements*.txt)
	$(OLDER_PYTHON) -m venv --clear $(@D)
	$(see)
	$(@D)/bin/$(PIP) -r $(VLLM_TESTS)/requirements.txt
	$(@D)/bin/$(PIP) --no-deps -r $(VLLM_TESTS)/requirements-no-deps.txt
	touch $@

# It has no torch, which for this Python would bring several GB of CUDA.
.venv-python-3.10/ready: pyproject.toml
	$(OLDEST_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/$(PIP) pytest $(filter-out "torch%,$(call extra,dependencies))
	$(@D)/bin/$(PIP) --no-deps -e .
	touch $@

.venv-cann-9.1/ready: pyproject.toml
	$(OLDER_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/$(PIP) '$(OLDER_TORCH)' -e '.[test]'
	$(@D)/bin/$(PIP) $(call extra,ascend) ascendnpu-ir==1.2.0
	touch $@

# Each of these has CANN 9.0's AscendNPU-IR.
.venv-cann-9.0/ready: .venv-cann-9.1/ready
.venv-3.2-cann-9.0/ready: .venv-3.2/ready
.venv-cann-9.0/ready .venv-3.2-cann-9.0/ready:
	$(OLDER_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/$(PIP) --ignore-installed ascendnpu-ir==1.1.0
	$(see)
	touch $@
