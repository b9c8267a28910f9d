"""SQL reads a rollup only for what it is known to hold, and slow SQL leads to suggestions."""

import json

import httpx
import pytest
from raw_events import RANGE, answered, fill, raw, rollup, used
from support import cli, write_project

import rollhouse

COUNTS = "SELECT toDate(at) AS d, count(), sum(amount) FROM events GROUP BY d"


@pytest.mark.both
def test_a_rollup_is_not_used_for_what_the_raw_table_lacks_or_it_lacks(deploy):
    house = deploy(
        raw(ttl="TTL at + INTERVAL 10 DAY") + rollup("daily", ["toDate(at) AS day"]) + rollup("ever", ["kind"])
    )
    fill(house, "now() - INTERVAL 30 DAY", 30 * 86400, 500)
    house.sql("OPTIMIZE TABLE events FINAL")
    assert used(house, COUNTS) == {"daily", "events"}
    assert used(house, "SELECT kind, count() FROM events GROUP BY kind") == set()
    house.pause("daily")
    fill(house, "now() - INTERVAL 3 DAY", 86400, 50)
    assert "paused" in answered(house, COUNTS)
    house.resume("daily")
    house.sql("ALTER TABLE events DELETE WHERE kind = 'sale' SETTINGS mutations_sync = 1")
    assert "stale" in answered(house, COUNTS)


def test_a_rollup_that_was_adopted_answers_only_once_it_is_verified(deploy, tmp_path):
    table = raw().replace("ORDER BY", "PARTITION BY toYYYYMM(at) ORDER BY")
    daily = "CREATE TABLE daily (day Date, n UInt64, total Decimal(38, 2)) ENGINE = SummingMergeTree ORDER BY day; CREATE MATERIALIZED VIEW v TO daily AS SELECT toDate(at) AS day, count() AS n, sum(amount) AS total FROM events GROUP BY day;"
    with rollhouse.open(write_project(tmp_path, table + daily)) as house:
        house.sql(table + daily)
        fill(house, rows=500)
        assert "not filled by Rollhouse" in answered(house, COUNTS)
        house.apply()
        assert used(house, COUNTS) == set()
        assert house.verify().ok
        assert used(house, COUNTS) == {"daily"}
        # As a cron job on a server would, behind Rollhouse's back.
        house._access.owner.target.engine.execute("ALTER TABLE default.events DROP PARTITION 202602")
    with rollhouse.open(tmp_path) as house:
        assert used(house, COUNTS) == {"daily", "events"}


def test_rollups_by_date_and_hour_or_by_a_default_date(deploy, tmp_path):
    by_hour = rollup("by_hour", ["toDate(at) AS day", "toHour(at) AS hour"])
    house = deploy(raw(more=", date Date DEFAULT toDate(at)") + by_hour + rollup("by_date", ["date", "kind"]))
    (tmp_path / "datasets").mkdir()
    (tmp_path / "datasets" / "d.toml").write_text(
        'table = "events"\ntime = "at"\ndimensions.kind = "kind"\nmeasures.n = "count()"'
    )
    fill(house, rows=2000)
    hours = f"SELECT toStartOfInterval(at, INTERVAL 7200 second) AS t, count() FROM events WHERE {RANGE} GROUP BY t"
    kinds = (
        f"SELECT toMonday(at) AS t, kind, count() FROM events WHERE {RANGE} AND date > '2026-01-01' GROUP BY t, kind"
    )
    assert (used(house, hours), used(house, kinds)) == ({"by_hour", "events"}, {"by_date", "events"})
    assert [each.table for each in house.query("d", grain="hour").read] == ["by_hour"]
    assert [each.table for each in house.query("d", grain="day", dimensions=["kind"]).read] == ["by_date"]
    house.insert("events", [{"at": "2026-03-10 10:00:00", "date": "2026-03-20", "kind": "sale"}])
    assert used(house, kinds) == set()
    assert [each.table for each in house.query("d", grain="day", dimensions=["kind"]).read] == ["events"]
    assert used(house, "SELECT date, count() FROM events WHERE date >= '2026-03-05' GROUP BY date") == {"by_date"}


