# Each target sets up what it needs, in $(VENV). If $(PYTHON) has torch, that one is used and never replaced.
# Otherwise pip installs $(TORCH), which may carry options such as --index-url.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
# The compiler stays apart from the Triton that torch brings, which is usually another version.
COMPILER := PYTHONPATH=$(abspath $(VENV))/compiler
PYTEST := $(BIN)/python -m pytest -n 2

.PHONY: demo test quick lint compile compile-all

demo: $(VENV)/models.done compile
	PYTHONPATH=torch-ext:cli $(BIN)/python -m skinny_cli demo

test: $(VENV)/test.done compile-all
	$(COMPILER) $(PYTEST) $(ARGS)

quick: $(VENV)/test.done compile-all
	$(COMPILER) $(PYTEST) -m "not slow" -k "not gfx950 and not gfx90a" $(ARGS)

lint: $(VENV)/test.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# For SKINNY_KERNELS_TARGETS; else this machine's GPUs; else gfx942.
compile: $(VENV)/compiler.done
	$(COMPILER) $(BIN)/python -m kernel_src.build

compile-all: $(VENV)/compiler.done
	SKINNY_KERNELS_TARGETS=gfx90a,gfx942,gfx950,sm_90 $(COMPILER) $(BIN)/python -m kernel_src.build

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(PYTHON) -c 'import importlib.util as u; s = u.find_spec("torch"); print(s.origin.rsplit("/", 2)[0] if s else "")' \
		> "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/your-torch.pth"

# A step of its own, because $(VENV) may be one that you made, with an old pip or none.
$(VENV)/pip.done: | $(BIN)/python
	$(BIN)/python -m ensurepip > /dev/null
	$(BIN)/python -m pip install --quiet --upgrade "pip>=25.1"
	touch $@

$(VENV)/compiler.done: pyproject.toml | $(VENV)/pip.done
	$(BIN)/python -m pip install --quiet --upgrade --target $(VENV)/compiler --group compiler
	touch $@

$(VENV)/%.done: pyproject.toml | $(VENV)/pip.done
	$(BIN)/python -m pip show --quiet torch 2>/dev/null || $(BIN)/python -m pip install --quiet $(TORCH)
	$(BIN)/python -m pip install --quiet --group $*
	touch $@
