"""SQL that rollups answer has the names, types and rows of the same SQL over the raw table."""

import io
import json
import math
import os
from contextlib import closing

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cli, write_project

import rollhouse

TIMES = {
    "UTC": "DateTime",
    "America/New_York": "DateTime64(3)",
    "Asia/Kolkata": "DateTime64(9, 'Europe/Berlin')",
}
TOTALS = """count() AS n, sum(amount) AS total, sum(tip) AS tips, uniqExactState(user) AS users,
    minSimpleState(ms) AS fastest, quantileExactState(ms) AS spread, sumState(ms) AS spent"""


def raw(time="DateTime", more="", ttl=""):
    return f"""CREATE TABLE events (at {time}, kind LowCardinality(String), country Nullable(String), user UInt32,
        amount Decimal(10, 2), tip Nullable(Int32), ms UInt16, url String {more}) ENGINE = MergeTree ORDER BY at {ttl};"""


def rollup(name, keys, totals="count() AS n, sum(amount) AS total", where=""):
    names = ", ".join(key.rpartition(" ")[2] for key in keys)
    return f"""CREATE MATERIALIZED VIEW {name} ENGINE = SummingMergeTree ORDER BY ({names}) SETTINGS allow_nullable_key = 1
        AS SELECT {", ".join(keys)}, {totals} FROM events {where} GROUP BY {names};"""


def fill(house, start="toDateTime('2026-02-20')", seconds=45 * 86400, rows=6000):
    house.sql(f"""INSERT INTO events (at, kind, country, user, amount, tip, ms, url)
        SELECT toDateTime64({start}, 9) + toIntervalNanosecond(if(number % 3, sipHash64(number) % ({seconds} * 1000000000),
               sipHash64(number) % intDiv({seconds}, 3600) * 3600000000000 - number % 2)),
               ['view', 'sale', 'refund'][number % 7 % 3 + 1], ['DE', 'JP', NULL, ''][number % 11 % 4 + 1], number % 97,
               toDecimal64(number % 1013, 2) / 100, if(number % 5, NULL, number % 9 - 4), number % 701, toString(number)
        FROM numbers({rows})""")


def run(house, query, **options):
    output = io.BytesIO()
    explanation = house.export_to(output, query, format="JSONCompactEachRowWithNamesAndTypes", **options)
    return [json.loads(line) for line in output.getvalue().splitlines()], explanation


def is_close(a, b):
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(is_close, a, b))
    return a == b or (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-9))


def answered(house, query):
    """Checks the result, and returns the explanation."""
    (expected, _), (found, explanation) = run(house, query), run(house, query, use_rollups=True, explain=True)
    if "ORDER BY" not in query:
        expected[2:], found[2:] = sorted(expected[2:], key=str), sorted(found[2:], key=str)
    assert is_close(found, expected), (query, explanation, found[:6], expected[:6])
    assert "failed" not in explanation, explanation
    return explanation


def used(house, query):
    explanation = answered(house, query)
    lines = explanation.splitlines() if "is answered from rollups" in explanation else []
    return {line.split(":")[0].strip() for line in lines if ": used" in line}


@pytest.fixture(scope="module", params=TIMES)
def house(request, tmp_path_factory):
    sales = "CREATE TABLE sales (day Date, n UInt64) ENGINE = SummingMergeTree ORDER BY day; CREATE MATERIALIZED VIEW sales_view TO sales AS SELECT toDate(at) AS day, count() AS n FROM events WHERE kind = 'sale' GROUP BY day;"
    totals = TOTALS.replace("sum(tip)", "sumState(tip)")
    sql = raw(TIMES[request.param]) + rollup("hourly", ["toStartOfHour(at) AS hour", "kind", "country"], totals)
    sql += rollup("daily", ["toDate(at) AS day", "kind", "country"], totals) + sales
    with closing(
        rollhouse.open(write_project(tmp_path_factory.mktemp("sql"), sql, f'timezone = "{request.param}"'))
    ) as house:
        house.apply()
        fill(house)
        yield house


