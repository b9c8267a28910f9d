"""Databases that are not Atomic: a project's own, and remote ones that have nothing to do with it."""

import socket
from contextlib import closing, suppress
from unittest.mock import Mock

import pytest
from support import assert_bets_exact, bets_schema, kafka_engine, make_bets, write_project

import rollhouse
from rollhouse.sql.quoting import Name
from rollhouse.targets import database_engines
from rollhouse.targets.ddl import Ddl

LOG = "CREATE TABLE notes (id UInt64) ENGINE = Log;"
NAMES = "CREATE DICTIONARY names (id UInt64, name String DEFAULT 'a') PRIMARY KEY id SOURCE(NULL()) LAYOUT(FLAT()) LIFETIME(0);"
TOTAL = "CREATE MATERIALIZED VIEW total ENGINE = SummingMergeTree ORDER BY tuple() AS SELECT count() AS n FROM archive;"
REFRESHED = """CREATE TABLE latest (id UInt64) ENGINE = MergeTree ORDER BY id;
    CREATE MATERIALIZED VIEW latest_view REFRESH EVERY 1 DAY TO latest AS SELECT max(id) AS id FROM archive;"""
BEFORE = bets_schema() + LOG + NAMES
REBUILT = BEFORE.replace("id % 2", "(id + 1) % 2")


@pytest.fixture
def deploy_in(tmp_path, target, monkeypatch):
    """Deploys into a database that exists, as the first release did."""

    def deploy_in(engine, sql):
        with rollhouse.open(write_project(tmp_path, sql)) as house:
            house.sql("SELECT 1")
            house._access.owner.target.engine.output_for_user(
                f"CREATE DATABASE shop ENGINE = {engine}", "TSV", "default", {"allow_deprecated_database_ordinary": 1}
            )
        houses.append(house := rollhouse.open(write_project(tmp_path, sql, 'database = "shop"')))
        with monkeypatch.context() as patch:
            patch.setattr(database_engines, "refuse_unsupported", lambda *_: None)
            house.apply()
        return house

    houses = []
    yield deploy_in
    for house in houses:
        house.close()


def get_stuck(house, monkeypatch):
    """Apply the files as the first release did."""
    with monkeypatch.context() as patch, pytest.raises(rollhouse.WarehouseError, match="stuck"):
        patch.setattr(database_engines, "refuse_unsupported", lambda *_: None)
        patch.setattr(database_engines, "substitutes", lambda *_: None)
        house.apply(allow_drop=True)


@pytest.mark.parametrize("engine", ["Ordinary", "Memory"])
def test_a_step_that_the_database_cannot_run_is_refused_and_intake_goes_on(deploy_in, tmp_path, engine):
    house = deploy_in(engine, BEFORE)
    house.insert("bets", bets := make_bets(20))
    refused = [REBUILT, BEFORE.replace("'a'", "'b'"), BEFORE + REFRESHED]
    for sql in refused + [BEFORE + TOTAL, bets_schema() + NAMES] * (engine == "Memory"):
        write_project(tmp_path, sql)
        with pytest.raises(rollhouse.ChangeRefusedError, match=f"(?s)engine {engine}.*needs an Atomic database"):
            house.apply(allow_drop=True)
    write_project(tmp_path, BEFORE)
    assert house.plan().steps == ()
    house.insert("bets", more := make_bets(20, 20))
    assert_bets_exact(house, bets + more)
    house.sql("TRUNCATE TABLE daily")
    assert house.verify(repair=True).repaired == ("daily",)  # Its buckets are mended in place.
    assert_bets_exact(house, bets + more)
    assert house.insert("bets", make_bets(1, 40)).stored == 1


def test_an_ordinary_database_gains_and_loses_tables_and_a_rollup_can_leave_it(deploy_in, tmp_path):
    house = deploy_in("Ordinary", bets_schema())
    house.insert("bets", make_bets(20))
    for name in ("total", "atomic.total"):
        write_project(tmp_path, bets_schema() + TOTAL.replace("total", name).replace("archive", "shop.archive"))
        house.apply(allow_drop=True)
        assert house.sql(f"SELECT sum(n) FROM {name}").rows == [(20,)]


@pytest.mark.embedded
def test_what_a_replicated_database_is_refused(deploy):
    """chDB cannot make one, so this holds only the decisions."""
    engine = Mock(parser=deploy(LOG)._access.owner.target.engine.parser)
    engine.rows.return_value = [["shop", "Replicated"]]

    def refuse(sql):
        database_engines.refuse_unsupported(engine, [Ddl(Name("shop", "t"), sql)])

    refuse(NAMES.replace("CREATE", "CREATE OR REPLACE").replace("names", "shop.t"))
    refuse("ALTER TABLE shop.t DROP COLUMN x")
    for sql in ["EXCHANGE TABLES shop.t AND a.t", "RENAME TABLE a.t TO shop.t", "DROP TABLE shop.t ON CLUSTER main"]:
        with pytest.raises(rollhouse.ChangeRefusedError, match="engine Replicated"):
            refuse(sql)


