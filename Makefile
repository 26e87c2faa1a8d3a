# Every target builds the environment that it needs.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python
# Pinned for development only. pip installs it, since uv would pass over a CPU build that pip is set up to find.
TORCH := torch==2.13.0
PYTEST := $(BIN)/pytest -n 2 --dist loadfile -rfEs --durations 15
DEMO := datakit-out/demo
# The modules and packages of the standard library, without what is installed beside them.
STDLIB := import pathlib, shlex, sysconfig; top = pathlib.Path(sysconfig.get_path("stdlib")); \
	print(shlex.join(str(p) for p in sorted(top.iterdir()) if p.suffix == ".py" or (p / "__init__.py").exists()))

# Without cached bytecode, each process would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-train demo-adapt test test-quick test-systems lint bench bench-remote

demo: .venv/base.stamp
	@$(BIN)/datakit infill $(shell $(BIN)/python -c '$(STDLIB)') --lang python --out $(DEMO)/examples --overwrite >/dev/null
	$(BIN)/datakit pack $(DEMO)/examples --out $(DEMO)/packed --overwrite >/dev/null
	$(BIN)/datakit inspect $(DEMO)/packed --samples 1

demo-train: demo .venv/ddp.stamp
	rm -rf $(DEMO)/run
	$(BIN)/python -m datakit.trainers.ddp --config demo

# About 20 minutes on 2 cores: 12 of training, and at most 6 of scoring. If it is stopped, it goes on where it was.
demo-adapt: .venv/adapt.stamp
	@$(BIN)/datakit adapt $(shell $(BIN)/python -c '$(STDLIB)') --lang python \
		--model HuggingFaceTB/SmolLM2-135M --max-time 12m --out $(DEMO)/adapt

test: .venv/test.stamp
	$(PYTEST) -m "not systems"

test-quick: .venv/test.stamp
	$(PYTEST) -m "not systems and not slow"

# Needs Debian or Ubuntu, root, and micromamba or conda: it installs and starts the other systems.
test-systems: .venv/test.stamp .venv-tpu/tpu.stamp
	.ci/servers
	trap '.ci/slurm stop' EXIT && .ci/slurm start >/dev/null && $(PYTEST) -m systems

lint: .venv/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy -p datakit -p benchmarks

# make bench [CORPUS=folder-of-java-files] [ONLY="main large"]
bench: .venv/bench.stamp
	$(BIN)/python -m benchmarks.run $(ONLY) $(if $(CORPUS),--corpus "$(CORPUS)")

# litData is installed without its dependencies, since torchvision would replace the pinned torch or fail beside it.
bench-remote: .venv/bench.stamp
	$(INSTALL) $(BIN)/python --no-deps litdata lightning-utilities obstore tifffile
	$(BIN)/python -m benchmarks.remote "$(PACKED)"

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "datakit needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/base.stamp: pyproject.toml | $(BIN)/uv
	$(INSTALL) $(BIN)/python -e .
	@touch $@

.venv/torch.stamp: | $(BIN)/uv
	$(BIN)/pip install --quiet --no-compile --no-deps $(TORCH)
	@touch $@

.venv/ddp.stamp: pyproject.toml .venv/torch.stamp
	$(INSTALL) $(BIN)/python -e ".[ddp]"
	@touch $@

.venv/adapt.stamp: pyproject.toml .venv/torch.stamp
	$(INSTALL) $(BIN)/python -e ".[ddp,eval]"
	@touch $@

.venv/test.stamp: pyproject.toml .venv/torch.stamp
	$(INSTALL) $(BIN)/python -e ".[hub,ray,s3,eval,ddp,zero,trainium,wandb]" --group test
	@touch $@

.venv/bench.stamp: pyproject.toml .venv/torch.stamp
	$(INSTALL) $(BIN)/python -e ".[hub,s3,eval,ddp]" --group bench
	@touch $@

.venv-tpu/tpu.stamp: pyproject.toml | $(BIN)/uv
	$(PYTHON) -m venv --without-pip .venv-tpu
	$(BIN)/pip --python .venv-tpu/bin/python install --quiet --no-compile --no-deps $(TORCH)
	$(INSTALL) .venv-tpu/bin/python -e ".[tpu]"
	@touch $@
