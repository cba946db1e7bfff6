PYTHON_VERSION ?= $(file <.python-version)
VENV ?= .venv
BIN := $(VENV)/bin
# `make qualify` uses the host's own interpreter and packages.
PYTHON ?= python3

# Many containers set this, and each process that the tests start would then compile all of our sources again.
unexport PYTHONDONTWRITEBYTECODE

# cu13 or cu12 as the driver needs, and empty where there is no GPU.
DRIVER_EXTRA = $(shell $(BIN)/python -c 'from softwarp.system.driver import get_required_extra; print(get_required_extra() or "")')
EXTRA ?= $(or $(DRIVER_EXTRA),cu13)

# pip resolves all extras at once, so that none downgrades another's packages. PyPI's PyTorch needs CUDA 13.
install_extras = $(BIN)/pip install --quiet --editable '.[$(shell echo $(EXTRA) $1 | tr ' ' ,)]'

.PHONY: qualify bench test lint gate record figures

bench: $(VENV)/.installed-bench
	$(BIN)/softwarp bench $(ARGS)

test: $(VENV)/.installed-test
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

# For a GPU host that is offline: it installs nothing.
qualify:
	PYTHONPATH="$(CURDIR)/kernels:$(CURDIR)/harness:$$PYTHONPATH" $(PYTHON) -m softwarp_harness qualify $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

gate record: $(VENV)/.installed-dev
	$(BIN)/softwarp $@ $(ARGS)

figures: $(VENV)/.installed-test
	$(BIN)/python docs/figures/generate.py $(ARGS)

# PYENV_VERSION activates pyenv's shim for that version.
$(BIN)/pip:
	@PYENV_VERSION=$(PYTHON_VERSION) python$(PYTHON_VERSION) -m venv $(VENV) 2>/dev/null \
	  || uv venv --seed --allow-existing --python $(PYTHON_VERSION) $(VENV) 2>/dev/null \
	  || { echo "softwarp needs Python $(PYTHON_VERSION): install uv, or python$(PYTHON_VERSION) with its venv module" >&2; exit 1; }

$(VENV)/.installed-base: pyproject.toml | $(BIN)/pip
	@$(BIN)/python -c 'import sys; (3, 12) <= sys.version_info < (3, 15) or sys.exit("$(VENV) has Python %d.%d, and softwarp needs 3.12 to 3.14: delete it" % sys.version_info[:2])'
	$(BIN)/pip install --quiet --upgrade pip  # the one that Python 3.12 bundles cannot resolve PyTorch's pin of cuda-toolkit
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-bench: $(VENV)/.installed-base
	$(call install_extras,$(if $(filter cu13,$(DRIVER_EXTRA)),peers))
	touch $@

$(VENV)/.installed-test $(VENV)/.installed-dev: $(VENV)/.installed-%: $(VENV)/.installed-base
	$(call install_extras,$* $(if $(filter cu12,$(EXTRA)),,test-nvcc test-torch))
	touch $@
