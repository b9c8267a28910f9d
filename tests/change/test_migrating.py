"""Migrations that are added to a deployed project."""

import pytest
from support import count, kafka_engine, lines, produce, wait_for, write_files

import rollhouse

EVENTS = """
CREATE TABLE events (id UInt32, a UInt32, b UInt32) ENGINE = MergeTree ORDER BY id;
CREATE TABLE totals (n UInt64, a UInt64) ENGINE = SummingMergeTree ORDER BY tuple();
CREATE MATERIALIZED VIEW v TO totals AS SELECT count() AS n, sum(a) AS a FROM events"""
OVER = "DROP VIEW v; CREATE MATERIALIZED VIEW v TO totals AS SELECT count() AS n, sum({}) AS a FROM {}"


@pytest.fixture
def migrate(tmp_path):
    def migrate(house, sql):
        write_files(tmp_path, {f"schema/more_{len([*tmp_path.glob('schema/*')])}.sql": sql})
        planned = [(step.action, step.name) for step in house.plan().steps]
        assert [(step.action, step.name) for step in house.apply().steps] == planned
        assert house.plan().steps == house.apply().steps == ()
        return planned

    return migrate


def rows(house, table, columns="*"):
    return house.sql(f"SELECT {columns} FROM {table} ORDER BY ALL").rows


@pytest.mark.both
def test_a_renamed_table_keeps_all_that_it_had(deploy, migrate, tmp_path):
    house = deploy(EVENTS, "[sources.events]\nunique = { key = 'id' }")
    (file := tmp_path / "events.csv").write_text("id,a,b\n1,10,100\nbad,1,1\n")
    house.load("events", file)
    write_files(tmp_path, {"rollhouse.toml": "[sources.shop.raw]\nunique = { key = 'id' }"})
    steps = migrate(
        house,
        f"""RENAME TABLE events TO x; ALTER TABLE x RENAME COLUMN a TO amount; RENAME TABLE x TO shop.raw;
        {OVER.format("amount", "shop.raw")}; CREATE VIEW events AS SELECT id FROM shop.raw""",
    )
    assert ("rename", "events") in steps
    assert not {"rebuild", "backfill", "drop"} & {action for action, _ in steps}
    assert house.load("shop.raw", file).already_loaded
    assert house.insert("shop.raw", [{"id": 1, "amount": 1}, {"id": 2, "amount": 5}]).duplicates == 1
    assert rows(house, "shop.raw", "id, amount") == [(1, 10), (2, 5)]
    assert (rows(house, "totals", "sum(n), sum(a)"), rows(house, "events")) == ([(2, 15)], [(1,), (2,)])
    assert [each.source for each in house.dead_letters()] == ["shop.raw"]
    assert house.verify().ok


def test_names_are_traded_once(deploy, migrate):
    house = deploy(f"{EVENTS}; CREATE TABLE other AS events")
    house.insert("events", [{"id": 1, "a": 10, "b": 100}])
    house.insert("other", [{"id": 2, "a": 20, "b": 200}])
    migrate(house, f"EXCHANGE TABLES events AND other; {OVER.format('a', 'other')}")
    assert (rows(house, "events"), rows(house, "other")) == ([(2, 20, 200)], [(1, 10, 100)])
    migrate(
        house, "ALTER TABLE other RENAME COLUMN a TO c, RENAME COLUMN b TO a; ALTER TABLE other RENAME COLUMN c TO b"
    )
    assert (rows(house, "other", "a, b"), rows(house, "totals", "sum(a)")) == ([(100, 10)], [(100,)])
    migrate(
        house, "ALTER TABLE events RENAME COLUMN a TO old, ADD COLUMN c UInt8; ALTER TABLE events ADD COLUMN a UInt32"
    )
    migrate(house, "RENAME TABLE events TO archive; CREATE TABLE events AS archive")
    assert (rows(house, "archive", "old, a"), rows(house, "events")) == ([(20, 0)], [])


def test_rows_stay_with_their_name_where_a_migration_copies_them(deploy, migrate):
    house = deploy(EVENTS)
    house.insert("events", [{"id": 1, "a": 10, "b": 100}])
    migrate(
        house,
        """CREATE TABLE events_2 AS events ENGINE = MergeTree ORDER BY (b, id); INSERT INTO events_2 SELECT * FROM events;
        RENAME TABLE events TO backup, events_2 TO events""",
    )
    assert (rows(house, "events"), rows(house, "totals", "sum(a)")) == ([(1, 10, 100)], [(10,)])
    assert "INSERT INTO events_2" in house.plan().notes[0]


def test_a_copy_that_changes_rows_has_to_be_run_by_hand(deploy, migrate, tmp_path):
    house = deploy(EVENTS)
    house.insert("events", [{"id": 1, "a": 10, "b": 100}])
    copy = "INSERT INTO cents SELECT id, a, b * 100 FROM events"
    migrate(house, f"CREATE TABLE cents AS events; {copy}")
    write_files(tmp_path, {"schema/next.sql": "EXCHANGE TABLES events AND cents"})
    with pytest.raises(rollhouse.ChangeRefusedError, match="as it copies them"):
        house.apply()
    house.sql(copy)
    house.apply()
    assert (rows(house, "events"), rows(house, "totals")) == ([(1, 10, 10_000)], [(1, 10)])
    assert "another table took the name" in house.status().problems[0]
    # Going back to the files before it, and forward again, does not exchange them back.
    for sql in ("", "EXCHANGE TABLES events AND cents"):
        write_files(tmp_path, {"schema/next.sql": sql})
        house.apply()
    assert rows(house, "events") == [(1, 10, 10_000)]


