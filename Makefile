# Each target sets up what it needs, in $(VENV). If $(PYTHON) has torch, that one is used and never replaced.
# Otherwise pip installs $(TORCH), which may carry options such as --index-url.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.16.0
# Where this device exists, make stops unless torch can use the AMD GPU, or you name a TORCH. KFD= goes on anyway.
KFD ?= /dev/kfd
# Where `make hub` writes the Hub's tree.
TREE ?= dist/hub
BIN := $(VENV)/bin
# The compiler stays apart from the Triton that torch brings, which is usually another version.
COMPILER := $(abspath $(VENV))/compiler
# So does the oldest supported set of transformers, kernels and huggingface_hub, from the newest.
OLDEST := $(abspath $(VENV))/oldest
# With more threads than cores, torch's spin while they wait, and a tiny model's test takes ten times as long.
# The Hub's timeout is long enough for a slow mirror; an inherited one of over 24 days would overflow in httpcore2.
PYTEST := OMP_NUM_THREADS=1 HF_HUB_ETAG_TIMEOUT=3600 $(BIN)/python -m pytest -n 2 --dist worksteal
CLI := PYTHONPATH=torch-ext:cli $(BIN)/python -m skinny_cli
REQUIRE_RIGHT_TORCH := $(if $(KFD),@PYTHONPATH=cli $(BIN)/python -m skinny_cli.rocm $(KFD))

# PREBUILT=1 takes the binaries that are in torch-ext/, as the workflow's later jobs take those of the first.
ifndef PREBUILT
SOME_BINARIES := compile
ALL_BINARIES := compile-all
endif

.PHONY: demo check bench test test-oldest quick lint targets compile compile-all hub publish figures

demo check bench: $(VENV)/models.done $(SOME_BINARIES)
	$(CLI) $@ $(ARGS)

test: $(VENV)/test.done $(VENV)/compiler.done $(ALL_BINARIES)
	PYTHONPATH=$(COMPILER) $(PYTEST) $(ARGS)

# The newest huggingface_hub registers a pytest plugin that the oldest does not have.
# The simulator, the real model and the benchmarks take most of the time, and test the versions least.
test-oldest: $(VENV)/test.done $(VENV)/compiler.done $(VENV)/oldest.done $(ALL_BINARIES)
	PYTHONPATH=$(OLDEST):$(COMPILER) $(PYTEST) -p no:huggingface_hub tests/cli tests/models \
		-k "not gfx and not smollm2 and not test_bench_" $(ARGS)

quick: $(VENV)/test.done $(VENV)/compiler.done $(ALL_BINARIES)
	PYTHONPATH=$(COMPILER) $(PYTEST) -m "not slow" -k "not gfx950 and not gfx90a" $(ARGS)

# Writes the manual's tables and chart from docs/figures. ARGS names files of `bench --json`, to keep there first.
figures: $(VENV)/models.done
	PYTHONPATH=torch-ext:cli $(BIN)/python -m skinny_cli.bench.pages $(ARGS)

lint: $(VENV)/test.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

targets:
	@$(PYTHON) -m kernel_src.targets

# For SKINNY_KERNELS_TARGETS; else this machine's GPUs; else gfx942.
compile: $(VENV)/compiler.done
	PYTHONPATH=$(COMPILER) $(BIN)/python -m kernel_src.build --reports dist/registers

compile-all: $(VENV)/compiler.done
	SKINNY_KERNELS_TARGETS=all PYTHONPATH=$(COMPILER) $(BIN)/python -m kernel_src.build --reports dist/registers

hub: $(VENV)/publish.done $(ALL_BINARIES)
	$(CLI) export $(TREE)

# Uploads what `make hub` wrote to REPO=ORG/NAME.
publish: $(VENV)/publish.done
	$(CLI) publish "$$REPO" --tree $(TREE) $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(PYTHON) -c 'import importlib.util as u; s = u.find_spec("torch"); print(s.origin.rsplit("/", 2)[0] if s else "")' \
		> "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/your-torch.pth"

# A step of its own, because $(VENV) may be one that you made, with an old pip or none.
$(VENV)/pip.done: | $(BIN)/python
	$(BIN)/python -m ensurepip > /dev/null
	$(BIN)/python -m pip install --quiet --upgrade "pip>=25.1"
	touch $@

$(VENV)/torch.done: | $(VENV)/pip.done
ifeq ($(origin TORCH), file)
	$(REQUIRE_RIGHT_TORCH)
endif
	$(BIN)/python -m pip show --quiet torch 2>/dev/null || $(BIN)/python -m pip install --quiet $(TORCH)
	touch $@

$(VENV)/models.done $(VENV)/test.done: | $(VENV)/torch.done

$(VENV)/compiler.done $(VENV)/oldest.done: $(VENV)/%.done: pyproject.toml | $(VENV)/pip.done
	rm -rf $(VENV)/$*
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --target $(VENV)/$* --group $*
	touch $@

$(VENV)/models.done $(VENV)/test.done $(VENV)/publish.done: $(VENV)/%.done: pyproject.toml | $(VENV)/pip.done
	$(BIN)/python -m pip install --quiet --group $*
	touch $@
