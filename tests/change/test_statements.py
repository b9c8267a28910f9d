"""After a statement sent with `sql`, each rollup is right or is known to be stale."""

import io
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from support import bets_schema, count, lines, make_bets, write_dataset, write_project
from versions import needs_clickhouse, needs_overlapping_queries

import rollhouse

SCHEMA = """
CREATE TABLE events (at DateTime, n UInt64, format String) ENGINE = MergeTree PARTITION BY toDate(at) ORDER BY at;
CREATE TABLE daily (day Date, n UInt64, rows UInt64) ENGINE = SummingMergeTree PARTITION BY day ORDER BY day;
CREATE MATERIALIZED VIEW daily_view TO daily AS SELECT toDate(at) AS day, sum(n) AS n, count() AS rows FROM events GROUP BY day;
CREATE TABLE monthly (month Date, n UInt64, rows UInt64) ENGINE = SummingMergeTree ORDER BY month;
CREATE MATERIALIZED VIEW monthly_view TO monthly AS
SELECT toStartOfMonth(day) AS month, sum(n) AS n, sum(rows) AS rows FROM daily GROUP BY month;
"""
DATASET = 'table = "events"\ntime = "at"\nmeasures.n = "sum(n)"'
EVENTS = [{"at": f"2026-03-0{day} 10:00:00", "n": n} for day, n in [(1, 10), (1, 10), (2, 20), (3, 30)]]
ROW = "('2026-03-01', 1000, 1)"
COPY = "CREATE OR REPLACE TABLE other AS events; INSERT INTO other SELECT at, 7, '' FROM events WHERE n = 20;"

# Each statement, and the tables that are stale after it.
STATEMENTS = [
    (f"INSERT INTO /* fix */ daily VALUES {ROW}", "daily monthly"),
    (f'insert into table "default" . `daily` (day, n, rows) -- by hand\n values {ROW}', "daily monthly"),
    ("INSERT INTO daily_view FORMAT CSV 2026-03-01,1000,1", "daily monthly"),
    ("WITH 5 AS x INSERT INTO monthly SELECT '2026-03-01', x, 1", "monthly"),
    (f"SELECT 1; USE system; INSERT INTO default.daily VALUES {ROW}", "daily monthly"),
    ("INSERT INTO events FORMAT CSV 2026-03-04 00:00:00,1,it's\n\nDELETE FROM events WHERE n = 20", "daily monthly"),
    ("DELETE FROM events WHERE n = 20", "daily monthly"),
    ("ALTER TABLE events DELETE WHERE n IN (SELECT max(n) FROM events)", "daily monthly"),
    ("ALTER TABLE events UPDATE n = 1 WHERE n = 20", "daily monthly"),
    ("ALTER TABLE events DROP PARTITION '2026-03-02'", "daily monthly"),
    ("ALTER TABLE events CLEAR COLUMN n IN PARTITION '2026-03-02'", "daily monthly"),
    ("OPTIMIZE TABLE events FINAL DEDUPLICATE", "daily monthly"),
    (f"{COPY} ALTER TABLE events ATTACH PARTITION '2026-03-02' FROM other", "daily monthly"),
    (f"{COPY} ALTER TABLE other MOVE PARTITION '2026-03-02' TO TABLE events", "daily monthly"),
    (f"{COPY} EXCHANGE TABLES other AND events", "daily monthly"),
    (
        "CREATE MATERIALIZED VIEW v TO monthly AS SELECT toStartOfMonth(at) AS month, n FROM events; "
        "INSERT INTO events VALUES ('2026-03-04', 5, ''); DROP VIEW v",
        "monthly",
    ),
    ("TRUNCATE events", "daily monthly"),
    ("TRUNCATE monthly PARALLEL WITH DELETE FROM events WHERE n = 30", "daily monthly"),
    ("ALTER TABLE daily DROP PARTITION '2026-03-01'", "daily monthly"),
    ("ALTER TABLE monthly UPDATE n = 0 WHERE 1", "monthly"),
    (
        "DETACH VIEW daily_view; INSERT INTO events VALUES ('2026-03-04', 5, ''); ATTACH TABLE daily_view",
        "daily monthly",
    ),
    ("INSERT INTO events SETTINGS materialized_views_ignore_errors = 1 VALUES ('2026-03-04', 5, '')", "daily monthly"),
    ("INSERT INTO events VALUES ('2026-03-04', 5, 'DELETE FROM events; INSERT INTO daily')", ""),
    ("INSERT INTO events SELECT at, n, format FROM events ORDER BY format DESC", ""),
    ("DELETE FROM events WHERE n = 999", ""),
    ("INSERT INTO events SETTINGS insert_deduplicate = 0, async_insert = 1 VALUES ('2026-03-04', 5, '')", ""),
    ("ALTER TABLE events MODIFY COLUMN n CODEC(ZSTD); ALTER TABLE events MODIFY COLUMN n REMOVE CODEC", ""),
    ("OPTIMIZE TABLE daily FINAL; TRUNCATE events; TRUNCATE daily; TRUNCATE monthly", ""),
]
FAILING = [
    "INSERT INTO daily VALUES ('never', 1, 1)",
    "INSERT INTO daily (nothing) VALUES (1)",
    "INSERT INTO daily SELECT today(), throwIf(number = 0), 1 FROM numbers(1)",
    "INSERT INTO events SELECT now(), throwIf(number = 0), '' FROM numbers(1)",
    "DELETE FROM events WHERE nothing = 1",
    "ALTER TABLE daily DROP PARTITION 1, 2",
    "INSERT INTO daily VALUE",
]


