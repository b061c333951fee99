# The Pythons that octjax supports, newest first. A new environment takes the first that is here, or else python3.
VERSIONS = 3.13 3.12 3.11
PYTHON ?= $(shell sh .ci/find-python $(VERSIONS) || echo python3)
VENV = .venv
# For example, make install EXTRAS=dev,cuda
EXTRAS ?= dev
INSTALL = $(VENV)/bin/python -m pip install --constraint constraints.txt --editable
PYTEST = $(VENV)/bin/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

# What rests on JAX, Flax, Optax and Orbax, and so is worth running on each Python's versions of them.
CORE = tests/networks tests/objectives tests/federation tests/training/test_step.py \
	tests/training/test_restoring.py tests/commands/test_pretrain.py tests/test_augment.py tests/test_losses.py \
	tests/test_release.py tests/segmentation/test_targets.py

.PHONY: install demo docs test test-core test-first-contact test-consortium lint

install: $(VENV)/bin/pip
	$(INSTALL) ".[$(EXTRAS)]"
	touch $(VENV)/installed

demo: $(VENV)/bin/octjax
	$(VENV)/bin/octjax demo $(ARGS)

# Any warning fails it: a broken link or anchor, or a page that the README does not list.
docs: $(VENV)/bin/sphinx-build
	$(VENV)/bin/python docs/generate.py
	rm -rf build/site
	$(VENV)/bin/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs --doctree-dir build/doctrees . build/site
	@echo "Open build/site/index.html"

test: $(VENV)/installed
	$(PYTEST) --ignore=tests/first_contact --ignore=tests/consortium $(ARGS)
	@echo "Left out as slow: the demo, the wheel, the notebooks and the docs' commands. Run make test-first-contact."
	@echo "So is federation between processes. Run make test-consortium."

test-core: $(VENV)/installed
	$(PYTEST) $(CORE) $(ARGS)

test-first-contact: $(VENV)/installed
	$(PYTEST) tests/first_contact $(ARGS)

# FLARE runs only where it can reach nothing: in a network namespace with loopback alone. Where none can be
# made, the tests that need it skip and say so.
LOOPBACK = $(VENV)/bin/python benchmarks/loopback.py
test-consortium: $(VENV)/installed
	$$($(LOOPBACK) true 2>/dev/null && echo $(LOOPBACK)) $(PYTEST) tests/consortium $(ARGS)

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/installed: pyproject.toml constraints.txt
	$(MAKE) install

# The demo needs no extra.
$(VENV)/bin/octjax: pyproject.toml constraints.txt | $(VENV)/bin/pip
	$(INSTALL) .

$(VENV)/bin/sphinx-build: pyproject.toml constraints.txt | $(VENV)/bin/pip
	$(INSTALL) ".[docs]"
	touch $@

# pip comes last, so an environment that was left half made is made again.
$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "octjax needs Python 3.11 or later. Name one, as in: make demo PYTHON=python3.12" >&2; exit 2; }
	$(PYTHON) -m venv $(VENV)
