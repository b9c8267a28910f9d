"""SQL that rollups answer has the names, types and rows of the same SQL over the raw table."""

import os
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from raw_events import RANGE, answered, fill, raw, rollup, used
from support import write_project

import rollhouse

TIMES = {
    "UTC": "DateTime",
    "America/New_York": "DateTime64(3)",
    "Asia/Kolkata": "DateTime64(9, 'Europe/Berlin')",
}
TOTALS = """count() AS n, sum(amount) AS total, sum(tip) AS tips, uniqExactState(user) AS users,
    minSimpleState(ms) AS fastest, quantileExactState(ms) AS spread, sumState(ms) AS spent"""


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
    "WITH 5 AS ms SELECT 0 UNION ALL SELECT sum(ms) FROM events": "defined outside",
    "WITH 1 AS x, x + 1 AS y SELECT * FROM (SELECT 5 AS x, count() * y FROM events)": "defined outside",
    "SELECT * FROM view(SELECT count() FROM events)": "no SELECT",
    "SELECT count() AS ___total1, sum(amount) FROM events": "starts like",
    "SELECT url, count() FROM events GROUP BY url": "it lacks url, for GROUP BY",
    "SELECT toStartOfInterval(at, INTERVAL 604860 second) AS t, count() FROM events GROUP BY t": "do not fit",
    "SELECT kind, count() FROM events GROUP BY ROLLUP(kind)": "WITH ROLLUP",
    "SELECT count() > 0 FROM events WHERE rand() % 2 = 0": "it calls rand",
    "SELECT count() FROM events ARRAY JOIN [1, 2] AS x": "ARRAY JOIN",
    "SELECT uniqExact(*) FROM events": "`*`",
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
