PYTHON ?= python3.14
# Triton's containers have Python 3.12, and its server has no backend for 3.14. The variable selects it under pyenv.
TRITON_PYTHON ?= PYENV_VERSION=3.12 python3.12
BIN := .venv/bin

.PHONY: demo test test-models test-gpu format lint bench bench-gpu

demo: .venv/installed
	@PATH="$(CURDIR)/$(BIN):$$PATH" sh examples/demo.sh

test: .venv/installed .venv/triton/installed
	$(BIN)/pytest -n 2 --dist loadfile

test-models: .venv/installed
	$(BIN)/pytest -m models -v -s

test-gpu: .venv/installed
	$(BIN)/pytest -m gpu -v

format: .venv/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/python benchmarks/speed.py $(ARGS)

bench-gpu: .venv/installed
	$(BIN)/python benchmarks/gpu.py $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install -c constraints.txt -e '.[all,dev]'
	touch $@

# For the tests: a real tritonserver, in a venv of its own because it needs numpy 1, and two Node clients.
.venv/triton/installed: .venv/installed
ifeq ($(shell uname -s),Linux)
	$(TRITON_PYTHON) -m venv --clear .venv/triton
	.venv/triton/bin/pip install --no-deps nvidia-pytriton==0.7.0
	.venv/triton/bin/pip install 'numpy<2' $$(grep -E '^(onnxruntime|openvino|tokenizers|tqdm)==' constraints.txt)
endif
	! command -v npm || npm install --silent --prefix .venv/node openai@7 @qdrant/js-client-rest@1.21
	mkdir -p $(@D) && touch $@
