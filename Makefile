PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
OLDEST := .venv-oldest
OLDEST_TESTS ?= tests/training tests/checkpoint tests/agent/checkpointing

# Every worker is a new process. Without cached bytecode, compiling the agent is most of its start.
unexport PYTHONDONTWRITEBYTECODE

.DEFAULT_GOAL := help
.PHONY: chaos chaos-replicas chaos-tables help setup demo bench bench-sync bench-tables bench-scale bench-trace soak images kind minikube test test-cluster test-gpu gpu-report test-long test-oldest lint generate

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | awk -F':.*## ' '{printf "  %-14s %s\n", $$1, $$2}'

setup: $(VENV)/.installed ## Install Seawall and its development tools into .venv

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Seawall needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q operator
	@touch $@

demo: setup ## Train through a preemption, a dead node, an OOM and the loss of every node
	$(BIN)/seawall demo

images: ## Build the images (IMAGES=digits-cuda for the CUDA trainer)
	images/build $(IMAGES)

kind: ## Build the images, install the chart on a kind cluster and train the example
	images/try kind

minikube: ## The same on minikube
	images/try minikube

test: setup ## Run the tests
	$(BIN)/pytest --numprocesses 3 --dist loadgroup

test-cluster: setup ## Run the tests on real kubelets: as root here, or on the cluster of CLUSTER_KUBECONFIG=FILE
	tests/cluster/run $(BIN)/python

test-gpu: setup ## Run the tests that need a CUDA device
	$(BIN)/pytest -m gpu -rs

gpu-report: setup ## Run those tests, time a step, a recovery and a save beside DDP, and update docs/gpu.md
	$(BIN)/python -m benchmarks.gpu

test-long: setup ## Run the tests that take minutes each
	$(BIN)/pytest -m long --numprocesses 3 --dist loadgroup

$(OLDEST)/.installed: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --constraint constraints-oldest.txt --editable '.[dev]'
	@touch $@

test-oldest: $(OLDEST)/.installed ## Run the library's and the adapters' tests on the oldest supported versions
	$(OLDEST)/bin/pytest $(OLDEST_TESTS)

bench: setup ## Measure goodput, recovery, steps and checkpoints against their peers, and update docs/benchmarks.md
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.recovery
	$(BIN)/python -m benchmarks.frameworks
	$(BIN)/python -m benchmarks.sharded
	$(BIN)/python -m benchmarks.goodput

bench-sync: setup ## Compare the sync strategies across a slow link, and update docs/sync.md
	$(BIN)/python -m benchmarks.sync

bench-tables: setup ## Measure a sharded table at two sizes and against DDP, and update docs/tables.md
	$(BIN)/python -m benchmarks.tables

bench-scale: setup ## Measure the operator with 500 jobs and with 2,048 workers, and update docs/scale.md
	$(BIN)/python -m benchmarks.scale

bench-trace: setup ## Replay the spot trace TRACE=FILE against Seawall and torchrun, and update docs/planning.md
	$(BIN)/python -m benchmarks.trace "$(TRACE)"

soak: setup ## Run several jobs for 30 minutes while nodes, the operator and the servers fail
	$(BIN)/python -m tests.support.soak

chaos: setup ## Put real workers through 500 seeded faults, and compare the model (SYNC=diloco, ring, ...)
	$(BIN)/python -m tests.support.chaos --faults 500 --sync $(or $(SYNC),allreduce)

chaos-replicas: setup ## The same for sharded replicas, with 200 faults (MESH=tp, fsdp+tp, pipeline)
	$(BIN)/python -m tests.support.replica_chaos --mesh $(or $(MESH),fsdp)

chaos-tables: setup ## The same with sharded tables, through 200 faults (SYNC=hierarchical)
	$(BIN)/python -m tests.support.chaos_tables --sync $(or $(SYNC),allreduce)

lint: setup ## Check style, types and import directions
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: setup ## Regenerate the files that are derived from the source
	$(BIN)/python -m seawall.api.generate
