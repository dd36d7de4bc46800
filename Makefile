# `make demo` and `make test` set up .venv themselves. PYTHON=... picks its interpreter.
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# torch is held at the release that the figures in docs/ were measured on.
PINS := 'torch==2.11.*'
# Their own requirements would move transformers and tensordict, and bring a hundred packages.
FRAMEWORKS := verl==0.9.1 ms-swift==4.6.0 mcore-bridge==1.6.5 megatron-bridge==0.8.0
RELEASES := 0.16.1 0.17.1 0.18.2 0.19.2 0.20.1 0.21.0
SEEDS := 0-329
TRAINERS := ms-swift bridge verl
NO_DEPS_bridge := megatron-bridge==0.8.0
NO_DEPS_verl := megatron-bridge==0.5.1
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
ON_RELEASES := sh scripts/test_releases.sh $(BIN)/python

# Every test process imports torch, so what it imports is compiled once, on first use.
unexport PYTHONDONTWRITEBYTECODE
# Stock builds an extension. In a shared folder, torch 2.11 waits forever on 2.14's lock file.
export TORCH_EXTENSIONS_DIR := $(abspath $(VENV))/torch_extensions

.PHONY: demo test test-all parity trainers trainer test-oldest releases torches test-oldest-torch test-newest-torch lint bench clean

demo: $(READY)
	$(BIN)/python examples/compare.py

test: $(READY)
	$(PYTEST) -m 'not slow'

test-all: $(READY)
	$(PYTEST)

parity: $(READY)
	$(PYTEST) tests_extend/system_tests/test_parity.py --seeds $(SEEDS)

trainers: $(TRAINERS:%=$(VENV)-%/.ready)
	$(PYTEST) tests_extend/trainers

trainer: $(VENV)-ms-swift/.ready
	$(BIN)/python -m pytest tests_extend/trainers -m 'not slow'

test-oldest: $(READY)
	$(ON_RELEASES) "$(firstword $(RELEASES))" $(PYTEST) -m 'not slow' $$(grep '^[^#]' scripts/oldest_tests.txt)

releases: $(READY)
	$(ON_RELEASES) "$(RELEASES)" $(PYTEST)

torches:
	$(MAKE) --keep-going test-oldest-torch test-newest-torch

test-oldest-torch:
	$(MAKE) test VENV=$(VENV)-oldest PINS="'torch==2.8.0' 'wrapt==1.16.0'"

test-newest-torch:
	rm -f $(VENV)-newest/.ready
	$(MAKE) test VENV=$(VENV)-newest PINS=

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m benchmarks.kernels.loss
	$(BIN)/python -m benchmarks.kernels.entropy
	$(BIN)/python -m benchmarks.kernels.head
	$(BIN)/python -m benchmarks.kernels.buckets
	$(BIN)/python -m benchmarks.kernels.attention
	$(BIN)/python -m benchmarks.kernels.layer_kernels
	$(BIN)/python -m benchmarks.training.optimizer
	$(BIN)/python -m benchmarks.kernels.offload
	$(BIN)/python -m benchmarks.training.nan_check
	$(BIN)/python -m benchmarks.training.step
	$(BIN)/python -m benchmarks.training.changing_rows
	$(BIN)/python -m benchmarks.training.layers
	$(BIN)/python -m benchmarks.kernels.aux_losses
	$(BIN)/python -m benchmarks.training.moe_layer
	$(BIN)/python -m benchmarks.kernels.moe
	$(BIN)/python -m benchmarks.kernels.router
	$(BIN)/python -m benchmarks.training.curves
	$(BIN)/python -m benchmarks.training.fp8_curves
	$(ON_RELEASES) 0.19.2 $(BIN)/python -m benchmarks.training.rl  # verl's engine imports on none newer
	$(BIN)/python -m benchmarks.training.curves --experts 8 --layers 2 --seq-length 512 --vocab-size 8192 --steps 400

clean:
	rm -rf $(VENV) $(VENV)-* build dist results *.egg-info

$(READY): pyproject.toml
	python="$$(sh scripts/find_python.sh "$(PYTHON)")" && "$$python" -m venv --clear $(VENV)
	$(BIN)/python -m pip install --no-compile --editable '.[dev]' $(PINS)
	$(BIN)/python -m pip install --no-compile --no-deps --ignore-requires-python $(FRAMEWORKS)
	touch $@

# The README's install line in an empty environment. Only torch is linked in, as it takes minutes.
$(VENV)-%/.ready: requirements/%.txt $(READY)
	$(BIN)/python -m venv --clear $(@D)
	cd $(@D)/lib/python*/site-packages && for name in torch nvidia cuda triton functorch; do \
		ln -s $(abspath $(VENV))/lib/python*/site-packages/$$name* .; done
	$(@D)/bin/python -m pip install --no-compile --editable . --requirement $< $(PINS)
	$(if $(NO_DEPS_$*),$(@D)/bin/python -m pip install --no-compile --no-deps $(NO_DEPS_$*))
	touch $@
