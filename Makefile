# Every target sets up .venv by itself. `make TARGET PYTHON=python3` uses an environment that
# already has the dependencies, and runs kgen from this checkout without installing it.

ifndef PYTHON
PYTHON := .venv/bin/python
SETUP := .venv/installed-dev
else
SETUP := build/path/kgen_templates
export PYTHONPATH := $(CURDIR):$(CURDIR)/build/path$(if $(PYTHONPATH),:$(PYTHONPATH))
endif

.PHONY: demo example test test-all test-gpu test-newest-triton test-oldest-triton sweep lint generate bench

demo: $(SETUP)
	$(PYTHON) examples/demo.py

example: $(SETUP)
	$(PYTHON) examples/fine_tune.py $(ARGS)

test: $(SETUP)
	$(PYTHON) -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-all: $(SETUP)
	$(PYTHON) -m pytest -n 2 --dist worksteal $(ARGS)

test-gpu: $(SETUP)
	$(PYTHON) -m pytest --require-gpu -n auto --maxprocesses 12 --dist worksteal $(ARGS)

# Another Triton goes into a folder of its own, ahead of the environment's.
test-newest-triton: TRITON := triton
test-oldest-triton: TRITON := triton==3.6.0
test-newest-triton test-oldest-triton: $(SETUP)
	rm -rf build/$@
	$(PYTHON) -m pip install --no-deps --target build/$@ $(TRITON)
	PYTHONPATH="$(CURDIR)/build/$@$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTHON) -m pytest -n 2 --dist worksteal $(ARGS)

sweep: $(SETUP)
	KGEN_SWEEP=1 $(PYTHON) -m pytest -n 2 --dist worksteal -rs tests/kernels/swap -k test_sweep $(ARGS)

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command as lint; lint()' --no-cache --no-logo
	$(PYTHON) -m ruff check --isolated --extend-select B,I,UP generated
	$(PYTHON) -m ruff format --isolated --check generated
	$(PYTHON) -m black --check --quiet --diff generated

generate: $(SETUP)
	$(PYTHON) -m kgen update --force generated

bench: $(SETUP)
	$(PYTHON) benchmarks/suites.py $(ARGS)

.venv/bin/python:
	python3 -m venv .venv

.venv/installed-%: pyproject.toml constraints.txt | .venv/bin/python
	$(PYTHON) -m pip install --constraint constraints.txt --editable ".[$*]"
	touch $@

# An install gives templates/ its import name. Without one, this link does.
build/path/kgen_templates:
	mkdir -p $(@D)
	ln -sfn ../../templates $@
