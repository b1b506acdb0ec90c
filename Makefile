# Each target sets up what it needs in a virtual environment.
#   make demo                  build a small model, check it, and print its size and speed
#   make test [TORCH=x.y.z]    lint, type-check and test
#   make sweeps                the tests that take too long for `make test`
#   make packages              compile other packages' programs, with the PyTorch of torchvision
#   make zoo [ARGS=-h]         compare over 200 models of six packages with eager, for docs/models.md
#   make published             run the tasks of published models from C, against transformers
#   make potentials            check and time the energies and forces of torchani and e3nn
#   make bench [ARGS=small]    time Ingot against its peers
#   make conformance [ARGS=-h] run PyTorch's own operator samples through Ingot
#   make dependencies [ARGS=-h] record what each operator depends on, for runtimes
#   make fuzz [ARGS=-h]        compare random programs with eager, under sanitizers
#   make fuzz-control [ARGS=-h] the same for random branches and loops on data
#   make fuzz-python [ARGS=-h] compare random Python with eager: state, sizes, side effects
#   make fuzz-networks [ARGS='0 99'] compare random stacks of large layers with eager
#   make fuzz-files [ARGS=-h]  feed a runtime damaged files, under libFuzzer
#   make fuzz-tokenizers [ARGS=-h] feed the tokenizer damaged texts and tables, under libFuzzer
#   make replay [ARGS=COMMIT]  show that the generated code is the same as at a commit
#   make windows               build for Windows, and run that under Wine
#   make gpu                   test and time on a GPU, with the Python that has PyTorch for it

PYTHON ?= python3
PINNED_TORCH := 2.13.0
VISION_TORCH := 2.14.1
TORCH ?= $(if $(filter packages zoo published,$(MAKECMDGOALS)),$(VISION_TORCH),$(PINNED_TORCH))
VENV := $(if $(filter $(PINNED_TORCH),$(TORCH)),.venv,.venv-torch-$(TORCH))
RUN := $(VENV)/bin/python -m
INSTALL := $(RUN) pip install --disable-pip-version-check --no-compile

# Modules are compiled when first imported, which is far fewer of them, so that must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: torch demo test sweeps packages zoo published potentials gpu bench conformance dependencies fuzz fuzz-control fuzz-python fuzz-networks fuzz-files fuzz-tokenizers replay windows
.NOTPARALLEL:

torch: $(VENV)/.has-torch-$(TORCH)

demo: $(VENV)/.has-package
	$(VENV)/bin/python examples/demo.py

test: $(VENV)/.has-tools
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy & types=$$!; $(RUN) pytest -n 2 $(ARGS); tests=$$?; wait $$types && exit $$tests

sweeps: $(VENV)/.has-tools
	$(RUN) pytest -n 2 -m sweep $(ARGS)

packages: $(VENV)/.has-models
	$(RUN) pytest tests/e2e/packages.py tests/lower/ops/test_torchvision.py -m '' $(ARGS)

zoo: $(VENV)/.has-models
	$(RUN) tests.zoo $(ARGS)

published: $(VENV)/.has-models
	$(RUN) pytest tests/e2e/published.py $(ARGS)

potentials: $(VENV)/.has-potentials
	$(RUN) pytest tests/e2e/potentials.py
	$(RUN) benchmarks.potentials

gpu:
	$(PYTHON) setup.py --quiet build_ext --inplace
	PYTHONPATH=$(CURDIR)/src:$$PYTHONPATH $(PYTHON) -m tests.backends.gpu $(ARGS)

bench: $(VENV)/.has-peers
	mkdir -p build/bench
	$(RUN) benchmarks.run $(or $(ARGS),--json build/bench/speed.json --chart docs/speed.svg)
ifndef ARGS
	$(RUN) benchmarks.jit --json build/bench/jit.json
	$(RUN) benchmarks.training
	$(RUN) benchmarks.scaling --json build/bench/scaling.json
	$(RUN) benchmarks.precision
	$(RUN) benchmarks.integers
	$(RUN) benchmarks.decoding
	$(RUN) benchmarks.microcontroller
	$(RUN) benchmarks.runtimes
	$(RUN) benchmarks.programs
	$(RUN) benchmarks.tasks
	$(RUN) benchmarks.cliffs
endif

conformance: $(VENV)/.has-tools
	$(RUN) tests.conformance $(ARGS)

dependencies: $(VENV)/.has-tools
	$(RUN) tests.conformance.dependencies $(ARGS)

fuzz: $(VENV)/.has-tools
	$(RUN) tests.fuzzing $(ARGS)

fuzz-control: $(VENV)/.has-tools
	$(RUN) tests.fuzzing.control $(ARGS)

fuzz-python: $(VENV)/.has-tools
	$(RUN) tests.fuzzing.python $(ARGS)

fuzz-networks: $(VENV)/.has-tools
	$(RUN) tests.fuzzing.networks $(or $(ARGS),0 99)

fuzz-files: $(VENV)/.has-tools
	$(RUN) tests.fuzzing.files $(ARGS)

fuzz-tokenizers: $(VENV)/.has-tools
	$(RUN) tests.fuzzing.tokenizers $(ARGS)

replay: $(VENV)/.has-tools
	$(RUN) tests.replay $(ARGS)

windows: $(VENV)/.has-tools
	$(RUN) pytest -rs tests/toolchain/targets/windows.py

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "Ingot needs Python 3.11 or newer: name one with PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

# torch goes in first and alone. As a dependency, pip would pick the newest one.
$(VENV)/.has-torch-$(TORCH): | $(VENV)/bin/pip
	$(INSTALL) torch==$(TORCH)
	touch $@

EXTENSION_SOURCES := $(wildcard src/ingot/csrc/python/*.[ch]) $(addprefix src/ingot/csrc/core/,interface.h types.h)

$(VENV)/.has-package: pyproject.toml setup.py $(EXTENSION_SOURCES) $(VENV)/.has-torch-$(TORCH)
	$(INSTALL) torch==$(TORCH) --editable .
	touch $@

$(VENV)/.has-tools: requirements-dev.txt $(VENV)/.has-package
	$(INSTALL) torch==$(TORCH) --requirement $<
	touch $@

$(VENV)/.has-peers: benchmarks/requirements.txt $(VENV)/.has-package
	$(INSTALL) torch==$(TORCH) --requirement $<
	touch $@

$(VENV)/.has-potentials: $(VENV)/.has-tools
	$(INSTALL) torch==$(TORCH) e3nn==0.6.0 torchani==2.9.0
	touch $@

$(VENV)/.has-models: tests/e2e/packages.txt $(VENV)/.has-package
	$(INSTALL) torch==$(TORCH) --requirement $<
	touch $@
