# Each target makes the virtual environment that it needs. To choose its Python or its place:
#     make test PYTHON=python3.11 VENV=.venv-3.11
PYTHON ?= python3
VENV ?= .venv
# The environment has no CUDA run time, and JAX would report that the tests' plug-in fails to start.
export JAX_PLATFORMS ?= cpu
RUN = $(VENV)/bin/python
INSTALL = $(RUN) -m pip install --quiet --constraint constraints.txt
PYTEST = $(RUN) -m pytest -n auto --dist loadfile

.PHONY: demo generate serve finetune align test test-slow test-kernels test-gpu test-models lint docs bench

demo: $(VENV)/has-base
	$(RUN) examples/demo.py

generate: $(VENV)/has-examples
	$(RUN) examples/generate.py $(ARGS)

serve: $(VENV)/has-examples
	$(RUN) examples/serve.py $(ARGS)

finetune: $(VENV)/has-examples
	$(RUN) examples/finetune.py $(ARGS)

align: $(VENV)/has-examples
	$(RUN) examples/align.py $(ARGS)

# Optimizing the machine code takes longer than these tests run. XLA's own passes still apply.
test test-slow: export XLA_FLAGS ?= --xla_backend_optimization_level=0
test: $(VENV)/has-test
	$(PYTEST) -m "not (model or kernels or slow)" $(ARGS)

test-slow: $(VENV)/has-test
	$(PYTEST) -m "slow and not (model or kernels)" $(ARGS)

test-kernels: $(VENV)/has-test $(VENV)/has-compilers
	$(PYTEST) -m kernels $(ARGS)

# In an environment of its own, since the usual one has a plug-in but no CUDA run time.
CUDA ?= cuda13
test-gpu: export JAX_PLATFORMS = cuda,cpu
test-gpu: $(VENV)-$(CUDA)/ready
	$(<D)/bin/python -m jaxops check
	$(<D)/bin/python -m pytest -v tests/pallas --on-device $(ARGS)

test-models: $(VENV)/has-test $(VENV)/has-examples
	$(RUN) -m pytest -m model tests/examples

lint: $(VENV)/has-lint $(VENV)/has-examples $(VENV)/has-bench
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	$(RUN) -m mypy

docs: $(VENV)/has-docs
	$(RUN) -m mkdocs build --strict

bench: $(VENV)/has-bench $(VENV)/has-examples
	$(RUN) -m benchmarks --chart docs/speed.svg $(ARGS)

$(VENV)/has-base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)-$(CUDA)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$(CUDA)]" pytest pytest-timeout
	touch $@

# One of the extras in pyproject.toml.
$(VENV)/has-%: $(VENV)/has-base
	$(INSTALL) --editable ".[$*]"
	touch $@