RANGE = "at >= toDateTime(1772100000) AND at <= toDateTime(1774900000)"
FROM_ROLLUPS = [
    f'SELECT toStartOfInterval(toDateTime("at"), INTERVAL 1 day) AS time, count(*) FROM "default"."events" WHERE ( {RANGE} ) GROUP BY time ORDER BY time ASC LIMIT 10000',
    "SELECT toStartOfDay(toDateTime(`at`)) AS `at_5fc732`, `kind` AS `kind`, SUM(`amount`) AS `SUM(amount)` FROM `default`.`events` WHERE `at` >= toDateTime('2026-03-01 00:00:00') AND `kind` IN ('sale', 'view') GROUP BY toStartOfDay(toDateTime(`at`)), `kind` ORDER BY `SUM(amount)` DESC, 1, 2 LIMIT 50",
    "SELECT date_trunc('month', e.at), count(DISTINCT user), sum(amount) / count(), avg(ms) FROM events AS e WHERE e.at BETWEEN '2026-02-25 10:30:00' AND '2026-04-01 00:00:00' GROUP BY 1 HAVING count() > 3 ORDER BY 1",
    "WITH toDate(at) AS d, 5 AS least SELECT d, count() AS n, sum(n) OVER (ORDER BY d), least FROM events GROUP BY d HAVING n > least ORDER BY d",
    "WITH by_kind AS (SELECT kind, count() FROM events GROUP BY ALL) SELECT kind, `count()` / (SELECT count() FROM events) AS share FROM by_kind",
    "WITH 'DE' AS c SELECT 'a' AS part, count() FROM events WHERE country = c UNION ALL SELECT url, count() FROM events WHERE url = '7' GROUP BY url UNION ALL SELECT kind, uniqExact(user) FROM events WHERE country != c GROUP BY kind",
    "SELECT DISTINCT country FROM events",
    "SELECT min(ms), avg(amount), sum(tip), quantileExact(0.9)(ms), count() FROM events WHERE kind = 'none'",
    "SELECT kind, sumIf(amount, country = 'DE'), count() FILTER (WHERE toDayOfWeek(at) = 1) FROM events WHERE at > now() - INTERVAL 20 YEAR GROUP BY kind",
    "SELECT toDate(at) AS d, count() FROM events WHERE kind IN ('sale') AND toDate(at) = '2026-03-08' GROUP BY d ORDER BY d WITH FILL TO toDate('2026-03-11')",
    "SELECT upper(kind) AS kind, arrayMap(x -> x * count(), [1, 2]) AS twice FROM events GROUP BY kind ORDER BY kind LIMIT 1 BY length(kind)",
    "SELECT count() FROM events WHERE at <= toDateTime64('2026-03-09 23:59:59.999999', 6) AND at > toDateTime64('2026-03-02 00:00:00', 9)",
]
AS_WRITTEN = {
    "SELECT url, count() FROM events GROUP BY url": "it lacks url, for GROUP BY",
    "SELECT toStartOfInterval(at, INTERVAL 604860 second) AS t, count() FROM events GROUP BY t": "do not fit",
    "SELECT kind, count() FROM events GROUP BY ROLLUP(kind)": "WITH ROLLUP",
    "SELECT count() > 0 FROM events WHERE rand() % 2 = 0": "it calls rand",
    "SELECT count() FROM events ARRAY JOIN [1, 2] AS x": "ARRAY JOIN",
    "SELECT uniqExact(*) FROM events": "pattern",
    "SELECT count() FROM events WHERE kind IN (SELECT 'sale')": "subquery",
    "SELECT toDate(at) AS d, count() FROM events GROUP BY d SETTINGS session_timezone = 'Asia/Tokyo'": "session_timezone",
    "WITH events AS (SELECT 1 AS amount) SELECT count() FROM events": "no whole table",
    "SELECT finalizeAggregation(uniqExactState(user)) FROM events": "uniqExactState",
}