def test_a_row_whose_bucket_has_wrapped_around_is_not_counted_in_another_year(deploy, tmp_path):
    house = deploy(raw("DateTime64(3)") + rollup("daily", ["toDate(at) AS day"]))
    (tmp_path / "datasets").mkdir()
    (tmp_path / "datasets" / "d.toml").write_text('table = "events"\ntime = "at"\nmeasures.n = "count()"')
    house.insert("events", [{"at": at} for at in ("2026-03-01 10:00:00", "2205-08-08 10:00:00", "1960-01-01 00:00:00")])
    assert house.query("d", from_="1970-01-01", to="2100-01-01").rows == [(1,)]
    assert used(house, "SELECT count() FROM events WHERE at >= '1970-01-01' AND at < '2100-01-01'") == set()


@pytest.mark.embedded
def test_it_is_the_default_on_clickhouses_port_and_a_flag_of_the_command(serve, tmp_path):
    run, house = serve(raw() + rollup("daily", ["toDate(at) AS day", "kind"]), options=["--clickhouse-port", "0"])
    fill(house)
    query = "SELECT kind, count(), {n:UInt8} FROM events WHERE at >= {from:DateTime} AND kind IN {kinds:Array(String)} GROUP BY kind ORDER BY kind"
    values = {
        "param_n": 3,
        "param_from": "2026-03-01 00:00:00",
        "param_kinds": "['sale','view']",
        "default_format": "TSVWithNamesAndTypes",
    }
    sent = [(query, values), (query + " SETTINGS use_rollups = 0", values), (query, values | {"use_rollups": 0})]
    replies = [httpx.post(run.clickhouse_url, content=text, params=params, trust_env=False) for text, params in sent]
    assert len({each.raise_for_status().text for each in replies}) == 1
    assert [int(json.loads(each.headers["X-ClickHouse-Summary"])["read_rows"]) < 500 for each in replies] == [
        True,
        False,
        False,
    ]
    done = cli(tmp_path, "sql", "SELECT count() FROM events", "--use-rollups", "--explain", "-f", "TSV")
    assert (done.stdout, done.stderr.splitlines()[:2]) == (
        "6000\n",
        ["a SELECT from events is answered from rollups", "  daily: used"],
    )


def test_suggest_writes_rollups_for_slow_queries_and_keeps_no_literal(deploy, tmp_path, monkeypatch):
    monkeypatch.setattr("rollhouse.query.usage.SLOW_SECONDS", 1e-6)
    sql = raw() + rollup("unread", ["ms"]) + rollup("read_directly", ["user"])
    house = deploy(sql)
    fill(house, seconds=3 * 86400)
    asked = [
        f"SELECT toStartOfHour(at) AS t, sum(amount), countIf(kind = 'sale') FROM events WHERE {RANGE} GROUP BY t",
        "SELECT toDate(at) AS d, max(ms) FROM events WHERE kind = 'a secret' GROUP BY d",
    ]
    for query in [*asked, "SELECT url, count() FROM events GROUP BY url", "SELECT * FROM read_directly"]:
        house.sql(query)
    suggested = house.suggest()
    assert suggested.count("CREATE TABLE") == 1
    assert "Estimated size: 21" in suggested.replace("\n-- ", " ")
    assert suggested.endswith(": unread.\n")
    assert not any(b"a secret" in path.read_bytes() for path in tmp_path.glob(".rollhouse/journal*"))
    write_project(tmp_path, sql + suggested)
    house.apply()
    assert all("events_rollup_1_by_hour" in used(house, query.replace("1772100000", "1771600000")) for query in asked)
    assert "CREATE" not in house.suggest()