def test_a_rollup_outlives_the_table_that_is_rotated_away(deploy, migrate):
    house = deploy(f"{EVENTS}; CREATE TABLE next AS events")
    house.insert("events", [{"id": 1, "a": 10}])
    migrate(house, "RENAME TABLE events TO archive, next TO events")
    house.insert("events", [{"id": 2, "a": 5}])
    assert (rows(house, "totals", "sum(a)"), count(house, "events"), count(house, "archive")) == ([(15,)], 1, 1)


def test_a_column_that_takes_the_name_of_a_dropped_one_is_another(deploy, migrate, tmp_path):
    house = deploy(
        f"{EVENTS}; CREATE TABLE part (id UInt32) ENGINE = MergeTree ORDER BY id; CREATE MATERIALIZED VIEW w TO part AS SELECT * FROM events"
    )
    house.insert("events", [{"id": 1, "a": 10, "b": 100}])
    assert migrate(house, "ALTER TABLE events ADD COLUMN c UInt32 DEFAULT a * 3") == [("alter", "events")]
    write_files(
        tmp_path,
        {
            "schema/next.sql": "ALTER TABLE events ADD COLUMN x UInt32 DEFAULT b + 1, DROP COLUMN x, DROP COLUMN a; ALTER TABLE events ADD COLUMN a UInt32 DEFAULT 7 AFTER id"
        },
    )
    with pytest.raises(rollhouse.ChangeRefusedError, match="events would lose the column a"):
        house.apply()
    house.apply(allow_drop=True)
    assert (rows(house, "events"), rows(house, "totals"), house.plan().steps) == ([(1, 7, 100, 30)], [(1, 7)], ())


def test_a_refused_change_renames_nothing(deploy, tmp_path):
    house = deploy(EVENTS)
    house.insert("events", [{"id": 1, "a": 10, "b": 100}])
    write_files(
        tmp_path,
        {"schema/more.sql": f"RENAME TABLE events TO raw; ALTER TABLE raw DROP COLUMN b; {OVER.format('a', 'raw')}"},
    )
    with pytest.raises(rollhouse.ChangeRefusedError, match="would lose the column b"):
        house.apply()
    house.sql("CREATE VIEW theirs AS SELECT id FROM events")
    with pytest.raises(rollhouse.ChangeRefusedError, match="theirs, which Rollhouse does not manage"):
        house.apply(allow_drop=True)
    assert rows(house, "events") == [(1, 10, 100)]


def test_a_kafka_table_is_renamed_while_it_is_read(serve, broker, migrate):
    broker.create_topic("events", 1)
    feeding = "CREATE MATERIALIZED VIEW feed TO events AS SELECT * FROM {}"
    _, house = serve(
        f"{EVENTS}; CREATE TABLE queue (id UInt32, a UInt32) {kafka_engine()}; {feeding.format('queue')}", broker=broker
    )
    produce(broker, "events", lines({"id": n, "a": 1} for n in range(50)))
    wait_for(lambda: count(house, "events"), 50)
    produce(broker, "events", lines({"id": n, "a": 1} for n in range(50, 100)))
    migrate(house, f"RENAME TABLE queue TO topic; DROP VIEW feed; {feeding.format('topic')}")
    produce(broker, "events", lines([{"id": 100, "a": 1}]))
    wait_for(lambda: house.sql("SELECT max(id) FROM events").rows, [(100,)])
    assert rows(house, "totals", "sum(n)") == [(101,)]


@pytest.mark.both
def test_a_changed_function_rebuilds_what_calls_it(deploy, migrate):
    house = deploy(f"""{EVENTS}; {OVER.format("gross(a)", "events")};
        CREATE FUNCTION gross AS x -> x + tax(x); CREATE FUNCTION tax AS a -> ARRAYSUM(arrayMap(x -> intDiv(a, x), [10]))""")
    house.insert("events", [{"id": 1, "a": 100}])
    assert rows(house, "totals", "sum(a), gross(50)") == [(110, 55)]
    assert migrate(house, "CREATE OR REPLACE FUNCTION tax AS a -> intDiv(a, 5)") == [
        ("rebuild", "totals"),
        ("replace", "v"),
        ("replace", "tax"),
    ]
    assert rows(house, "totals", "sum(a), gross(50)") == [(120, 60)]
    assert migrate(house, "DROP FUNCTION gross; DROP FUNCTION IF EXISTS tax") == [("drop", "gross"), ("drop", "tax")]


@pytest.mark.embedded
def test_rows_go_through_a_distributed_table(serve):
    run, house = serve(f"""{EVENTS.rpartition(";")[0]};
        CREATE TABLE all_events ON CLUSTER main AS events ENGINE = Distributed('{{cluster}}', currentDatabase(), events, id);
        CREATE TABLE all_totals ENGINE = Distributed(main, default, totals); CREATE TABLE buffered AS events ENGINE = Buffer(default, all_events, 1, 1, 1, 1, 1, 1, 1);
        CREATE MATERIALIZED VIEW v TO all_totals AS SELECT count() AS n, sum(all_events.a) AS a FROM all_events""")
    house.insert("all_events", [{"a": 1}])
    house.insert("buffered", [{"a": 10}])
    house.sql("INSERT INTO all_events (a) VALUES (100)")
    assert run.http.post("/v1/tables/all_events/rows", json=[{"a": 1000}]).status_code == 200
    assert rows(house, "all_events", "count(), sum(a)") == rows(house, "all_totals", "sum(n), sum(a)") == [(4, 1111)]
    assert house.verify().ok


def test_a_change_by_hand_is_seen_although_the_files_are_the_same(deploy):
    house = deploy(EVENTS)
    house.sql("ALTER TABLE events MODIFY COLUMN b UInt64")
    assert [step.name for step in house.plan().steps] == ["events"]