def stale(house):
    status = house.status()
    names = [table.name for table in status.tables if table.stale]
    assert [name for name in names if not any(each.startswith(name) for each in status.problems)] == []
    return " ".join(names)


def answer(house, **request):
    found = house.query("d", **request)
    return sum(row[-1] for row in found.rows), {each.table for each in found.read}


def total(house):
    return house.sql("SELECT sum(n) FROM events").rows[0][0]


@pytest.mark.both
def test_each_statement_leaves_rollups_right_or_stale_and_repair_clears_it(deploy, tmp_path, request):
    write_dataset(tmp_path, "d", DATASET)
    house = deploy(SCHEMA)
    is_server = "server" in request.node.name or request.config.getoption("server")
    for statement, names in (
        [each for each in STATEMENTS if "USE" not in each[0] and "it's" not in each[0]][::4]
        if is_server
        else STATEMENTS
    ):
        house.sql("TRUNCATE events; TRUNCATE daily; TRUNCATE monthly")
        house.insert("events", EVENTS)
        house.sql(statement)
        assert (statement, stale(house), house.status().ok) == (statement, names, not names)
        assert {answer(house, grain=grain)[0] for grain in ("hour", "day", "month")} == {total(house)}, statement
        assert house.verify(repair=True).ok
        assert (statement, house.status().problems) == (statement, ())
        assert answer(house, grain="month") == (total(house), {"monthly"}) or not total(house), statement


@pytest.mark.both
def test_a_statement_that_fails_and_writes_nothing_leaves_the_rollups_in_use(deploy, tmp_path):
    write_dataset(tmp_path, "d", DATASET)
    house = deploy(SCHEMA)
    house.insert("events", EVENTS)
    for statement in FAILING:
        with pytest.raises(rollhouse.EngineError):
            house.sql(statement)
        assert (statement, stale(house), answer(house, grain="day")) == (statement, "", (70, {"daily"}))
    assert house.sql("SELECT n, format FROM events ORDER BY format DESC, n LIMIT 1").rows == [(10, "")]
    assert house.export("SELECT n AS format FROM events ORDER BY format DESC", format="TSV").split()[0] == b"30"
    assert house.export("SELECT max(n) FROM events FORMAT JSONCompactEachRow").strip() in (b"[30]", b'["30"]')


def test_an_insert_that_fails_half_way_is_known(deploy, tmp_path):
    write_dataset(tmp_path, "d", DATASET)
    house = deploy(SCHEMA.replace("n UInt64, rows UInt64) ENGINE = SummingMergeTree PART", "n UInt64, rows UInt64, CONSTRAINT c CHECK n < 100) ENGINE = SummingMergeTree PART"))  # fmt: skip
    one_by_one = "SETTINGS max_block_size = 1, min_insert_block_size_rows = 1, max_threads = 1"
    with pytest.raises(rollhouse.EngineError):
        house.sql(
            f"INSERT INTO events SELECT toDateTime(0) + number * 86400, number * 40, '' FROM numbers(9) {one_by_one}"
        )
    assert (count(house, "events") > 0, stale(house), answer(house)[0]) == (True, "daily monthly", total(house))


