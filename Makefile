PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
XLA_VENV := .venv-xla
LARGE_VENV := .venv-large
# Without these, importing torch_xla looks for a TPU, and may ask a cloud's metadata service.
XLA_ON_CPU := PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1
GPU_TESTS := tests/devices/test_accelerators.py tests/devices/test_second_device.py tests/remedies/test_on_a_device.py

.PHONY: demo test test-all test-quick lint docs bench test-manual test-xla test-gpu test-large bench-large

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

test-large: $(LARGE_VENV)/ready
	$(LARGE_VENV)/bin/pytest -q tests/large

bench-large: $(LARGE_VENV)/ready
	set -e; for name in adapter_scratch large_recipe; do $(LARGE_VENV)/bin/python benchmarks/$$name.py; done

# In PYTHON's own environment, which needs a CUDA build of torch and the `dev` extra, so that nothing is downloaded.
test-gpu: export PYTHONPATH := $(CURDIR)/src
test-gpu: export HF_HUB_OFFLINE := 1
test-gpu:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit(f"torch {torch.__version__} in {sys.executable} finds no CUDA GPU. Set PYTHON to one that does.")'
	$(PYTHON) -m compileall -q src
	$(PYTHON) -m pytest -q -rs -n 4 -k cuda $(GPU_TESTS)
	$(PYTHON) benchmarks/record_cost.py --device cuda
	$(PYTHON) benchmarks/dropout.py --device cuda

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

$(LARGE_VENV)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(LARGE_VENV)
	$(LARGE_VENV)/bin/pip install --quiet -c constraints.txt -e . accelerate deepspeed peft pytest transformers trl
	touch $@