def test_a_replay_is_refused(deploy_in, broker, monkeypatch):
    monkeypatch.setenv("ROLLHOUSE_KAFKA_BROKERS", broker.address)
    broker.create_topic("events", 1)
    house = deploy_in("Ordinary", bets_schema(kafka_engine()))
    with pytest.raises(rollhouse.ChangeRefusedError, match="needs an Atomic database"):
        house.replay("bets", allow_drop=True)
    house.insert("bets", bets := make_bets(5))
    assert_bets_exact(house, bets)


@pytest.mark.parametrize("engine", ["Ordinary", "Memory"])
def test_a_change_that_a_release_left_stuck_is_finished(deploy_in, tmp_path, monkeypatch, engine):
    house = deploy_in(engine, BEFORE)
    house.insert("bets", bets := make_bets(20))
    house.sql("INSERT INTO notes VALUES (7)")
    wanted = REBUILT.replace("'a'", "'b'").replace(LOG, "") + TOTAL
    write_project(tmp_path, wanted + REFRESHED)
    get_stuck(house, monkeypatch)
    house.insert("bets", more := make_bets(20, 20))
    assert_bets_exact(house, bets + more)
    assert house.sql("SELECT sum(n), dictGet('shop.names', 'name', 1) FROM total").rows == [(40, "b")]
    assert house.sql("SELECT id FROM merge('rollhouse_replaced', '^shop_notes')").rows == [(7,)]
    write_project(tmp_path, wanted + REFRESHED.partition(";")[0])
    assert {step.name for step in house.apply().steps} == {"rollhouse_change"}
    assert house.verify().ok


@pytest.mark.both
def test_the_finishing_of_a_stuck_change_may_be_interrupted(deploy_in, tmp_path, monkeypatch):
    house = deploy_in("Ordinary", bets_schema())
    house.insert("bets", bets := make_bets(20))
    write_project(tmp_path, bets_schema().replace("id % 2", "(id + 1) % 2"))
    get_stuck(house, monkeypatch)
    engine, seen = house._access.owner.target.engine, set()
    execute = engine.execute

    def die_after_each_new_statement(sql, **options):
        execute(sql, **options)
        if "`shop`" in sql and sql not in seen:
            seen.add(sql)
            raise rollhouse.EngineError("killed", "ABORTED")

    with monkeypatch.context() as patch:
        patch.setattr(engine, "execute", die_after_each_new_statement)
        for _ in range(40):
            with suppress(rollhouse.WarehouseError):
                house._access.owner.target.settle()
    assert sum("ATTACH PARTITION" in sql for sql in seen) >= 2
    house.insert("bets", more := make_bets(20, 20))
    assert_bets_exact(house, bets + more)


@pytest.mark.embedded
def test_a_stuck_change_ends_after_a_memory_database_has_lost_its_tables(deploy_in, tmp_path, monkeypatch):
    house = deploy_in("Memory", BEFORE)
    house.insert("bets", make_bets(5))
    write_project(tmp_path, REBUILT)
    get_stuck(house, monkeypatch)
    house.close()
    with rollhouse.open(tmp_path) as house:
        with pytest.raises(rollhouse.ChangeRefusedError, match="engine Memory"):
            house.apply()
        house.sql("DROP DATABASE shop")
        house.apply()
        assert house.plan().steps == ()


def test_the_engine_of_a_database_in_a_file_does_not_count(deploy):
    house = deploy("CREATE DATABASE shop ENGINE = Memory;" + bets_schema(), 'database = "shop"')
    assert house.sql("SELECT engine FROM system.databases WHERE name = 'shop'").rows == [("Atomic",)]


def test_a_view_without_to_in_an_ordinary_database_gets_its_rows(deploy_in):
    house = deploy_in("Ordinary", bets_schema())
    house.sql(TOTAL)
    house.insert("bets", make_bets(7))
    assert house.sql("SELECT sum(n) FROM total").rows == [(7,)]


@pytest.mark.both
def test_a_remote_database_that_is_down_holds_up_nothing(deploy, tmp_path):
    house = deploy(BEFORE)
    with closing(socket.socket()) as closed:
        closed.bind(("127.0.0.1", 0))
        remote = f"('127.0.0.1:{closed.getsockname()[1]}', 'crm', 'reader', '')"
        house.sql(f"ATTACH DATABASE my ENGINE = MySQL{remote}; CREATE DATABASE pg ENGINE = PostgreSQL{remote}")
        house.sql("CREATE DATABASE other; " + TOTAL.replace("total", "other.total").replace("archive", "default.bets"))
        with pytest.raises(rollhouse.EngineError, match="mysql"):
            house.sql("SELECT uuid FROM system.tables")
        house.insert("bets", bets := make_bets(20))
        write_project(tmp_path, REBUILT)
        house.apply()
        house.pause("daily_view")
        house.insert("bets", [*(more := make_bets(20, 20)), {"at": "never"}])
        house.resume("daily_view")
        house.sql("TRUNCATE TABLE daily")
        assert (house.verify(repair=True).repaired, house.status().drift) == (("daily",), ())
        assert_bets_exact(house, bets + more)
        assert house.sql("SELECT sum(n) FROM other.total").rows == [(40,)]
        write_project(tmp_path, REBUILT + "CREATE TABLE pg.t (id UInt64) ENGINE = MergeTree ORDER BY id;")
        with pytest.raises(rollhouse.ChangeRefusedError, match="engine PostgreSQL"):
            house.apply()
        house.sql("DROP DATABASE my; DROP DATABASE pg")
