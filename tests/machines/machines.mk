# `make machines`: steps and checks on other Pythons and on Arm. `ONLY=arm` picks one.
#
# It runs on x86-64 Linux, and needs micromamba, and Debian's qemu-user-static and
# libc6-arm64-cross. Every Python is conda-forge's. The environments take about 12 GB.
ROOT := $(CURDIR)/.venv-machines
HERE := tests/machines/machines.mk
MAMBA := micromamba create --quiet --yes --root-prefix $(ROOT)/mamba -c conda-forge --prefix
INSTALL := -m pip install --quiet --root-user-action ignore
NEEDED := llvmlite numpy scipy tqdm mpmath pytest
WITH_TORCH := tabulate hypothesis

export PYTHONPATH := $(CURDIR)/src
export NUMBA_CACHE_DIR = $(ROOT)/$@/kernels

# With no torch, tests/conftest.py can't be imported.
NUMPY_TESTS := -m pytest -q -p no:cacheprovider --noconftest tests/machines
TORCH_TESTS := -m pytest -q -p no:cacheprovider -k "not triton" tests/machines \
	tests/torch/compat/test_assumptions.py tests/engines/cpu/test_process.py \
	tests/torch/planning/test_plan.py tests/torch/test_describe.py

.PHONY: all arm free-threaded oldest newest
all: arm free-threaded oldest newest

# The oldest torch, NumPy, SciPy and llvmlite that pyproject.toml allows. This Python's `mmap` lacks
# MADV_HUGEPAGE. This torch is PyPI's CUDA build, since conda-forge's is not to be had everywhere.
$(ROOT)/oldest/.ready: $(HERE)
	$(MAMBA) $(@D) python=3.11.9 pip
	$(@D)/bin/python $(INSTALL) --no-compile $(NEEDED) $(WITH_TORCH) \
		torch==2.11.0 numpy==2.0.0 scipy==1.13.0 llvmlite==0.44.0
	touch $@

# NumPy alone, since torch has no small build for it.
$(ROOT)/newest/.ready: $(HERE)
	$(MAMBA) $(@D) python=3.15 pip
	$(@D)/bin/python $(INSTALL) $(NEEDED)
	touch $@

# Only PyPI's CUDA build of torch is free-threaded. It is worth its size, because objects have
# another layout in this Python, and the check before each step reads them. Triton, which
# torch would import, turns the GIL back on.
$(ROOT)/free-threaded/.ready: $(HERE)
	$(MAMBA) $(@D) python-freethreading=3.14 pip
	$(@D)/bin/python $(INSTALL) --no-compile $(NEEDED) $(WITH_TORCH) torch==2.14.1
	$(@D)/bin/python -m pip uninstall --quiet --yes --root-user-action ignore triton
	touch $@

# NumPy alone. Another Python's pip installs for it, many times sooner than under qemu.
$(ROOT)/arm/.ready: $(HERE) | $(ROOT)/newest/.ready
	$(MAMBA) $(@D) --platform linux-aarch64 python=3.14
	$(ROOT)/newest/bin/python $(INSTALL) --upgrade --no-compile --only-binary :all: \
		--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --python-version 3.14 \
		--target $(@D)/lib/python3.14/site-packages $(NEEDED)
	touch $@

oldest free-threaded: TESTS := $(TORCH_TESTS)
newest arm: TESTS := $(NUMPY_TESTS)
# A Graviton 2's cores, which qemu runs sooner than its default with every extension.
arm: EMULATOR := qemu-aarch64-static -cpu neoverse-n1 -L /usr/aarch64-linux-gnu

arm free-threaded oldest newest: %: $(ROOT)/%/.ready
	$(EMULATOR) $(ROOT)/$@/bin/python -m adamite doctor
	$(EMULATOR) $(ROOT)/$@/bin/python $(TESTS)
