PYTHON ?= python3
BIN := .venv/bin
# uv finds or downloads the Python in .python-version, whichever one PYTHON is.
UV := build/uv/bin/uv
INSTALL := $(UV) pip install --quiet --compile-bytecode --python .venv -c containers/constraints.txt

.PHONY: demo test test-gpu lint bench bench-gpu setup

demo: .venv/installed
	$(BIN)/gambas-tools demo demo

test: .venv/installed-for-tests
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

test-gpu: .venv/installed-for-tests
	$(BIN)/pytest -m gpu

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	shellcheck .ci/run containers/*.sh workflows/*.sh workflows/*.sbatch

bench: .venv/installed
	for name in speed commands overhead group_scale; do $(BIN)/python benchmarks/$$name.py || exit; done
	$(BIN)/python benchmarks/load.py planning
	if [ -n "$$GAMBAS_TEST_DATA" ]; then $(BIN)/python benchmarks/registration.py; fi

bench-gpu: .venv/installed
	$(BIN)/python benchmarks/speed.py --device cuda

setup: .venv/installed

$(UV):
	$(PYTHON) -m venv build/uv
	build/uv/bin/pip install --quiet uv

.venv/bin/pip: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed .venv

.venv/installed: .venv/bin/pip pyproject.toml containers/constraints.txt | $(UV)
	$(INSTALL) --editable .
	touch $@

# lpips is only a test oracle, and its torchvision would replace the installed torch.
.venv/installed-for-tests: .venv/installed | $(UV)
	$(INSTALL) --editable '.[test]'
	$(INSTALL) --no-deps lpips tqdm
	touch $@
