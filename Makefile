# Each target installs what it needs into .venv. Only Python 3.11+ and make are needed beforehand.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DOCS := $(VENV)-docs
# These interrupt a step at every line, compile a kernel for each rule and format, train models, or
# start ranks or a browser.
SLOW := tests/engines/test_interrupts.py tests/torch/sparse/test_interrupts.py \
	tests/rules/test_contract.py tests/rules/test_relatives.py tests/engines/test_contract.py \
	tests/torch/distributed tests/explain/page tests/optax/test_four_bits.py \
	tests/torch/report/test_healthy.py tests/torch/report/test_sharded.py
# These compile the GPU's kernels and run them on a simulator. They need a process in which Triton
# was not imported for its interpreter.
COMPILED := $(addprefix tests/engines/gpu/test_,compiled.py machine_code.py quick_ops.py simulator.py)

.PHONY: run test slow docs frameworks machines bench gpu

run: $(VENV)/.examples
	$(BIN)/python examples/mnist.py

# Two workers share the cores, so threads that spin while they wait would starve each other.
test slow frameworks machines: export OMP_WAIT_POLICY = passive
test slow frameworks machines: export OPENBLAS_NUM_THREADS = 1
test: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist loadfile $(addprefix --ignore=,tests/frameworks $(SLOW) $(COMPILED))

slow: $(VENV)/.test
	$(BIN)/pytest -n 2 --dist loadfile $(SLOW)
	TRITON_INTERPRET=0 $(BIN)/pytest -n 2 --dist loadfile $(COMPILED)

# Writes docs/api.md, or with CI set checks it, and builds the manual in build/site. The site is made
# from a copy of the tree, so that the pages' links lead to the same files as in the repository.
docs: $(DOCS)/.ready
	$(DOCS)/bin/python docs/site/api.py $(if $(CI),--check)
	rm -rf build/pages
	mkdir -p build/pages
	cp -R README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs benchmarks examples src tests build/pages
	$(DOCS)/bin/mkdocs build --strict --config-file docs/site/mkdocs.yml

frameworks: $(VENV)/.frameworks
	$(BIN)/pytest tests/frameworks

# Other Pythons, and Arm. That file says what it needs, and what runs where.
machines:
	$(MAKE) --file tests/machines/machines.mk --jobs 2 --keep-going --output-sync $(ONLY)

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ONLY)

# Installs nothing, so that it runs on a GPU machine's own Python, with no network.
gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU')"
	PYTHONPATH=src $(PYTHON) -m pytest -q tests/engines/gpu
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"

# One stamp for each dependency group of pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --group $* --editable ".[torch,explain]"
	touch $@

# The manual needs neither adamite nor torch, so its tools have a small environment of their own.
$(DOCS)/.ready: docs/site/requirements.txt
	$(PYTHON) -m venv $(DOCS)
	$(DOCS)/bin/pip install --quiet --requirement $<
	touch $@
