PYTHON ?= python3
# For example, make install EXTRAS=dev,cuda
EXTRAS ?= dev

.PHONY: install test lint

install: .venv/bin/python
	.venv/bin/python -m pip install --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch .venv/installed

test: .venv/installed
	.venv/bin/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv/installed: pyproject.toml constraints.txt
	$(MAKE) install

.venv/bin/python:
	$(PYTHON) -m venv .venv
