PYTHON ?= python3
NATIVE := pyproject.toml CMakeLists.txt $(shell find native -type f -not -name '*.pyc')
PYTEST := .venv/bin/python -m pytest

.PHONY: demo test lint sanitize soak bench gpu

demo: .venv/.built
	.venv/bin/envserver demo

test: .venv/.dev .venv/.built
	$(PYTEST) -n 2

lint: .venv/.dev .venv/.built
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	find native tests examples envserver -name '*.[ch]' -o -name '*.cpp' | xargs .venv/bin/clang-format --dry-run -Werror

# The tests that reach C, on a build with AddressSanitizer, UBSan and warnings as errors.
sanitize: .venv/.dev
	tests/sanitize.sh

soak: .venv/.dev .venv/.built
	.venv/bin/python -m tests.soak --seconds 900

bench: .venv/.bench .venv/.built
	for name in atari mujoco_tasks core pufferlib_hosted python_envs env_kinds actors calls every_call adapters rollouts replay remote sizing scaling publish; do \
	    .venv/bin/python -m benchmarks.$$name || exit; done

# On a machine with a CUDA device: the tests that need one, then the benchmark, which fails without.
gpu: .venv/.dev .venv/.built
	PYTHON=.venv/bin/python tests/gpu/run.sh core alone bench

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/.built: $(NATIVE) | .venv/bin/pip
	.venv/bin/pip install --quiet --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml | .venv/bin/pip
	.venv/bin/pip install --quiet --editable '.[$*]'
	touch $@ .venv/.built
