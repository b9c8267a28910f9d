"""The `rollhouse_case` fixture. Installing Rollhouse registers it with pytest."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pytest

from rollhouse.runtime.scratch import scratch_owner

Rows = Sequence[Mapping[str, Any]]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("rollhouse_project", "The Rollhouse project folder, relative to the root directory.", default=".")


@pytest.fixture(scope="session")
def rollhouse_case(pytestconfig: pytest.Config) -> Iterator[Callable[..., None]]:
    """Runs a case as `rollhouse test` does: `rollhouse_case(insert={table: rows}, query=..., expect=rows)`."""
    with scratch_owner(pytestconfig.rootpath / pytestconfig.getini("rollhouse_project"), None) as scratch:

        def run(*, insert: Mapping[str, Rows], query: str, expect: Rows, rejected: int = 0) -> None:
            __tracebackhide__ = True
            if failure := scratch.run_case(insert, query, expect, rejected):
                pytest.fail(failure)

        yield run
