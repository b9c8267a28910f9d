"""What every kind of target promises. A new kind is one more parameter of `opened`."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing

import pytest
from support import emptied, write_project

import rollhouse
from rollhouse.project.settings import Settings, read_settings
from rollhouse.sql.quoting import Name
from rollhouse.targets.ddl import Ddl
from rollhouse.targets.registry import open_target

pytestmark = pytest.mark.xdist_group("cluster")
SQL = """CREATE TABLE events (id UInt64) ENGINE = MergeTree ORDER BY id;
CREATE MATERIALIZED VIEW totals ENGINE = SummingMergeTree ORDER BY odd AS
SELECT id % 2 AS odd, sum(id) AS total FROM events GROUP BY odd;"""
EVENTS, EXTRA = Name("default", "events"), Name("default", "extra")


@pytest.fixture(params=["embedded", *(pytest.param(kind, marks=pytest.mark.server) for kind in ("server", "cluster"))])
def opened(request, tmp_path, monkeypatch):
    """Deploys SQL. Each call closes the target and opens it again, as a new process would."""
    toml, name = "", "embedded"
    if request.param != "embedded":
        front = request.getfixturevalue("node" if request.param == "cluster" else "front_process")
        front.control()
        emptied(front.url, monkeypatch)
        toml, name = f'[targets.t]\nurl = "{front.url}"\n' + 'cluster = "main"' * (request.param == "cluster"), "t"
    with rollhouse.open(write_project(tmp_path, SQL, toml), target=name) as house:
        house.apply()
    settings, directory = read_settings(tmp_path), tmp_path / ".rollhouse"
    with ExitStack() as stack:

        def reopen():
            stack.close()
            return stack.enter_context(open_target(tmp_path, settings, settings.targets.get(name), directory))

        yield reopen


def stage_numbers(stage, count):
    stage.insert(EVENTS, "id", f"SELECT number AS id FROM numbers({count})", is_local=True)


def stored(target):
    return target.engine.rows("SELECT (SELECT count() FROM events), (SELECT sum(total) FROM totals)")[0]


def test_rows_and_marks_count_together_and_only_once_committed(opened):
    target = opened()
    with closing(target.new_stage()) as stage:
        stage_numbers(stage, 10)
        assert stored(target) == [0, 0]
        target.commit([target.journal.notifications.set(EVENTS, 10)], stage=stage)
        stage_numbers(stage, 1000)
    with target.between_batches():
        stage_numbers(target.batch_stage(), 5)
        target.commit_batch([target.journal.notifications.set(EVENTS, 15)], "second")
        target.batch_stage().clear()
        stage_numbers(target.batch_stage(), 1000)
    target = opened()
    with target.between_batches():
        assert (stored(target), target.journal.notifications.all()) == ([15, 45 + 10], {EVENTS: 15})
    assert not target.has_committed("never made")


def test_committed_ddl_runs_before_the_next_batch_and_keeps_batches_out_while_it_is_stuck(opened):
    target = opened()
    on = target.on_all_nodes()
    statements = [
        Ddl(EXTRA, f"CREATE TABLE extra {on} (x UInt8) ENGINE = Null"),
        Ddl(Name("default", "reader"), f"CREATE VIEW reader {on} AS SELECT * FROM needed"),
    ]
    with pytest.raises(rollhouse.WarehouseError, match=r"stuck at default\.reader"):
        target.commit([], statements)
    target = opened()
    with pytest.raises(rollhouse.WarehouseError, match="stuck"), target.between_batches():
        pass
    with target.between_batches(changes_schema=True, to_repair=True):
        target.engine.execute(f"CREATE TABLE needed {on} (x UInt8) ENGINE = Null")
    with target.between_batches():
        assert {"extra", "reader"} <= {name.table for name in target.pipeline.definitions}


def test_the_fence_and_the_locks_keep_other_threads_out(opened):
    target, entered = opened(), threading.Event()

    def enter():
        with target.between_batches():
            entered.set()

    with ThreadPoolExecutor(1) as other:
        for lock in (target.change_lock, target.dead_letter_lock):
            with lock:
                assert not other.submit(lock.acquire, False).result()
        with target.between_batches(), target.between_batches():
            wait([other.submit(enter)], 0.3)
            assert not entered.is_set()
    assert entered.is_set()


def test_the_pipeline_is_as_declared_and_is_read_again_after_a_change(opened):
    target = opened()
    with target.between_batches():
        before = target.pipeline
    assert {name.table for name in target.managed().tables} == {"events", "totals"}
    with target.between_batches():
        assert target.pipeline is before
    with target.between_batches(changes_schema=True):
        target.engine.execute(f"CREATE TABLE extra {target.on_all_nodes()} (x UInt8) ENGINE = Null")
    assert (EXTRA in target.deployed().tables, EXTRA in target.managed().tables) == (True, False)
    target.check_settings(Settings())
    with pytest.raises(rollhouse.SettingsError, match="days are in UTC"):
        target.check_settings(Settings(timezone="Asia/Tokyo"))
