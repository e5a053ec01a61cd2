PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
NATIVE := $(wildcard fastcore/*.pyx fastcore/*.pxd fastcore/*.h)

.PHONY: run build test lint clean

run: build
	@exec $(BIN)/bucketwheel serve $(ARGS)

build: $(VENV)/.built

test: build $(VENV)/.extra-test $(VENV)/.extra-locust
	$(BIN)/pytest -q -n 3 $(ARGS)

lint: build $(VENV)/.extra-lint $(VENV)/.extra-locust
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PATH="$(abspath $(BIN)):$$PATH" cython-lint fastcore/*.pyx fastcore/*.pxd
	$(BIN)/lint-imports --no-cache

clean:
	rm -rf $(VENV) build dist fastcore/*.so .src/*.egg-info

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) pip setuptools Cython
	$(INSTALL) --no-build-isolation --editable .
	@touch $@ $(VENV)/.built

$(VENV)/.built: $(NATIVE) setup.py | $(VENV)/.installed
	$(BIN)/python setup.py --quiet build_ext --inplace
	@touch $@

# Reads the extra's list rather than installing ".[extra]", which would compile everything again.
$(VENV)/.extra-%: $(VENV)/.installed
	$(BIN)/python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
		print(*project['optional-dependencies']['$*'], sep='\n')" > $@.txt
	$(INSTALL) -r $@.txt
	@touch $@
