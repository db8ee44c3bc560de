PYTHON ?= python3
BIN := .venv/bin
BENCHMARKS ?= training reading checkpoints failover startup growth roles timers table_memory large_tables modes strategies kernels scoring serving

.PHONY: demo test test-slow test-gpu test-clusters test-slurm test-kubernetes chaos lint docs bench

demo: .venv/installed
	$(BIN)/oarlock demo

test: .venv/installed
	$(BIN)/pytest -n 2 --dist worksteal -m 'not slow'

test-slow: .venv/installed build/clients/installed
	$(BIN)/pytest -n 2 --dist worksteal -m slow

# Not in .venv, whose torch is built for CPUs: run it where a CUDA build and '.[dev]' are installed.
test-gpu:
	$(PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "this torch sees no GPU")'
	$(PYTHON) -m pytest -p no:benchmark -n auto --maxprocesses 12 --dist worksteal -m gpu

# Two of its hosts are network namespaces, which take root and iproute2.
chaos: .venv/installed
	$(BIN)/python tools/chaos.py

# These two need root. They run in network namespaces of their own, and their daemons end with them.
test-clusters: test-slurm test-kubernetes

test-slurm: .venv/installed /usr/sbin/slurmctld /usr/sbin/slurmd /usr/bin/ip
	$(BIN)/pytest tests/clusters/test_slurm.py

test-kubernetes: .venv/installed build/kubernetes/installed /usr/bin/ip
	PATH="$(CURDIR)/build/kubernetes/bin:$$PATH" $(BIN)/pytest tests/clusters/test_kubernetes.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: build/docs-installed
	$(BIN)/python tools/manual.py check
	$(BIN)/python tools/build_site.py

bench: build/peers-installed build/paddle/installed
	@for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

build/docs-installed: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[docs]'
	mkdir -p build && touch $@

build/peers-installed: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	mkdir -p build && touch $@

# The clients that test `oarlock serve` pin packages of their own.
build/clients/installed:
	$(PYTHON) -m venv build/clients
	build/clients/bin/pip install --quiet 'tritonclient[http]==2.75.0' kserve==0.21.0
	touch $@

/usr/sbin/slurmctld /usr/sbin/slurmd:
	apt-get update
	apt-get install --yes --no-install-recommends slurmctld slurmd slurm-client munge

/usr/bin/ip:
	apt-get update
	apt-get install --yes --no-install-recommends iproute2

build/kubernetes/installed:
	micromamba create --yes --prefix $(CURDIR)/build/kubernetes --channel conda-forge \
		kubernetes-server=1.34 kubernetes-client=1.34 etcd
	touch $@

# Paddle 2.6.2 needs NumPy 1.
build/paddle/installed:
	$(PYTHON) -m venv build/paddle
	build/paddle/bin/pip install --quiet paddlepaddle==2.6.2 protobuf==4.25.3 'numpy<2' setuptools
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[demo,dev]'
	touch $@