@needs_overlapping_queries
def test_a_statement_that_is_killed_leaves_what_it_reaches_stale(deploy, tmp_path):
    deploy(SCHEMA).close()
    program = (
        "import os, threading, time, rollhouse\nhouse = rollhouse.open('.')\nhouse.sql('SELECT 1')\n"
        "slow = \"INSERT INTO events SELECT now(), sleepEachRow(1), '' FROM numbers(60) SETTINGS max_block_size = 1\"\n"
        "threading.Thread(target=house.sql, args=[slow]).start()\n"
        "while not house.sql(\"SELECT 1 FROM system.processes WHERE query_kind = 'Insert' AND query LIKE '%sleepEachRow%'\").rows: time.sleep(0.01)\n"
        "os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 9
    with rollhouse.open(tmp_path) as house:
        assert stale(house) == "daily monthly"
        kill = "KILL QUERY WHERE query_kind = 'Insert' AND query LIKE '%sleepEachRow%' SYNC"
        house._access.owner.target.engine.execute(kill)  # A server goes on with it.
        assert (house.verify().ok, stale(house)) == (True, "")


def test_a_rollup_that_differs_is_not_read_and_an_estimate_clears_no_staleness(deploy, tmp_path):
    write_dataset(tmp_path, "d", DATASET + '\nmeasures.kinds = "uniq(n)"')
    estimate = "CREATE MATERIALIZED VIEW kinds ENGINE = AggregatingMergeTree ORDER BY tuple() AS SELECT uniqState(n) AS u FROM events"
    house = deploy(SCHEMA + estimate)
    house.insert("events", [{"at": "2026-03-01", "n": n} for n in range(500)])
    house._access.owner.target.engine.execute(
        f"INSERT INTO monthly VALUES {ROW}"
    )  # As another client of a server could.
    assert (house.verify().ok, answer(house, measures=["n"], grain="month")) == (False, (total(house), {"daily"}))
    house.sql("DELETE FROM events WHERE n = 7")
    assert [each.status for each in house.verify(["kinds"]).tables] == ["exact"]
    assert answer(house, measures=["kinds"]) == (499, {"events"})
    house.verify(repair=True)
    assert answer(house, measures=["kinds"]) == (499, {"kinds"})


def test_a_view_made_by_hand_over_stored_rows_is_not_read(deploy, tmp_path):
    write_dataset(tmp_path, "d", DATASET)
    house = deploy(SCHEMA.split(";")[0])
    house.insert("events", EVENTS)
    house.sql(";".join(SCHEMA.split(";")[1:3]))
    assert answer(house, grain="day") == (70, {"events"})


@pytest.mark.parametrize("emptying", ["TRUNCATE TABLE archive", "DELETE FROM archive WHERE 1", "DROP TABLE archive"])
def test_a_file_loads_again_once_its_rows_are_gone(deploy, emptying):
    house, data = deploy(bets_schema(), 'sources.bets.unique.key = "id"'), b"\n".join(lines(make_bets(30)))
    house.load("bets", io.BytesIO(data))
    house.sql("DELETE FROM archive WHERE id = 3")
    assert house.load("bets", io.BytesIO(data)).already_loaded
    house.sql(f"{emptying}; TRUNCATE hourly; TRUNCATE daily")
    house.apply()
    assert (house.load("bets", io.BytesIO(data)).stored, house.status().problems) == (30, ())
    assert house.sql("SELECT sum(n) FROM daily").rows == [(30,)]


def test_repair_keeps_history_and_datasets_refuse_what_it_could_not_settle(deploy, tmp_path):
    write_dataset(tmp_path, "d", DATASET)
    house = deploy(SCHEMA.replace("ORDER BY at;", "ORDER BY at TTL at + INTERVAL 7 DAY;"))
    today = datetime.now(UTC).date()
    house.insert("events", [{"at": today - timedelta(days=age), "n": age} for age in (2, 3, 20, 30)])
    house.sql("OPTIMIZE TABLE events FINAL; DELETE FROM events WHERE n = 2")
    with pytest.raises(rollhouse.UnanswerableError, match="daily is stale"):
        answer(house)
    house.verify(repair=True)
    assert (answer(house)[0], house.status().ok) == (53, True)
    house.sql("ALTER TABLE daily UPDATE n = 999 WHERE n = 20")
    assert (house.verify(["daily"]).ok, stale(house)) == (True, "daily monthly")
    house.verify(repair=True)
    assert (answer(house, to=today - timedelta(days=25))[0], answer(house, from_=today - timedelta(days=15))[0]) == (
        30,
        3,
    )
    with pytest.raises(rollhouse.UnanswerableError, match="a statement changed rows"):
        answer(house)


@pytest.mark.embedded
def test_a_stale_total_for_all_time_does_not_shorten_an_answer(deploy, tmp_path):
    write_dataset(tmp_path, "d", DATASET)
    overall = (
        "CREATE MATERIALIZED VIEW overall ENGINE = SummingMergeTree ORDER BY tuple() AS SELECT sum(n) AS n FROM events"
    )
    house, now = deploy(f"{SCHEMA.split(';')[0]} TTL at + INTERVAL 7 DAY; {overall}"), datetime.now(UTC)
    house.insert("events", [{"at": now, "n": n} for n in (1, 2, 3)])
    house.sql("DELETE FROM events WHERE n = 1")
    assert answer(house) == (5, {"events"})
    house.verify(repair=True)
    house.insert("events", [{"at": now - timedelta(days=30), "n": 4}])
    house.sql("OPTIMIZE TABLE events FINAL; DELETE FROM events WHERE n = 2")
    with pytest.raises(rollhouse.UnanswerableError, match="overall is stale"):
        answer(house)


@pytest.mark.embedded
def test_a_total_for_all_time_stays_stale_if_rows_have_expired(deploy, tmp_path):
    overall = (
        "CREATE MATERIALIZED VIEW overall ENGINE = SummingMergeTree ORDER BY tuple() AS SELECT count() AS n FROM events"
    )
    house = deploy(SCHEMA.replace("ORDER BY at;", "ORDER BY at TTL at + INTERVAL 7 DAY;") + overall)
    now = datetime.now(UTC)
    house.insert("events", [{"at": now, "n": n} for n in (1, 2, 3)])
    house.sql("DELETE FROM events WHERE n = 1")
    assert (house.verify(repair=True).ok, house.sql("SELECT sum(n) FROM overall").rows) == (True, [(2,)])
    house.insert("events", [{"at": now - timedelta(days=30), "n": 4}])
    house.sql("OPTIMIZE TABLE events FINAL; DELETE FROM events WHERE n = 2")
    with pytest.raises(rollhouse.ChangeRefusedError, match="overall stays stale"):
        house.verify(repair=True)
    assert (stale(house), house.sql("SELECT sum(n) FROM overall").rows) == ("overall", [(3,)])
    house.sql("TRUNCATE overall")
    assert (house.verify(repair=True).ok, stale(house)) == (True, "")


def test_a_rollup_with_nothing_to_compare_it_with_refuses_the_time_that_was_changed(deploy, tmp_path):
    write_dataset(tmp_path, "d", DATASET)
    house = deploy(SCHEMA.replace("MergeTree PARTITION BY toDate(at) ORDER BY at", "Null"))
    house.insert("events", [*EVENTS, {"at": "2026-05-01", "n": 5}])
    house.sql("DELETE FROM daily WHERE n = 30")
    assert (answer(house, from_="2026-04-01")[0], stale(house)) == (5, "daily monthly")
    assert (house.verify(repair=True).ok, stale(house)) == (True, "")
    assert [each.gaps[0].startswith("a statement changed rows from 2026-03-02") for each in house.status().tables] == [
        True
    ] * 2
    with pytest.raises(rollhouse.UnanswerableError):
        answer(house, grain="day")


def test_what_the_first_release_recorded_of_a_delete_counts(tmp_path):
    write_dataset(tmp_path, "d", DATASET)
    with rollhouse.open(write_project(tmp_path, SCHEMA)) as house:
        house.apply()
        house.insert("events", EVENTS)
        owner = house._access.owner
        owner.target.engine.execute("DELETE FROM events WHERE n = 20")
        owner.target.journal.commit([("rows removed", "default.events", True)])
        assert (stale(house), answer(house, grain="day")) == ("daily monthly", (50, {"events"}))
        house.verify(repair=True)
        assert (stale(house), answer(house, grain="day")) == ("", (50, {"daily"}))


@needs_clickhouse("25.8", "the lightweight UPDATE")
def test_a_lightweight_update_is_repaired(deploy):
    numbered = "ORDER BY at SETTINGS enable_block_number_column = 1, enable_block_offset_column = 1;"
    house = deploy(SCHEMA.replace("ORDER BY at;", numbered))
    house.insert("events", EVENTS)
    house.sql("UPDATE events SET n = 100 WHERE n = 20")
    assert (stale(house), house.verify(repair=True).repaired) == ("daily monthly", ("daily", "monthly"))
    assert house.sql("SELECT sum(n) FROM monthly").rows == [(150,)]


def test_an_insert_that_gets_past_unique_is_not_counted_twice(deploy, tmp_path):
    write_dataset(tmp_path, "d", DATASET)
    house = deploy(SCHEMA.replace("= MergeTree", "= ReplacingMergeTree"), 'sources.events.unique.key = "at"')
    house.insert("events", EVENTS)
    house.sql("INSERT INTO events VALUES ('2026-03-09', 1, '')")
    assert answer(house, grain="day") == (61, {"daily"})
    house.sql("INSERT INTO events VALUES ('2026-03-09', 1, '')")
    assert (stale(house), answer(house, grain="day")) == ("daily monthly", (61, {"events"}))


def test_one_of_two_rollups_that_is_emptied_is_not_read(deploy, tmp_path):
    write_dataset(tmp_path, "d", DATASET)
    hours = "CREATE MATERIALIZED VIEW hours ENGINE = SummingMergeTree ORDER BY h AS SELECT toStartOfHour(at) AS h, sum(n) AS n, count() AS rows FROM events GROUP BY h"
    house = deploy(SCHEMA.replace("MergeTree PARTITION BY toDate(at) ORDER BY at", "Null") + hours)
    house.insert("events", EVENTS)
    house.sql("TRUNCATE daily; TRUNCATE monthly")
    assert answer(house, grain="day")[0] == 70


@pytest.mark.parametrize(
    "statement",
    [
        "ALTER TABLE daily_view MODIFY QUERY SELECT toDate(at) AS day, sum(m * 2) AS n, count() AS rows FROM events GROUP BY day",
        "ALTER TABLE events MODIFY COLUMN m UInt64 ALIAS n * 2",
    ],
)
def test_history_does_not_pass_for_a_measure_that_was_changed_by_hand(deploy, tmp_path, statement):
    write_dataset(tmp_path, "d", DATASET.replace("sum(n)", "sum(m * 2)" if "QUERY" in statement else "sum(m)"))
    sql = SCHEMA.replace("ORDER BY at;", "ORDER BY at TTL at + INTERVAL 7 DAY;").replace(
        "sum(n) AS n, count", "sum(m) AS n, count"
    )
    house, today = deploy(sql.replace("format String", "m UInt64 ALIAS n")), datetime.now(UTC).date()
    house.insert("events", [{"at": today - timedelta(days=age), "n": age} for age in (2, 30)])
    house.sql(f"OPTIMIZE TABLE events FINAL; {statement}")
    assert (house.verify(repair=True).ok, answer(house, from_=today - timedelta(days=4))[0]) == (True, 4)
    with pytest.raises(rollhouse.UnanswerableError):
        answer(house)


def test_a_change_to_a_column_that_no_view_reads_leaves_nothing_stale(deploy):
    house = deploy(SCHEMA)
    house.insert("events", EVENTS)
    for command in ("UPDATE format = 'x' WHERE 1", "ADD COLUMN z UInt8", "MODIFY COLUMN z UInt16", "DROP COLUMN z"):
        house.sql(f"ALTER TABLE events {command}")
        assert (command, stale(house)) == (command, "")


def test_a_change_that_carries_deleted_rows_over_leaves_the_table_stale(deploy, tmp_path):
    house = deploy(SCHEMA)
    house.insert("events", EVENTS)
    house.sql("ALTER TABLE events DROP PARTITION '2026-03-01'")
    write_project(tmp_path, SCHEMA.replace("count()", "sum(1)"))
    house.apply()
    assert (stale(house), house.sql("SELECT sum(n) FROM daily").rows) == ("daily monthly", [(70,)])


def test_the_time_of_a_change_is_read_from_a_key_that_is_a_number(deploy, tmp_path):
    write_dataset(tmp_path, "d", DATASET)
    raw = SCHEMA.split(";")[0] + " TTL at + INTERVAL 7 DAY;"
    house = deploy(raw + "CREATE MATERIALIZED VIEW days ENGINE = SummingMergeTree ORDER BY day AS SELECT toYYYYMMDD(at) AS day, sum(n) AS n FROM events GROUP BY day")  # fmt: skip
    house.insert("events", [{"at": datetime.now(UTC) - timedelta(days=age), "n": age} for age in (2, 30)])
    house.sql("OPTIMIZE TABLE events FINAL; INSERT INTO days VALUES (toYYYYMMDD(today() - 2), 1000)")
    assert (house.verify(repair=True).repaired, answer(house)[0]) == (("days",), 32)


def test_a_table_may_have_the_name_of_a_type(deploy):
    house = deploy(SCHEMA.replace("daily ", "json "))
    house.sql("INSERT INTO json (day, n) VALUES (today(), 1)")
    assert stale(house) == "json monthly"


def test_rows_that_one_script_inserts_and_removes_leave_the_rollups_stale(deploy, tmp_path):
    write_dataset(tmp_path, "d", DATASET)
    house = deploy(SCHEMA)
    house.sql("INSERT INTO events VALUES ('2026-03-04', 5, ''); DELETE FROM events WHERE n = 5")
    assert (stale(house), answer(house, grain="day")[0]) == ("daily monthly", 0)
