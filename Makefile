PYTHON ?= python3.14
GENSIM_PYTHON ?= python3.13
BIN := .venv/bin
TEXT = --train '$(TRAIN)' $(if $(TOKENIZER),--tokenizer '$(TOKENIZER)')

.PHONY: demo test integration test-all lint parity browser compiled accelerator wheel bench gensim docs

demo: .venv/installed
	$(BIN)/pretrax sweep --config objectives --workdir runs/objectives \
		--config.train.flops=6e12 --config.sweep.rates=1 --config.sweep.seeds=1

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m 'not slow and not integration'

integration: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m 'integration and not slow'

test-all: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

parity: .venv/installed-dev .venv/installed-peers gensim
	$(BIN)/pytest -n 2 -o addopts= tests/parity

browser: .venv/installed-dev .venv/installed-browser
	$(BIN)/pytest -o addopts= tests/browser

compiled: .venv/installed-dev .venv/installed-compile
	$(BIN)/pytest -o addopts= tests/compiled

accelerator: .venv/installed-dev .venv/installed-cuda
	JAX_PLATFORMS=cuda,cpu $(BIN)/pytest -o addopts= tests/accelerator

# As a stranger has it: a built wheel, the newest versions that the bounds allow, an empty folder.
wheel:
	$(PYTHON) -m venv --clear .venv-wheel
	.venv-wheel/bin/pip wheel --quiet --no-deps --wheel-dir .venv-wheel .
	.venv-wheel/bin/pip install --quiet .venv-wheel/*.whl pytest hypothesis
	cd "$$(mktemp -d)" && "$(CURDIR)/.venv-wheel/bin/pytest" -o addopts= "$(CURDIR)/tests/examples"

bench: .venv/installed-peers
	$(BIN)/python benchmarks/step_speed.py --size race --steps 40
	$(BIN)/python benchmarks/step_speed.py --size base --steps 12 --rounds 1
	$(BIN)/python benchmarks/rows.py $(if $(TRAIN),--train '$(TRAIN)')
ifneq ($(and $(TRAIN),$(VALID)),)
	$(BIN)/python benchmarks/race/ablations.py $(TEXT)
	$(BIN)/python benchmarks/race/run.py $(TEXT) --valid '$(VALID)' --plot docs/race.png
else
	@echo "To run the race too, give TRAIN='GLOB' VALID=FILE."
endif

gensim: .venv-gensim/installed

docs: .venv/installed
	$(BIN)/python -m pretrax.configs.reference > docs/settings.md
	$(BIN)/python docs/draw_objectives.py docs/objectives.png

# gensim has no build for Python 3.14.
.venv-gensim/installed:
	$(GENSIM_PYTHON) -m venv --clear .venv-gensim
	.venv-gensim/bin/pip install --quiet 'gensim>=4.4,<5'
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