def test_what_tools_write_is_answered_from_rollups(house):
    assert [query for query in FROM_ROLLUPS if not used(house, query) - {"events"}] == []
    assert used(house, FROM_ROLLUPS[0]) == {"daily", "hourly", "events"}
    assert used(house, FROM_ROLLUPS[9]) == {"sales"}
    for query, reason in AS_WRITTEN.items():
        assert "is answered" not in (explanation := answered(house, query))
        assert reason in explanation


KEYS = [
    *("kind", "country", "events.kind", "ifNull(country, kind)", "toDate(at)", "toMonday(toDateTime(at))", "toHour(at)"),
    *("toStartOfHour(at)", "toString(toStartOfDay(at))", "toYYYYMM(at)", "toDate(at, 'Asia/Tokyo')", "DATE_TRUNC('week', at)"),
    *(f"toStartOfInterval(at, INTERVAL {size})" for size in ("3600 second", "86400 second", "90 minute", "6 hour", "2 day")),
    *("intDiv(toUInt32(at), 7200) * 7200 * 1000", "toStartOfDay(at, 'UTC')", "toStartOfWeek(at, 1)", "user % 3"),
]  # fmt: skip
MEASURES = [
    *("count()", "COUNT(*)", "sum(amount)", "sum(tip)", "avg(ms)", "count(DISTINCT user)", "min(ms)", "max(kind)", "sum(1)"),
    *("quantileExact(0.25)(ms)", "sum(ms) / count()", "countIf(kind = 'sale')", "sum(if(country = 'DE', amount, 0))"),
    *("uniqExact(country)", "uniqExactIf(user, kind != 'view')", "minIf(ms, country IS NULL)", "count(country)"),
]  # fmt: skip
FILTERS = [
    "kind = 'sale'",
    "country != 'DE'",
    "kind IN ('sale') OR country = ''",
    "1 = 1",
    "toHour(at) < 9",
    "NOT (kind LIKE 'v%')",
]
SECONDS = st.integers(1771400000 // 1800, 1775600000 // 1800).flatmap(
    lambda n: st.sampled_from([n * 1800, n * 1800 - 1, n // 48 * 86400])
)
BOUNDS = st.builds(
    lambda form, op, second: form.format(op, second),
    st.sampled_from(["at {} toDateTime({})", "toDateTime({1}) {0} at", "toDate(at) {} toDate({})", "toUnixTimestamp(at) {} {}", "at {} toDate({})", "toDateTime(at) {} {}", "at {} fromUnixTimestamp64Milli({}500)", "toStartOfHour(at) {} toDateTime({})"]),
    st.sampled_from(["<", "<=", ">", ">=", ">=", "="]),
    SECONDS,
)  # fmt: skip


@st.composite
def queries(draw):
    keys = draw(st.lists(st.sampled_from(KEYS), max_size=2, unique=True))
    measures = draw(st.lists(st.sampled_from(MEASURES), min_size=not keys, max_size=3))
    where = draw(st.lists(st.sampled_from(FILTERS), max_size=1)) + draw(st.lists(BOUNDS, max_size=2))
    style = draw(st.sampled_from(["alias", "position", "again"]))
    groups = [{"alias": f"k{n}", "position": str(n), "again": key}[style] for n, key in enumerate(keys, 1)]
    results = [key + f" AS k{n}" * (style == "alias") for n, key in enumerate(keys, 1)] + measures
    query = f"SELECT {', '.join(results)} FROM events" + f" WHERE ({') AND ('.join(where)})" * bool(where)
    query += f" GROUP BY {', '.join(groups)}" * bool(keys) + draw(st.sampled_from(["", " HAVING count() > 2"]))
    query += f" ORDER BY {' DESC, '.join(groups)} LIMIT 40" * bool(keys)
    return f"SELECT * FROM ({query})" if draw(st.booleans()) else query


def test_generated_queries_give_the_same(house):
    routed = []

    @settings(max_examples=int(os.environ.get("SQL_EXAMPLES", 40)))
    @given(queries())
    def check(query):
        routed.append(bool(used(house, query) - {"events"}))

    check()
    assert sum(routed) > len(routed) / 3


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
        house._access.owner.target.engine.execute(
            "ALTER TABLE default.events DROP PARTITION 202602"
        )  # As a server's cron job would.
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
