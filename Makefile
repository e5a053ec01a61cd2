PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
NATIVE := $(wildcard fastcore/*.pyx fastcore/*.pxd fastcore/*.h)

.PHONY: run build test test-install sanitize test-poll lint clean

run: build
	@exec $(BIN)/bucketwheel serve $(ARGS)

build: $(VENV)/.built

test: build $(VENV)/.extra-test $(VENV)/.extra-locust
	$(BIN)/pytest -q -n 3 $(ARGS)

# $(call variant,NAME,CFLAGS) builds a second copy of the package, in build/NAME/lib.
variant = CFLAGS="$(2)" LDFLAGS="$(2)" $(BIN)/python setup.py --quiet build \
	--build-lib build/$(1)/lib --build-temp build/$(1)/temp

# The first report ends the run, and -s lets it be seen. The two paradigms cover both ways of waking.
# Static thread-local storage, because the sanitizer cannot see how glibc locks the dynamic kind.
sanitize: build $(VENV)/.extra-test
	$(call variant,tsan,-fsanitize=thread -g -ftls-model=initial-exec)
	PYTHONPATH=build/tsan/lib LD_PRELOAD=$$($(CC) -print-file-name=libtsan.so) \
		TSAN_OPTIONS="halt_on_error=1 $(TSAN_OPTIONS)" \
		$(BIN)/pytest -q -s tests/fastcore tests/contract \
		-k "test_table or thread-pool or thread-per-object" $(ARGS)

# The reader as it is built where there is no epoll.
test-poll: build $(VENV)/.extra-test
	$(call variant,poll,-DBUCKETWHEEL_POLL)
	PYTHONPATH=build/poll/lib $(BIN)/pytest -q tests/contract -k thread-pool $(ARGS)

test-install:
	PYTHON=$(PYTHON) .ci/test-install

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
