PYTHON ?= python3
PYTHON_310 ?= python3.10
BIN := .venv/bin
# Further toolchains for the tests, each in a folder of its own, as they cannot share an environment.
TOOLS := .venv/tools
# The tests start hundreds of interpreters, which would each compile all that they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-py310 test-hosts test-classic lint docs bench zoo zoo-optimum quantisation wheel

run: .venv/run.stamp
	$(BIN)/farm submit --models all

test: lint $(TOOLS)/stamp
	$(BIN)/pytest -n 2 --dist loadgroup -m 'not slow and not hosts' $(ARGS)

# The oldest Python that the farm supports, which JetPack 6 has.
test-py310: .venv/py310/stamp
	.venv/py310/bin/pytest tests/e2e/test_oldest_python.py tests/cluster/test_tokens.py $(ARGS)

# As root: a cluster of separate hosts with Ray's autoscaler, and the Dockerfiles.
test-hosts: .venv/dev.stamp
	$(BIN)/pytest -n 2 --dist loadgroup -m hosts $(ARGS)

# On a machine with an NVIDIA GPU. For another version:  make test-classic VERSION=10.16.1.11
test-classic: .venv/dev.stamp
	$(BIN)/pip install --quiet $(addsuffix $(if $(VERSION),==$(VERSION)),tensorrt tensorrt-lean)
	FARM_TEST_RUNTIME=tensorrt $(BIN)/pytest -m gpu -k "not rtx" $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev.stamp
	$(BIN)/python docs/make_commands.py

bench: .venv/dev.stamp
	$(BIN)/python -m benchmarks $(ARGS)

# Pretrained models on real inputs. Only their export needs PyTorch, which gets a venv of its own.
zoo: .venv/dev.stamp .venv/torch/stamp
	.venv/torch/bin/python benchmarks/zoo/export.py build/zoo $(ARGS)
	$(BIN)/python -m benchmarks.zoo build/zoo $(ARGS)
	$(if $(ARGS),,$(MAKE) zoo-optimum)

# From Optimum's exporter through farm init, submit, promote and pull.
zoo-optimum: .venv/dev.stamp .venv/optimum/stamp
	$(BIN)/python -m benchmarks.zoo.exported build/zoo/optimum $(ARGS) --exporter .venv/optimum/bin/optimum-cli

quantisation: .venv/dev.stamp .venv/torch/stamp
	.venv/torch/bin/pip install --quiet --no-deps --requirement benchmarks/quantisation/requirements.txt
	.venv/torch/bin/python benchmarks/zoo/export.py build/zoo resnet-50 distilbert
	.venv/torch/bin/python benchmarks/quantisation/data.py build/zoo
	$(BIN)/python -m benchmarks.quantisation build/zoo $(ARGS)

.venv/torch/stamp: benchmarks/zoo/requirements.txt | $(BIN)/python
	$(PYTHON) -m venv .venv/torch
	.venv/torch/bin/pip install --quiet --requirement $<
	touch $@

.venv/optimum/stamp: benchmarks/zoo/optimum.txt | $(BIN)/python
	$(PYTHON) -m venv --clear .venv/optimum
	.venv/optimum/bin/pip install --quiet --requirement $<
	touch $@

.venv/py310/stamp: pyproject.toml | $(BIN)/python
	$(PYTHON_310) -m venv --clear .venv/py310
	.venv/py310/bin/pip install --quiet --no-compile --editable '.[build,rtx]' pytest pytest-timeout
	touch $@

wheel: $(BIN)/python
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/run.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[build,rtx]'
	touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@

$(TOOLS)/stamp: Makefile | .venv/dev.stamp
	$(call tool,old-rtx,tensorrt-rtx-cu13==1.6.1.120 tensorrt-rtx-cu13-libs==1.6.1.120 tensorrt-rtx-cu13-bindings==1.6.1.120)
	$(call tool,bindings-lean,tensorrt-lean-cu13-bindings==10.16.1.11)
# These two have no wheels for the newest Pythons, where their tests are skipped.
	-$(call tool,bindings-8,tensorrt-bindings==8.6.1)
	-$(call tool,bindings-10.3,tensorrt-cu12-bindings==10.3.0)
	$(call tool,bindings-10,tensorrt-cu13-bindings==10.16.1.11)
	$(call tool,bindings-11,tensorrt-cu13-bindings==11.4.0.106)
	$(call tool,triton,tritonclient)
	touch $@

tool = $(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(TOOLS)/$(1) $(2)
