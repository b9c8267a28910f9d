import os
from contextlib import ExitStack, closing

import pytest
from hypothesis import HealthCheck, settings

import rollhouse
from rollhouse.demo.broker import Broker

pytest.register_assert_rewrite("support")
from support import Run, write_project  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

for variable in [name for name in os.environ if name.startswith("ROLLHOUSE_")]:
    del os.environ[variable]


@pytest.fixture
def deploy(tmp_path):
    """Writes a project into `tmp_path`, applies it, and gives its open Warehouse."""
    with ExitStack() as stack:

        def deploy(sql, toml=None):
            house = stack.enter_context(rollhouse.open(write_project(tmp_path, sql, toml)))
            house.apply()
            return house

        yield deploy


@pytest.fixture
def broker():
    with closing(Broker()) as broker:
        yield broker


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
