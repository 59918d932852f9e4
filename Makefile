# Every target installs what it needs, from uv.lock, into a .venv* directory.
PYTHON ?= python3
UV := .venv-tools/bin/uv
PYTEST_ARGS ?= -q -n auto --maxprocesses 8 --dist loadfile
CORE_TESTS := $(wildcard $(addprefix tests/,storage engine formats state_dicts lora metrics discovery selection pipeline soups inspection))

# $(call sync,DIRECTORY,PYTHON_VERSION,UV_OPTIONS)
sync = python=$$(.ci/find-python $(2)) && UV_PROJECT_ENVIRONMENT=$(1) $(UV) sync -q --frozen --python "$$python" $(3)
# The tests start many interpreters, so they need cached bytecode.
pytest = PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(1)/bin/pytest $(PYTEST_ARGS)

.PHONY: demo test test-core test-frameworks test-paddle lint benchmark benchmark-paddle environment

demo: $(UV)
	$(call sync,.venv,3.14,--no-default-groups --inexact)
	.venv/bin/averager docs/demo/run --best 5
	.venv/bin/averager docs/demo/run --best 5 -o build/demo/average.pt --overwrite

test: lint test-core test-frameworks test-paddle

# Quick: the tests that need no framework, on the newest Python.
test-core: $(UV)
	$(call sync,.venv-3.15,3.15,--no-default-groups --group core)
	$(call pytest,.venv-3.15) $(CORE_TESTS) tests/test_packaging.py

test-frameworks: environment
	$(call pytest,.venv) -m "not paddle"

# Paddle has no build past Python 3.13.
test-paddle: $(UV)
	$(call sync,.venv-3.13,3.13)
	$(call pytest,.venv-3.13) -m "paddle or packaging"

lint: environment
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# ONLY names rows, as in: make benchmark ONLY=headline
benchmark: environment
	PYTHONDONTWRITEBYTECODE= .venv/bin/python -m benchmarks $(ONLY)

benchmark-paddle: $(UV)
	$(call sync,.venv-3.13,3.13)
	PYTHONDONTWRITEBYTECODE= .venv-3.13/bin/python -m benchmarks $(ONLY) Paddle

environment: $(UV)
	$(call sync,.venv,3.14)

# Outside the checkout, .python-version cannot send pyenv to an interpreter that is not installed.
$(UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.venv-tools"
	.venv-tools/bin/python -m pip install -q uv
