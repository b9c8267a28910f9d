import os
from contextlib import ExitStack, closing

import pytest
from apache_kafka.cluster import Cluster, Topics
from front import Front
from hypothesis import HealthCheck, settings

import rollhouse
from rollhouse.demo.broker import Broker

pytest.register_assert_rewrite("support")
from support import Run, emptied, write_project  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

for variable in [
    name for name in os.environ if name.startswith("ROLLHOUSE_") and not name.startswith("ROLLHOUSE_TEST_")
]:
    del os.environ[variable]


def pytest_addoption(parser):
    parser.addoption("--server", action="store_true", help="Run each test that can use a server on one, and no other.")
    parser.addoption(
        "--kafka", action="store_true", help="Run each test that needs a broker on Apache Kafka, and no other."
    )
    parser.addoption("--clients", action="store_true", help="Also run the tests that need `make clients`.")


def pytest_configure(config):
    config.addinivalue_line("markers", "both: also run on a server by default")
    config.addinivalue_line("markers", "embedded: about the embedded engine alone")
    config.addinivalue_line("markers", "apache_kafka: runs only with --kafka")
    config.addinivalue_line("markers", "clients: runs only with --clients")
    config.addinivalue_line("markers", "server: belongs to --server, although its fixtures do not show it")
    config.addinivalue_line("markers", "slow: runs only with --server, to keep `make test` short")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both") and not metafunc.config.getoption("server"):
        metafunc.parametrize("target", ["embedded", "server"], indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("kafka"):
        items[:] = [item for item in items if "broker" in item.fixturenames or item.get_closest_marker("apache_kafka")]
    else:
        items[:] = [item for item in items if not item.get_closest_marker("apache_kafka")]
    if not config.getoption("clients"):
        items[:] = [item for item in items if not item.get_closest_marker("clients")]
    if config.getoption("server"):
        items[:] = filter(is_for_a_server, items)
    else:
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def is_for_a_server(item):
    if item.get_closest_marker("slow"):
        return True
    if item.get_closest_marker("embedded"):
        return False
    return bool({"target", "front", "node"} & {*item.fixturenames} or item.get_closest_marker("server"))


@pytest.fixture(scope="session")
def front_process(tmp_path_factory):
    with closing(Front(tmp_path_factory.mktemp("front"))) as front:
        yield front


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    """A front that stands for a cluster of one node."""
    with closing(Front(tmp_path_factory.mktemp("node"), as_cluster=True)) as front:
        yield front


@pytest.fixture
def front(front_process, monkeypatch):
    """An empty server that takes orders for faults, as the target of all that the test starts."""
    front_process.control()
    emptied(front_process.url, monkeypatch)
    return front_process


@pytest.fixture
def target(request, monkeypatch):
    """ROLLHOUSE_TEST_URL names a real server, all of whose databases are dropped."""
    is_on_server = request.config.getoption("server") and not request.node.get_closest_marker("embedded")
    if getattr(request, "param", "server" if is_on_server else "embedded") == "embedded":
        return
    if url := os.environ.get("ROLLHOUSE_TEST_URL"):
        emptied(url, monkeypatch)
    else:
        request.getfixturevalue("front")


@pytest.fixture
def deploy(tmp_path, target):
    """Writes a project into `tmp_path`, applies it, and gives its open Warehouse."""
    with ExitStack() as stack:

        def deploy(sql, toml=None):
            house = stack.enter_context(rollhouse.open(write_project(tmp_path, sql, toml)))
            house.apply()
            return house

        yield deploy


@pytest.fixture(scope="session")
def kafka_node(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("kafka"))) as cluster:
        yield cluster


@pytest.fixture
def broker(request):
    """librdkafka's mock; with --kafka, Apache Kafka; or the broker that ROLLHOUSE_TEST_BROKERS names."""
    if address := os.environ.get("ROLLHOUSE_TEST_BROKERS"):
        found = Topics(address)
    elif request.config.getoption("kafka"):
        found = Topics((cluster := request.getfixturevalue("kafka_node")).address, cluster)
        found.wait_for_empty_groups()
    else:
        found = Broker()
    with closing(found):
        yield found


@pytest.fixture
def start(tmp_path):
    """Starts `rollhouse run` on the project in `tmp_path`."""
    with ExitStack() as stack:

        def start(**options):
            run = Run(tmp_path, **options)
            stack.callback(run.kill)
            return run

        yield start


@pytest.fixture
def serve(tmp_path, deploy, start):
    """Deploys a project and starts `run` on it. Gives the run, and a Warehouse that forwards to it."""
    with ExitStack() as stack:

        def serve(sql, toml=None, **options):
            deploy(sql, toml).close()
            return start(**options), stack.enter_context(rollhouse.open(tmp_path))

        yield serve
