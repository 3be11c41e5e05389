PYTHON ?= python3
BIN := .venv/bin

.PHONY: benchmark quality picture demo test lint

demo: $(BIN)/gradcast
	$(BIN)/gradcast demo

# The README's picture of the demo's report. Chromium starts as root only without its sandbox.
picture: demo
	chromium --headless --disable-gpu --disable-background-networking --disable-component-update --hide-scrollbars \
		$(if $(filter 0,$(shell id -u)),--no-sandbox) --window-size=1120,1170 \
		--screenshot=docs/report.png gradcast-demo/report.html

test: .venv/installed
	$(BIN)/pytest -q -n 2 --dist worksteal

# The peers have an environment of their own. LOGS=DIRECTORY adds the public logs that do not ship with gradcast.
benchmark: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks.speed $(if $(LOGS),--logs $(LOGS)) $(PARTS)

quality: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks.quality $(if $(LOGS),--logs $(LOGS)) $(PARTS)

.venv-bench/installed: pyproject.toml $(wildcard benchmarks/requirements*.txt)
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable . -r benchmarks/requirements.txt
	.venv-bench/bin/pip install --quiet --no-deps -r benchmarks/requirements-no-deps.txt
	touch $@

lint: .venv/installed
	$(BIN)/ruff check --no-cache .
	$(BIN)/ruff format --no-cache --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The demo needs no extra, so it does not wait for torch and the test tools.
$(BIN)/gradcast: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
