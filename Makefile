# Needs only Python 3.10 or newer and make. Each target makes the virtual environment that it uses.

PYTHON ?= python3
VENV ?= .venv
DEMO_VENV ?= .venv-demo
ARGS ?=
JOBS ?= 2

BIN = $(VENV)/bin
LOOPBACK_ONLY = $(BIN)/python tools/loopback-only

.PHONY: help demo test test-ray test-frameworks test-package lint format soak bench clean
.DELETE_ON_ERROR:

help:
	@echo 'make demo     load digits, train through a crash, and serve the model'
	@echo 'make test     run the tests          (ARGS="tests/data" JOBS=4)'
	@echo 'make test-ray run the tests that start Ray, in a private network'
	@echo 'make test-frameworks  test with Lightning, Transformers, XGBoost, LightGBM and real models'
	@echo 'make test-package     install it in empty environments, also on Python 3.10 and 3.13'
	@echo 'make lint     run ruff, mypy and import-linter'
	@echo 'make format   apply what ruff can fix'
	@echo 'make soak     run the random and kill campaigns at full size, and rehearse the GPU tests'
	@echo 'make bench    compare with the peers (ARGS="start core --rounds 5")'
	@echo 'make clean    remove the virtual environments and caches'

demo: $(DEMO_VENV)/demo-installed
	$(DEMO_VENV)/bin/python examples/digits.py

test: $(VENV)/installed
	@if $(LOOPBACK_ONLY) true 2>/dev/null; then isolated='$(LOOPBACK_ONLY)'; else isolated=; fi; \
	set -x; $$isolated $(BIN)/pytest -m 'not ray' -n $(JOBS) --dist loadfile $(ARGS)

# Apart, because Ray's slow starts make these take longer than all the rest. The fault campaign
# on Ray is left to `make soak`: it takes minutes, and starves the tests beside it.
test-ray: $(VENV)/installed
	$(LOOPBACK_ONLY) $(BIN)/pytest -m ray -n $(JOBS) --dist loadfile $(or $(ARGS),--ignore=tests/faults)

# The models are fetched first, because the tests' private network reaches no hub.
test-frameworks: $(VENV)/frameworks-installed
	@set -e; models=$$($(BIN)/python tools/fetch-models); \
	if $(LOOPBACK_ONLY) true 2>/dev/null; then isolated='$(LOOPBACK_ONLY)'; else isolated=; fi; \
	set -x; HF_HUB_CACHE="$$models" HF_HUB_OFFLINE=1 \
		$$isolated $(BIN)/pytest -n $(JOBS) --dist loadfile $(or $(ARGS),tests/frameworks)

# It installs from the package index, so it has no private network.
test-package: $(VENV)/installed
	$(BIN)/python -m pip install uv==0.13.15
	$(BIN)/pytest --timeout 3600 $(or $(ARGS),tests/packaging)

# All four run, so that one pass shows everything that is wrong.
lint: $(VENV)/installed
	@status=0; \
	for check in 'ruff check .' 'ruff format --check .' 'mypy --strict src' 'lint-imports --no-logo'; \
	do echo "$$check"; $(BIN)/$$check || status=1; done; exit $$status

format: $(VENV)/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

soak: $(VENV)/installed
	SUNGLINT_TEST_EXAMPLES=5000 $(BIN)/pytest --timeout 3600 tests/engines/embedded/test_scheduler_machine.py
	SUNGLINT_TEST_EXAMPLES=5000 $(BIN)/pytest --timeout 3600 tests/fuzz
	SUNGLINT_TEST_KILLS=100 $(BIN)/pytest --timeout 3600 -m 'not ray' -s tests/train/test_kills.py
	SUNGLINT_TEST_PIPELINES=5000 $(BIN)/pytest -m 'not ray' tests/data/test_random_pipelines.py
	SUNGLINT_TEST_SEEDS=20 $(BIN)/pytest --timeout 3600 tests/data/test_checkpoint.py -k killed_again
	SUNGLINT_TEST_RESUMES=1000 $(BIN)/pytest --timeout 3600 tests/data/test_resuming_campaign.py
	SUNGLINT_SERVE_HISTORIES=5000 $(BIN)/pytest --timeout 3600 tests/serve/test_reconciler.py
	SUNGLINT_TEST_CHANGES=50 SUNGLINT_TEST_REQUESTS=1000000 \
		$(BIN)/pytest --timeout 3600 -s tests/serve/test_endurance.py
	SUNGLINT_TEST_REHEARSE=1 $(BIN)/pytest tests/gpu
	SUNGLINT_TEST_FAULTS=1000 $(BIN)/pytest -m 'not ray' -s tests/faults/test_campaign.py
	SUNGLINT_TEST_FAULTS=100 $(LOOPBACK_ONLY) $(BIN)/pytest -m ray -s tests/faults/test_campaign.py
	$(MAKE) test-package

bench: $(VENV)/peers-installed
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .venv-demo .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

# pip leaves an editable install uncompiled. Where Python may not write bytecode, that would
# slow the start of every session.
$(VENV)/installed: $(VENV)/versions.txt pyproject.toml
	$(BIN)/python -m pip install -r $< -e '.[all]' 'ray[default]'
	$(BIN)/python -m compileall -q src
	@touch $@

$(VENV)/frameworks-installed: $(VENV)/installed requirements-frameworks.txt
	$(BIN)/python -m pip install -c $(VENV)/versions.txt -r requirements-frameworks.txt
	@touch $@

# Daft needs an older Arrow than ours, so it has a folder of its own.
$(VENV)/peers-installed: $(VENV)/installed
	$(BIN)/python -m pip install -c $(VENV)/versions.txt 'ray[serve]' mosec==0.9.8 polars==2.2.0 \
		huggingface-hub safetensors transformers
	$(BIN)/python -m pip install --upgrade --target $(VENV)/daft daft==0.7.26
	@touch $@

$(DEMO_VENV)/demo-installed: $(DEMO_VENV)/versions.txt pyproject.toml
	$(DEMO_VENV)/bin/python -m pip install -c $< -e '.[train,serve]' scikit-learn torch
	$(DEMO_VENV)/bin/python -m compileall -q src
	@touch $@

# Many of the pinned releases need Python 3.11, so on 3.10 only torch and Ray keep their pins.
%/versions.txt: requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
	{ echo 'Sunglint needs Python 3.10 or newer. Name one, as in: make demo PYTHON=python3.12'; exit 1; }
	test -x $*/bin/pip || $(PYTHON) -m venv $*
	@if $*/bin/python -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then cp $< $@; \
	else sed -E '/^(torch|ray)==/!s/==[^;]*//' $< > $@; fi
