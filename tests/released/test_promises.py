"""What a release has offered stays: its interface, and its stored format."""

import dataclasses
import inspect
import sqlite3
import tarfile
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import orders
import pytest
from pydantic import BaseModel
from support import assert_bets_exact, count, lines, make_bets, produce, wait_for, write_project
from typer.main import get_command

import rollhouse
from rollhouse.cli import app
from rollhouse.project import settings
from rollhouse.query import declaration
from rollhouse.state.journal import FORMAT_VERSION

RELEASED = Path(__file__).parent


def interface(routes):
    """A line for each thing that a program may rely on."""
    for name in rollhouse.__all__:
        value = getattr(rollhouse, name)
        yield f"python {name}"
        yield from (
            f"python {name}.{each.name}"
            for each in (dataclasses.fields(value) if dataclasses.is_dataclass(value) else ())
        )
        members = {f"{name}.{key}": each for key, each in vars(value).items() if not key.startswith("_")}
        for label, each in {name: value, **members}.items():
            if isinstance(each, property):
                yield f"python {label}"
            elif inspect.isfunction(each):
                for n, parameter in enumerate(inspect.signature(each).parameters.values()):
                    yield f"python {label} {'*' if parameter.kind is parameter.KEYWORD_ONLY else n} {parameter.name}"

    def commands(prefix, command):
        yield f"command {prefix}"
        yield from (
            f"command {prefix} {flag}"
            for each in command.params
            for flag in [*each.opts, *each.secondary_opts]
            if flag[0] == "-"
        )
        for name, each in getattr(command, "commands", {}).items():
            yield from commands(f"{prefix} {name}", each)

    yield from commands("rollhouse", get_command(app))
    for model in [*vars(settings).values(), *vars(declaration).values()]:
        if inspect.isclass(model) and issubclass(model, BaseModel):
            yield from (f"setting {model.__name__}.{name}" for name in model.model_fields)
    yield from (f"route {method} {path}" for path, methods in routes.items() for method in methods)


@pytest.mark.embedded
def test_the_interface_is_the_listed_one(serve, tmp_path):
    """Add lines to the list for what is new. Never remove one."""
    run, _ = serve("CREATE TABLE t (x UInt8) ENGINE = Null")
    found = sorted(set(interface(run.http.get("/openapi.json").json()["paths"])))
    (tmp_path / "interface.txt").write_text("\n".join([*found, ""]))
    assert found == (RELEASED / "interface.txt").read_text().splitlines()


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_warehouse_of_each_format_opens_whole(tmp_path, start, broker, version):
    with tarfile.open(RELEASED / f"format-{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    bets = make_bets(40)
    with rollhouse.open(tmp_path) as house:
        assert_bets_exact(house, bets)
        assert (house.plan().steps, house.load("shop_order", tmp_path / "commits.jsonl").already_loaded) == ((), True)
        assert house.load("bets", tmp_path / "bets.jsonl").notes == ("resumed after the first 10 records",)
        assert house.insert("bets", bets[:3]).duplicates == 3
        assert house.query("sales", ["revenue"]).rows == [(Decimal("61.90"),)]
        house.resume("sports")
        assert (house.sql("SELECT uniqMerge(ids) FROM sports").rows, house.verify().ok) == ([(40,)], True)
        assert [each.origin for each in house.dead_letters()] == ["events[0]@20"]
        with (tmp_path / "rollhouse.toml").open("r+") as file:
            text = file.read()
            file.seek(0)
            file.write('sources.bets.date_order = "dmy"\n' + text)
        assert house.retry_dead_letters().stored == 1
    broker.create_topic("events", 1)
    produce(broker, "events", [b"was read before"] * 21 + lines(make_bets(1, 100)))
    run = start(broker=broker)
    assert (
        run.post("bets", b"another body", idempotency_key="first", content_type="application/json").status_code == 422
    )
    with rollhouse.open(tmp_path) as house:
        wait_for(lambda: count(house, "archive"), 42)
        assert list(house.dead_letters()) == []


@pytest.mark.embedded
def test_a_request_log_of_format_1_is_committed_whole(deploy, start, tmp_path):
    deploy("CREATE TABLE t (n UInt8) ENGINE = MergeTree ORDER BY n").close()
    (tmp_path / ".rollhouse/requests").mkdir()
    with closing(sqlite3.connect(tmp_path / ".rollhouse/requests/embedded.db")) as log:
        log.executescript((RELEASED / "request_log_1.sql").read_text())
    start()
    with rollhouse.open(tmp_path) as house:
        wait_for(lambda: house.status().sources[0].lag, 0)
        assert house.sql("SELECT n FROM t ORDER BY n").rows == [(1,), (2,)]
        assert [letter.origin for letter in house.dead_letters()] == ["HTTP request, line 2", "HTTP request, line 3"]


@pytest.mark.embedded
def test_a_history_of_format_1_is_read(deploy, start, tmp_path):
    deploy("CREATE TABLE t (n UInt8) ENGINE = MergeTree ORDER BY n").close()
    (tmp_path / ".rollhouse/history").mkdir()
    with closing(sqlite3.connect(tmp_path / ".rollhouse/history/embedded.db")) as file:
        file.executescript((RELEASED / "history_1.sql").read_text())
    point = start().http.get("/v1/history").json()["sources"]["t"][0]
    assert point | {"start": 0} == {"start": 0, "rate": 5, "lag": 7, "lag_seconds": 1.5, "commit_seconds": 0.25, "slowest_commit_seconds": 0.5, "dead_letters": 2}  # fmt: skip


def test_a_view_with_final_is_known_by_the_form_in_which_it_was_stored(deploy, tmp_path):
    tables, view = orders.BY_STATUS.split("CREATE MATERIALIZED")
    house = deploy(orders.ORDERS + tables)
    house.sql((RELEASED / "final_view_1.sql").read_text())
    write_project(tmp_path, f"{orders.ORDERS}{tables} CREATE MATERIALIZED{view}")
    assert house.plan().steps == ()
    house.insert("orders", changes := orders.make_changes(100))
    assert house.sql("SELECT * FROM by_status FINAL ORDER BY status").rows == orders.by_status(changes)
