PYTHON ?= python3
BIN := .venv/bin
INSTALL := pip install --quiet --constraint constraints.txt
# The tests start many processes, and without bytecode each would compile the trainer again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist worksteal
PYTHON_3_13 ?= $(shell for python in python3.13 $(HOME)/.pyenv/versions/3.13*/bin/python; \
	do $$python -c '' 2>/dev/null && echo $$python && break; done)

.PHONY: train docs test test-slow test-compiled lint pytest install test-3.13 test-oldest test-packages \
	test-windows

train: install
	$(BIN)/python run_a2c.py --env-name PongNoFrameskip-v4 --num-processes 16 $(ARGS)

docs: install
	$(BIN)/python -m a2c.cli.manual > docs/settings.md

test: install
	@$(MAKE) --no-print-directory --jobs 2 lint pytest

lint: | a2c/envs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Type checkers and editors cannot follow a2c/envs.py to its folder.
a2c/envs:
	ln -s ../envs $@

pytest:
	$(PYTEST) -m 'not slow and not compiled'

test-slow: install
	$(PYTEST) -m slow

test-compiled: install
	$(PYTEST) -m compiled

install: .venv/installed

.venv/installed: setup.cfg constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed. Try: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/pip || $(BIN)/python -m ensurepip --default-pip  # uv makes a .venv without it.
	$(BIN)/$(INSTALL) --editable '.[dev,plot,video,hub,onnx,minari,wandb,mlflow]'
	$(BIN)/$(INSTALL) --editable '.[mario]' && touch $@ \
		|| echo 'Mario and stable-retro are not installed: see above. All else works.' >&2

# The lower bounds of setup.cfg go in a venv that finds torch and pytest in the main one.
# That one's huggingface_hub declares a plugin for pytest, which the oldest release lacks.
OLDEST := .venv-oldest/bin
SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
test-oldest: install
	$(BIN)/python -m venv .venv-oldest
	$(BIN)/python $(SITE) > "$$($(OLDEST)/python $(SITE))/main-venv.pth"
	$(BIN)/python .ci/lower_bounds.py > .venv-oldest/bounds.txt
	$(OLDEST)/pip install --quiet --no-compile --no-warn-conflicts --only-binary :all: \
		--requirement .venv-oldest/bounds.txt
	PYTHONDONTWRITEBYTECODE= $(OLDEST)/python -m pytest -p no:huggingface_hub \
		tests/test_dependencies.py tests/test_metrics/test_trackers.py

# MuJoCo needs a graphics library and ViZDoom is large, so add them by hand:
# make test-packages MORE='gymnasium[mujoco] vizdoom'
PACKAGES := box2d==2.3.10 highway-env==1.12.2 minatar==1.0.15 minigrid==3.3.0 \
	array-api-compat==1.16.0 'minari[create]' mpe2==1.2.0 pettingzoo==1.28.0 supersuit==3.11.0
test-packages: install
	$(BIN)/python -m venv .venv-packages
	$(BIN)/python $(SITE) > "$$(.venv-packages/bin/python $(SITE))/main-venv.pth"
	.venv-packages/bin/$(INSTALL) --no-warn-conflicts $(PACKAGES) $(MORE)
	PYTHONDONTWRITEBYTECODE= .venv-packages/bin/python -m pytest tests/test_envs/test_other_packages.py \
		tests/test_envs/test_many_agents.py tests/test_simulators/test_numpy_to_torch.py \
		tests/test_imitation.py::test_the_example_records_keys_and_trains_from_them

# The limits turn a hang into a failure. To choose tests: make test-windows TESTS=tests/test_cli
test-windows:
	timeout 45m .ci/wine -m pytest --numprocesses 2 --dist worksteal -ra $(TESTS) \
		-m 'windows or not slow and not compiled' \
		-o faulthandler_timeout=600 -o faulthandler_exit_on_timeout=true

# Python 3.13 gets other releases of the emulators' packages. Their tests need no torch.
test-3.13:
ifeq ($(PYTHON_3_13),)
	@echo 'There is no Python 3.13 here, so its tests are skipped.'
else
	$(PYTHON_3_13) -m venv .venv-3.13
	.venv-3.13/bin/$(INSTALL) ale-py cloudpickle gym-super-mario-bros gymnasium hypothesis \
		opencv-python-headless psutil pytest stable-retro
	.venv-3.13/bin/pytest tests/test_envs/test_mario.py tests/test_envs/test_retro.py
endif
