BIN := .venv/bin
RUN := $(BIN)/brightcli
INSTALL := $(BIN)/pip install --quiet --only-binary :all:
DEMO := .demo

# The path of the first candidate that runs and is new enough; `make PYTHON=python3.15` selects another.
# Each is also tried outside this directory, where .python-version does not redirect a pyenv shim.
CANDIDATES = $(or $(PYTHON),python3.14 python3)
PROBE := import sys; sys.exit(1) if sys.version_info < (3, 14) else print(sys.executable)
INTERPRETER = $(or \
	$(shell for name in $(CANDIDATES); do for directory in . /; do \
		(cd $$directory && $$name -c '$(PROBE)') 2>/dev/null && exit; done; done), \
	$(error Python 3.14 or later is required; tried $(CANDIDATES). Specify one with PYTHON=path))

.PHONY: demo test lint honesty accuracy bench clean FORCE

demo: .venv/.product
	mkdir -p $(DEMO)
	$(RUN) normalize sample_data/cells_before.tif sample_data/cells_after.tif -o $(DEMO)/matched.tif --method robust
	$(RUN) subtract sample_data/cells_before.tif $(DEMO)/matched.tif -o $(DEMO)/map.tif
	$(RUN) fuse $(DEMO)/map.tif -o $(DEMO)/fused.tif
	$(RUN) threshold $(DEMO)/fused.tif -o $(DEMO)/mask.tif --min-size 10
	$(RUN) detect sample_data/fields_before.png sample_data/fields_after.png -o $(DEMO)/changes.png --figure $(DEMO)/figure.png
	@echo "Open $(DEMO)/figure.png to see what changed."

test: .venv/.development
	$(BIN)/pytest --numprocesses 2

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32

honesty: .venv/.development
	$(BIN)/python -m tests.benchmarks.calibration $(ARGS)

accuracy: .venv/.development
	$(if $(PAIRS)$(UNCHANGED),,$(error specify a directory of pairs: make accuracy PAIRS=directory UNCHANGED=directory))
	$(BIN)/python -m tests.benchmarks.accuracy $(if $(PAIRS),--pairs "$(PAIRS)") $(if $(UNCHANGED),--unchanged "$(UNCHANGED)") $(ARGS)

bench: .venv/.development
	$(BIN)/python -m tests.benchmarks.speed $(ARGS)

clean:
	rm -rf .venv $(DEMO)

# The environment is recreated if it is missing, broken or of another Python version.
.venv/pyvenv.cfg: FORCE
	@python="$(strip $(INTERPRETER))"; \
	[ -x $(BIN)/pip ] && [ "$$($(BIN)/python --version 2>&1)" = "$$("$$python" --version)" ] || \
	{ echo "Creating .venv with $$python"; "$$python" -m venv --clear .venv; }

.venv/.product: pyproject.toml .venv/pyvenv.cfg
	$(INSTALL) --editable .
	touch $@

.venv/.development: pyproject.toml .venv/pyvenv.cfg
	$(INSTALL) --editable ".[dev]"
	touch $@ .venv/.product
