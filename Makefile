PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
NATIVE := $(wildcard fastcore/*.pyx fastcore/*.pxd fastcore/*.h loadtest/*.pyx loadtest/*.pxd loadtest/*.h)
NATIVE += $(wildcard fastcore/framers/*.pyx fastcore/framers/*.pxd loadtest/benchmarks/*.pyx)
NATIVE += $(wildcard server/*/*.pyx server/*/*.pxd paradigms/*/*.pyx paradigms/*/*.pxd)

.PHONY: run demo locust cluster-demo build test test-slow test-free-threaded test-install sanitize test-poll lint clean soak

run: build
	@exec $(BIN)/bucketwheel serve $(ARGS)

demo: build $(VENV)/.extra-console
	@exec $(BIN)/python examples/console_demo.py $(ARGS)

locust: build $(VENV)/.extra-locust
	@exec $(BIN)/bucketwheel locust $(ARGS)

# With no etcd on the PATH it fetches Debian's, into build/.
cluster-demo: build
	@PATH="$$(.ci/install-etcd):$$PATH" exec $(BIN)/python examples/cluster_demo.py $(ARGS)

build: $(VENV)/.built

# Many tests start the command, which is slow without cached bytecode.
test: build $(VENV)/.extra-test
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 4 --dist worksteal -m "not slow" $(ARGS)

# What would take `make test` past three minutes.
test-slow: build $(VENV)/.extra-test $(VENV)/.extra-locust $(VENV)/.extra-lint
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 2 --dist worksteal -m slow $(ARGS)

# $(call variant,NAME,CFLAGS) builds a second copy of the package, in build/NAME/lib.
variant = CFLAGS="$(2)" LDFLAGS="$(2)" $(BIN)/python setup.py --quiet build \
	--build-lib build/$(1)/lib --build-temp build/$(1)/temp

# Where a node's thread meets the workers.
NODE_TESTS := $(addprefix tests/server/cluster/test_,ownership.py churn.py locks.py)
NODE_TESTS += tests/server/supervisor/test_login_order.py
# Where the loop posts datagrams, and a turn meets another app's frames.
LISTENER_TESTS := $(addprefix tests/server/listeners/test_,udp.py several_apps.py auto.py)
# Where the reader and the workers record for a tap, and the loop takes their records.
LISTENER_TESTS += tests/server/listeners/test_tap.py
# The same for a trace.
LISTENER_TESTS += tests/server/admin/test_trace.py

.PHONY: sanitize-threads sanitize-address
sanitize: sanitize-threads sanitize-address

# The first report ends the run, and -s lets it be seen. The two paradigms cover both ways of waking.
# Static thread-local storage, because the sanitizer cannot see how glibc locks the dynamic kind.
sanitize-threads: build $(VENV)/.extra-test
	$(call variant,tsan,-fsanitize=thread -g -ftls-model=initial-exec)
	PYTHONPATH=$(CURDIR)/build/tsan/lib LD_PRELOAD=$$($(CC) -print-file-name=libtsan.so) \
		TSAN_OPTIONS="halt_on_error=1 $(TSAN_OPTIONS)" \
		$(BIN)/pytest -q -s tests/fastcore tests/contract $(NODE_TESTS) $(LISTENER_TESTS) \
		-k "test_table or test_trace or cluster or listeners or thread-pool or (thread-per-object and tcp)" $(ARGS)

# Python's own allocator would hide a freed object from the sanitizer.
sanitize-address: build $(VENV)/.extra-test
	$(call variant,asan,-fsanitize=address -g)
	PYTHONPATH=$(CURDIR)/build/asan/lib LD_PRELOAD=$$($(CC) -print-file-name=libasan.so) \
		PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 STORM_SECONDS=$${STORM_SECONDS:-2} \
		$(BIN)/pytest -q -s $(addprefix tests/contract/test_,storm.py stuck_device.py churn.py sinks.py) \
		tests/server/protocols/test_fuzz.py $(LISTENER_TESTS) \
		-k "thread-pool or tcp or test_fuzz or test_trace or listeners" $(ARGS)

# The reader as it is built where there is no epoll.
test-poll: build $(VENV)/.extra-test
	$(call variant,poll,-DBUCKETWHEEL_POLL)
	PYTHONPATH=$(CURDIR)/build/poll/lib $(BIN)/pytest -q tests/contract -k thread-pool $(ARGS)

# Each framer and protocol for FUZZ_SECONDS; `make -j6 fuzz` runs them side by side, and
# `make fuzz-MLLP` or `make fuzz-gt06` one. gcc cannot give libFuzzer edge coverage, so it steers by
# the C code's comparisons, and by the edges of the Python code.
FUZZ_SECONDS ?= 600
FUZZED := $(basename $(wildcard fastcore/framers/*.pyx server/protocols/*.pyx))
EXTENSION = $$($(BIN)/python -c "import sysconfig; print(sysconfig.get_config_var('EXT_SUFFIX'))")
FRAMERS := Lines Delimited LengthField FixedSize MLLP Syslog
PROTOCOLS := teltonika gt06 jt808 queclink h02 gps103 tk103 wialon ruptela hl7 astm syslog relp
.PHONY: fuzz fuzz-scaling
.PRECIOUS: $(VENV)/.extra-%
fuzz: $(addprefix fuzz-,scaling $(FRAMERS) $(PROTOCOLS))

# FUZZ_SECONDS for all the protocols together, and without the sanitizer, which distorts times.
fuzz-scaling: build $(VENV)/.extra-test
	@$(BIN)/python tests/fuzz_scaling.py $(FUZZ_SECONDS) $(ARGS)

fuzz-%: build/fuzz/.built $(VENV)/.extra-fuzz $(VENV)/.extra-test
	@mkdir -p build/fuzz/$*
	@PYTHONPATH=build/fuzz/lib PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=32 \
		LD_PRELOAD=$$($(BIN)/python -c "import atheris; print(atheris.path())")/asan_with_fuzzer.so \
		$(BIN)/python tests/fuzz_$(if $(filter $*,$(FRAMERS)),framers,protocols).py $* \
		-max_total_time=$(FUZZ_SECONDS) -max_len=$(if $(filter $*,$(FRAMERS)),512,2048) \
		-use_value_profile=1 -artifact_prefix=build/fuzz/$*- build/fuzz/$* > build/fuzz/$*.log 2>&1 \
		|| { tail -n 60 build/fuzz/$*.log; exit 1; }
	@echo "$*: $$(tail -n 1 build/fuzz/$*.log)"

# A copy of the package with only the framers and decoders compiled again. gcc also reports
# comparisons of floats, for which libFuzzer has no hooks, so those get empty ones.
build/fuzz/.built: $(VENV)/.built Makefile $(wildcard server/protocols/*.py)
	rm -rf build/fuzz/lib && mkdir -p build/fuzz/lib && cp -RL .src/bucketwheel build/fuzz/lib
	printf 'void __sanitizer_cov_trace_cmp%s() {}\n' f d | $(CC) -fPIC -xc -c - -o build/fuzz/hooks.o
	for module in $(FUZZED); do \
		$(CC) -fPIC -O1 -g1 -fsanitize=address -fsanitize-coverage=trace-cmp -c \
			-I$$($(BIN)/python -c "import sysconfig; print(sysconfig.get_path('include'))") \
			-Ifastcore build/cython/.src/bucketwheel/$$module.c -o build/fuzz/module.o && \
		$(CC) -shared build/fuzz/*.o -o build/fuzz/lib/bucketwheel/$$module$(EXTENSION) \
		|| exit 1; done
	@touch $@

soak: build
	PYTHONPATH=tests $(BIN)/python -m soak $(ARGS)

# Python 3.14t from PATH, or else from conda-forge. locust stays out, since it turns the GIL on.
FREE_THREADED ?= $(or $(shell python3.14t -c "import sys; print(sys.executable)" 2>/dev/null), \
	build/python3.14t/bin/python)

build/python3.14t/bin/python:
	micromamba create --quiet --yes --prefix $(CURDIR)/build/python3.14t --channel conda-forge \
		python-freethreading=3.14

test-free-threaded: $(FREE_THREADED)
	$(MAKE) PYTHON=$(strip $(FREE_THREADED)) VENV=.venv-3.14t build .venv-3.14t/.extra-test
	.venv-3.14t/bin/python -c "import sys, bucketwheel.server.admin.routes; \
		import bucketwheel.server.protocols as protocols; protocols.auto(); \
		sys.exit(sys._is_gil_enabled() and 'an import has turned the GIL on')"
	PYTHON_GIL=0 .venv-3.14t/bin/pytest -q -n 3 tests/contract tests/paradigms tests/fastcore \
		$(NODE_TESTS) $(LISTENER_TESTS) tests/server/supervisor/test_processes.py $(ARGS)

.PHONY: bench bench-free-threaded
test test-slow lint bench: $(VENV)/.extra-bench $(VENV)/.extra-charts
# Not part of the extra `test`, which 3.14t must be able to install: psycopg has no wheel for it.
test test-slow lint: $(VENV)/.extra-postgres $(VENV)/.extra-mqtt $(VENV)/.extra-kafka
test test-slow lint: $(VENV)/.extra-console
test-slow lint: $(VENV)/.extra-browser

bench: build
	$(BIN)/python -m bucketwheel.loadtest.benchmarks $(ARGS)

bench-free-threaded: $(FREE_THREADED)
	$(MAKE) PYTHON=$(strip $(FREE_THREADED)) VENV=.venv-3.14t build
	$(MAKE) bench ARGS="--free-threaded .venv-3.14t/bin/python $(ARGS)"

# For this Python and processor, in dist/. build makes the sdist, and the wheel from that alone.
# auditwheel tags it with the oldest glibc that has every symbol which the modules use.
.PHONY: wheel
wheel:
	rm -rf build/wheel
	$(PYTHON) -m venv build/wheel
	build/wheel/bin/pip install --quiet --disable-pip-version-check -c constraints.txt \
		auditwheel build patchelf
	build/wheel/bin/python -m build --outdir build/wheel/untagged
	PATH="$(CURDIR)/build/wheel/bin:$$PATH" auditwheel repair --wheel-dir dist build/wheel/untagged/*.whl

test-install:
	PYTHON=$(PYTHON) .ci/test-install

lint: build $(VENV)/.extra-lint $(VENV)/.extra-locust $(VENV)/.extra-charts
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy examples
	PATH="$(abspath $(BIN)):$$PATH" cython-lint $(filter-out %.h,$(NATIVE))
	$(BIN)/lint-imports --no-cache

# mkdocs.yml makes any warning an error. The reference reads the compiled modules' docstrings.
.PHONY: docs docs-serve
docs: build $(VENV)/.extra-docs
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build

docs-serve: build $(VENV)/.extra-docs
	PATH="$(abspath $(BIN)):$$PATH" mkdocs serve

clean:
	rm -rf $(VENV) build dist fastcore/*.so fastcore/*/*.so paradigms/*/*.so server/*/*.so loadtest/*.so loadtest/*/*.so .src/*.egg-info

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) pip setuptools Cython
	$(INSTALL) --no-build-isolation --editable .
	@touch $@ $(VENV)/.built

# The test skips a second build straight after the install's own.
$(VENV)/.built: $(NATIVE) setup.py | $(VENV)/.installed
	@test -e $@ -a -z "$$(find $^ -newer $@ 2>&1)" || $(BIN)/python setup.py --quiet build_ext --inplace
	@touch $@

# Reads the extra's list rather than installing ".[extra]", which would compile everything again.
$(VENV)/.extra-%: $(VENV)/.installed
	$(BIN)/python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
		print(*project['optional-dependencies']['$*'], sep='\n')" > $@.txt
	$(INSTALL) -r $@.txt
	@touch $@
