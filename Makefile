# `make run` and `make test` need only Python 3.11 or later. With a C compiler they are faster.

PYTHON ?= python3
NEWEST_PYTHON ?= $(shell for minor in $$(seq 30 -1 12); do \
	python3.$$minor -c '' 2>/dev/null && echo python3.$$minor && break; done)
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest -q
PARALLEL := -n 3 --dist worksteal
WHEELS := build/wheel
SOURCES := pyproject.toml setup.py $(wildcard src/leveret/*.py compilation/*.*) \
	$(shell find broker protocol storage -name __pycache__ -prune -o -type f -print)

# $(call build,FOLDER) makes a wheel there. What has not changed is not compiled again.
build = rm -rf build/lib* build/bdist* $(1) && \
	$(PIP) wheel --no-deps --no-build-isolation --wheel-dir $(1) .

# The environment holds the compiled build. This puts the source in front of it.
INTERPRETED := PYTHONPATH=$(CURDIR)/src

# Container images often set this. Each of the tests' processes would then compile all it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-interpreted test-seeds test-paged test-clients test-browser test-install \
	test-image test-cluster test-logins test-system test-reference test-newest test-wire dist \
	lint soak fuzz bench hot-functions clean

run: $(VENV)/installed
	$(BIN)/leveret serve $(ARGS)

test: $(VENV)/test $(VENV)/logins
	$(PYTEST) $(PARALLEL) --ignore tests/crash/test_mutants.py $(ARGS)

# The mutants are always interpreted, and the shapes count the same on either build.
test-interpreted: $(VENV)/test $(VENV)/logins
	$(INTERPRETED) $(PYTEST) $(PARALLEL) --ignore tests/crash/test_mutants.py \
		--ignore tests/overload/test_shapes.py $(ARGS)

# The two slowest simulations, from the seed at which `make test` leaves them, and the mutants,
# which search hundreds of seeds to test the simulations' own checks.
test-seeds: $(VENV)/test
	LEVERET_SEEDS=50:100 $(PYTEST) $(PARALLEL) tests/crash/test_mutants.py \
		tests/overload/test_shapes.py \
		tests/crash/test_broker.py::test_every_promise_and_the_balance_hold_across_crashes

# With no memory to spare, every waiting message takes the road through the disk.
test-paged: $(VENV)/test
	$(PYTEST) $(PARALLEL) tests/wire tests/model --broker-config 'message_memory = 1'

# The wire tests, compiled for another Python in an environment of its own. Optimising would
# only make the build take longer.
test-newest:
	@test -n "$(NEWEST_PYTHON)" || { echo "No Python newer than 3.11 is on the PATH." \
		"Name one with: make test-newest NEWEST_PYTHON=python3.15"; exit 1; }
	MYPYC_OPT_LEVEL=0 $(MAKE) --no-print-directory test-wire PYTHON=$(NEWEST_PYTHON) \
		VENV=.venv-newest WHEELS=build/wheel-newest

test-wire: $(VENV)/test
	$(BIN)/python --version
	@$(BIN)/python -c 'from leveret.broker.runtime.service import COMPILED; \
		raise SystemExit(None if COMPILED else "Leveret was not compiled.")'
	$(PYTEST) $(PARALLEL) tests/wire $(ARGS)

test-clients: $(VENV)/test $(VENV)/clients
	$(PYTEST) -n 2 --dist loadfile tests/clients

test-browser: $(VENV)/test $(VENV)/clients $(VENV)/cluster
	$(PYTEST) -n 2 --dist worksteal tests/browser

test-install: $(VENV)/test dist
	LEVERET_WHEEL=$(CURDIR)/$$(echo dist/*.whl) $(PYTEST) -n 2 tests/install

test-cluster: $(VENV)/test $(VENV)/cluster $(VENV)/clients
	$(PYTEST) -n 2 tests/cluster $(ARGS)

test-logins: $(VENV)/test $(VENV)/logins $(VENV)/clients $(VENV)/cluster
	$(PYTEST) -n 2 --dist loadfile tests/logins $(ARGS)

test-system: $(VENV)/test $(VENV)/cluster $(VENV)/logins
	$(PYTEST) $(PARALLEL) tests/system $(ARGS)

test-image: $(VENV)/test $(VENV)/image
	$(PYTEST) tests/image $(ARGS)

test-reference: $(VENV)/test $(VENV)/clients
	$(PYTEST) -n 2 tests/wire tests/model --rabbitmq
	$(PYTEST) tests/stomp --rabbitmq
	$(PYTEST) tests/mqtt --rabbitmq
	$(PYTEST) tests/clients/test_stomp.py --rabbitmq
	$(PYTEST) tests/clients/test_mqtt.py --rabbitmq
	$(PYTEST) tests/reference

# The wheel is built twice, the second time from a profile of the first. That needs GCC.
# It needs nothing but the C library, so auditwheel only checks that and gives it its tag.
dist: $(VENV)/dist $(VENV)/test
	rm -rf dist
	$(BIN)/python -m build --quiet --sdist --outdir dist .
	rm -rf build/training build/temp*/units/*.gcda
	export LEVERET_PROFILE_FLAGS=-fprofile-generate; $(call build,build/wheel-dist)
	$(PIP) install --no-deps --target build/training build/wheel-dist/*.whl
	PYTHONPATH=$(CURDIR)/build/training $(BIN)/python -m tests.benchmarks.training
	export LEVERET_PROFILE_FLAGS='-fprofile-use -Werror=missing-profile'; $(call build,build/wheel-dist)
	$(BIN)/auditwheel repair --patcher none --wheel-dir dist build/wheel-dist/*.whl

hot-functions: $(VENV)/test
	$(INTERPRETED) $(BIN)/python -m tests.benchmarks.training

lint: $(VENV)/lint $(VENV)/cluster $(VENV)/logins
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(INTERPRETED) $(BIN)/lint-imports

# A seed of the whole-system test mostly waits, so six fit on two cores.
soak: $(VENV)/test $(VENV)/cluster $(VENV)/logins
	LEVERET_SEEDS=10000 LEVERET_KILLS=200 $(PYTEST) -n 2 --timeout 0 tests/crash
	LEVERET_ROUNDS=500 $(PYTEST) -n 2 tests/cluster/test_failures.py
	LEVERET_SYSTEM_SEEDS=soak $(PYTEST) -n 6 --dist worksteal tests/system

fuzz: $(VENV)/test $(VENV)/fuzz $(VENV)/logins
	$(INTERPRETED) $(BIN)/python -m tests.fuzz $(ARGS)

bench: $(VENV)/test $(VENV)/clients $(VENV)/cluster $(VENV)/logins $(VENV)/bin/interpreted
	$(BIN)/python -m tests.benchmarks.compare --interpreted-python $(BIN)/interpreted $(ARGS)
	$(BIN)/python -m tests.benchmarks.ceilings
	$(BIN)/python -m tests.benchmarks.features
	$(BIN)/python -m tests.benchmarks.cluster
	$(BIN)/python -m tests.benchmarks.streams
	$(BIN)/python -m tests.benchmarks.stomp
	$(BIN)/python -m tests.benchmarks.mqtt
	$(BIN)/python -m tests.benchmarks.links
	$(BIN)/python -m tests.benchmarks.plans
	$(BIN)/python -m tests.benchmarks.api
	$(BIN)/python -m tests.benchmarks.console
	$(BIN)/python -m tests.benchmarks.logins
	$(BIN)/python -m tests.benchmarks.scheduling

$(VENV)/bin/interpreted: $(VENV)/pyvenv.cfg
	printf '#!/bin/sh\n$(INTERPRETED) exec $(BIN)/python "$$@"\n' > $@
	chmod +x $@

clean:
	rm -rf $(VENV) .venv-newest build dist src/*.egg-info

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Leveret needs Python 3.11 or later. Name one with: make PYTHON=python3.12")'
	@echo "Making a virtual environment in $(VENV)."
	@$(PYTHON) -m venv $(VENV)

$(VENV)/libraries: $(VENV)/pyvenv.cfg constraints.txt pyproject.toml
	@echo "Installing the libraries that Leveret is built with and runs on."
	@$(BIN)/python -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb")); \
		print(*p["build-system"]["requires"], *p["project"]["dependencies"], sep="\n")' > $@.txt
	@$(PIP) install --no-compile --constraint constraints.txt --requirement $@.txt
	@touch $@

$(VENV)/installed: $(VENV)/libraries $(SOURCES)
	@echo "Compiling Leveret. That takes most of a minute the first time."
	@$(call build,$(WHEELS))
	@$(PIP) install --force-reinstall --no-deps $(WHEELS)/*.whl
	@touch $@

# Each is one of the extras in pyproject.toml.
$(VENV)/test $(VENV)/clients $(VENV)/cluster $(VENV)/lint $(VENV)/dist $(VENV)/fuzz \
		$(VENV)/image $(VENV)/logins: $(VENV)/installed
	$(PIP) install --constraint constraints.txt "$$(echo $(WHEELS)/*.whl)[$(@F)]"
	@touch $@
