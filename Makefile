PYTHON ?= python3
BIN := .venv/bin
# Or each start of ongpu would compile it anew, which an installed one does not.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench demo docs drill gpu-wheels lint test test-lab test-all test-gpu

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -e '.[dev]'
	touch $@

demo: .venv/ready
	rm -rf build/demo/digits
	$(BIN)/ongpu example digits build/demo/digits
	cd build/demo/digits && ONGPU_HOME=../home ../../../$(BIN)/ongpu run

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/ready
	$(BIN)/mkdocs build --strict

# More workers than cores, since these tests spend much of their time waiting.
test: lint docs
	$(BIN)/pytest -n 5 -m 'not lab and not heavy'

IN_THE_LAB = $(BIN)/python -m lab up && trap '$(BIN)/python -m lab down' EXIT &&
# One worker for each group of the lab's clusters.
LAB = $(IN_THE_LAB) $(BIN)/pytest -n 4 --dist loadgroup

test-lab: .venv/ready
	$(LAB) -m 'lab and not heavy'

test-all: test
	$(LAB) -m 'lab or heavy'

# The machine with the GPU may have no network, so ongpu's dependencies can come as wheels.
DEPENDENCIES = $(shell $(PYTHON) -c "import shlex, tomllib; \
	print(shlex.join(tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies']))")
GPU_PYTHON ?= 3.12
GPU_ARCHITECTURE ?= x86_64
RECORDING ?= build/gpu-recording.json

gpu-wheels:
	$(PYTHON) -m pip download --quiet --only-binary=:all: --python-version $(GPU_PYTHON) \
		--platform manylinux2014_$(GPU_ARCHITECTURE) --platform manylinux_2_28_$(GPU_ARCHITECTURE) \
		--dest build/gpu-wheels $(DEPENDENCIES)

test-gpu:
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --upgrade --target build/gpu-site \
		$(if $(wildcard build/gpu-wheels),--no-index --find-links build/gpu-wheels) $(DEPENDENCIES)
	PYTHONPATH="$(CURDIR)/src:$(CURDIR)/build/gpu-site" $(PYTHON) -m hardware $(RECORDING) $(ONLY)

bench: .venv/ready
	$(IN_THE_LAB) $(BIN)/python -m bench $(ONLY)

drill: .venv/ready
	$(IN_THE_LAB) $(BIN)/python -m drill $(ONLY)
