PYTHON ?= python3
BIN := .venv/bin

# The release of chDB that embeds each older ClickHouse, for `make test-server CLICKHOUSE=25.8`.
CHDB_25.5 := 3.6.0
CHDB_25.8 := 4.0.2

.PHONY: demo test test-server test-kafka clients test-clients lint docs bench soak

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

demo: .venv/installed
	$(BIN)/rollhouse demo $(PORT:%=--port %)

# The tests start hundreds of processes, which should not each compile the source.
test: .venv/installed
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2 --dist loadgroup

.venv/clickhouse-%/installed: | .venv/installed
	$(if $(CHDB_$*),,$(error CLICKHOUSE is 25.5 or 25.8, or unset for the newest))
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps chdb==$(CHDB_$*)
	touch $@

test-server: .venv/installed $(CLICKHOUSE:%=.venv/clickhouse-%/installed)
	$(BIN)/python -m compileall -q src
	ROLLHOUSE_TEST_CLICKHOUSE=$(CLICKHOUSE) $(BIN)/pytest --server $(if $(ROLLHOUSE_TEST_URL),,-n 2)

.venv/kafka/fetched: tests/apache_kafka/pom.xml .venv/installed
	rm -rf .venv/kafka
	mvn --quiet --batch-mode --file $< dependency:copy-dependencies -DoutputDirectory=$(CURDIR)/.venv/kafka
	touch $@

.venv/debezium/fetched: tests/apache_kafka/connect/pom.xml | .venv/installed
	rm -rf $(@D)
	mvn --quiet --batch-mode --file $< dependency:copy-dependencies -DoutputDirectory=$(CURDIR)/$(@D)
	touch $@

test-kafka: .venv/kafka/fetched .venv/debezium/fetched
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --kafka -n 2 --dist loadgroup

CLIENTS := .venv/clients

$(CLIENTS)/go: $(wildcard tests/clients/go/*) | .venv/installed
	cd tests/clients/go && test -z "$$(gofmt -l .)" && go build -o $(CURDIR)/$@ . && go vet .

$(CLIENTS)/jdbc/fetched: tests/clients/jdbc/pom.xml | .venv/installed
	rm -rf $(@D)
	mvn --quiet --batch-mode --file $< dependency:copy-dependencies -DoutputDirectory=$(CURDIR)/$(@D)
	touch $@

$(CLIENTS)/jdbc/Client.class: tests/clients/jdbc/Client.java $(CLIENTS)/jdbc/fetched
	javac -Xlint:all -Werror -d $(@D) $<

$(CLIENTS)/node/client.js: $(wildcard tests/clients/node/*) | .venv/installed
	mkdir -p $(@D) && cp tests/clients/node/package.json $(@D)
	cd $(@D) && npm install --silent --no-audit --no-fund --no-update-notifier --no-package-lock
	cp tests/clients/node/client.js $@

$(CLIENTS)/seaweedfs/bin/weed: | .venv/installed
	micromamba create --yes --quiet --prefix $(CURDIR)/$(CLIENTS)/seaweedfs --channel conda-forge seaweedfs

$(CLIENTS)/prometheus/bin/prometheus: | .venv/installed
	micromamba create --yes --quiet --prefix $(CURDIR)/$(CLIENTS)/prometheus --channel conda-forge prometheus

clients: $(CLIENTS)/prometheus/bin/prometheus
clients: $(CLIENTS)/seaweedfs/bin/weed $(CLIENTS)/go $(CLIENTS)/jdbc/Client.class $(CLIENTS)/node/client.js

test-clients: clients
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --clients -n 2 tests/clients

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/installed
	$(BIN)/python docs/generate.py

bench: .venv/kafka/fetched
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m benchmarks

# Its own mount namespace lets it fill a small disk.
soak: .venv/installed
	$(BIN)/python -m benchmarks.limits
	unshare --map-root-user --mount $(BIN)/python -m benchmarks.soak
