PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
XLA_VENV := .venv-xla
# Without these, importing torch_xla looks for a TPU, and may ask a cloud's metadata service.
XLA_ON_CPU := PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1

.PHONY: demo test test-all test-quick lint docs bench test-manual test-xla

demo: $(VENV)/ready
	$(BIN)/samerun demo

# Compiled first, because every checked process imports the recorder. Each worker keeps its own warm interpreters.
test: $(VENV)/ready
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n auto --dist loadfile -m "not thorough"

test-all: $(VENV)/ready
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n auto --dist loadfile

# The comparisons, the evidence, the records and the reports, with no training process.
test-quick: $(VENV)/ready
	$(BIN)/pytest -q tests/direct tests/record tests/report/test_formats.py tests/test_*.py

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/ready
	$(BIN)/python -m samerun._driver.rules > docs/reference/rules.md

bench: $(VENV)/ready
	$(BIN)/python -m compileall -q src
	set -e; for name in check_cost record_cost record_size report_scale start_up; do $(BIN)/python benchmarks/$$name.py; done

test-manual: $(VENV)/ready
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q tests/manual/test_pages.py

test-xla: $(XLA_VENV)/ready
	$(XLA_ON_CPU) LD_LIBRARY_PATH="$$($(XLA_VENV)/bin/python -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))'):$$LD_LIBRARY_PATH" \
		$(XLA_VENV)/bin/pytest -q tests/xla

$(VENV)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".[dev]"
	@# On all cores, unlike pip. Some packages ship files that are not meant to compile.
	-$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' $(VENV)/lib
	touch $@

$(XLA_VENV)/ready: pyproject.toml constraints-xla.txt
	$(PYTHON) -m venv $(XLA_VENV)
	$(XLA_VENV)/bin/pip install --quiet -c constraints-xla.txt -e . torch_xla pytest
	touch $@
