"""Dashboard queries through a dataset, beside SQL on the raw table and hand-written SQL on the rollups."""

import itertools
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import rollhouse
from benchmarks.harness import apart, deploy
from benchmarks.workload import COLUMNS, make_events
from rollhouse import result

_RAW = f"CREATE TABLE events ({COLUMNS}) ENGINE = MergeTree PARTITION BY toYYYYMM(event_time) ORDER BY event_time;"
_FILL = """INSERT INTO events SELECT toDateTime('2026-06-01') + intDiv(number * 7776000, {0}), rand(1) % 500000,
    ['page_view', 'page_view', 'click', 'purchase'][rand(6) % 4 + 1] AS type, '/product/' || toString(rand(2) % 5000),
    rand(3) % 10000, ['US', 'US', 'DE', 'FR', 'BR', 'JP', 'IN', 'GB'][rand(4) % 8 + 1],
    toDecimal64(if(type = 'purchase', rand(5) % 30000, 0), 2) / 100 FROM numbers({0})"""
_DATASET = """
table = "events"
time = "event_time"
[dimensions]
country = "country"
type = "event_type"
[measures]
events = "count()"
revenue = "sum(revenue)"
average_order = "sum(revenue) / countIf(event_type = 'purchase')"
users = "uniqCombined(12)(user_id)"
"""
_RAGGED = "event_time >= '2026-06-03 09:20:00' AND event_time < '2026-08-27 17:45:00'"
_MONTH = "{0} >= '2026-07-30' AND {0} < '2026-08-29'"
# For each: the request, the SQL on the raw table, and the SQL on the rollups.
_QUERIES = {
    "revenue by day, 90 days": (
        {"measures": ["events", "revenue"], "grain": "day"},
        "SELECT toDate(event_time) AS t, count(), sum(revenue) FROM events GROUP BY t ORDER BY t",
        "SELECT day, sum(events), sum(revenue_sum) FROM web_by_day GROUP BY day ORDER BY day",
    ),
    "countries by average order, 90 days": (
        {"measures": ["revenue", "average_order"], "dimensions": ["country"], "order": ["-average_order", "country"]},
        "SELECT country, sum(revenue) AS r, r / countIf(event_type = 'purchase') AS a FROM events "
        "GROUP BY country ORDER BY a DESC, country",
        "SELECT country, sum(revenue_sum) AS r, r / sum(average_order_count) AS a FROM web_by_day "
        "GROUP BY country ORDER BY a DESC, country",
    ),
    "users by week and country, 90 days": (
        {"measures": ["users"], "dimensions": ["country"], "grain": "week"},
        "SELECT toMonday(event_time) AS t, country, uniqCombined(12)(user_id) FROM events GROUP BY ALL ORDER BY 1, 2",
        "SELECT toMonday(day) AS t, country, uniqCombinedMerge(12)(users) FROM web_by_day GROUP BY ALL ORDER BY 1, 2",
    ),
    "one country by day in New York, 90 days": (
        {"measures": ["revenue"], "grain": "day", "timezone": "America/New_York", "filters": [("country", "=", "US")]},
        "SELECT toDate(event_time, 'America/New_York') AS t, sum(revenue) FROM events WHERE country = 'US' "
        "GROUP BY t ORDER BY t",
        "SELECT toDate(hour, 'America/New_York') AS t, sum(revenue_sum) FROM web_by_hour WHERE country = 'US' "
        "GROUP BY t ORDER BY t",
    ),
    "revenue by day and type, 30 days": (
        {"measures": ["revenue"], "dimensions": ["type"], "grain": "day", "from_": "2026-07-30", "to": "2026-08-29"},
        f"SELECT toDate(event_time), event_type, sum(revenue) FROM events WHERE {_MONTH.format('event_time')} "
        "GROUP BY ALL ORDER BY 1, 2",
        f"SELECT day, event_type, sum(revenue_sum) FROM web_by_day WHERE {_MONTH.format('day')} "
        "GROUP BY ALL ORDER BY 1, 2",
    ),
    "users and revenue, a ragged 85 days": (
        {"measures": ["users", "revenue"], "from_": "2026-06-03 09:20", "to": "2026-08-27 17:45"},
        f"SELECT uniqCombined(12)(user_id), sum(revenue) FROM events WHERE {_RAGGED}",
        "SELECT uniqCombinedMerge(12)(u), sum(r) FROM ("
        "SELECT users AS u, revenue_sum AS r FROM web_by_day WHERE day >= '2026-06-04' AND day < '2026-08-27' "
        "UNION ALL SELECT uniqCombinedState(12)(user_id), sum(revenue) FROM events "
        f"WHERE {_RAGGED} AND (event_time < '2026-06-04' OR event_time >= '2026-08-27'))",
    ),
}


def run(count, runs):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "more.jsonl").write_bytes(b"\n".join(make_events(count)[0]))
        found, busy, rate = apart(_measure, Path(folder), count * 20, runs * 7)
    print(f"\nDataset queries: {count * 20:,} events; milliseconds, median of {runs * 7}")
    print(f"  {'':42}   first dataset     raw by hand  raw / dataset  dataset / by hand")
    for name, (first, routed, raw, hand) in found.items():
        times = " ".join(f"{1000 * each:7.1f}" for each in (first, routed, raw, hand))
        print(f"  {name:42} {times} {raw / routed:13.1f}x {routed / hand:17.2f}x")
    median, p99 = (1000 * statistics.quantiles(busy, n=100)[n] for n in (49, 98))
    print(f"  {len(busy)} of these during a load of {rate:,.0f} events/s: median {median:.1f}, p99 {p99:.1f}")


@contextmanager
def filled(folder, count):
    """A warehouse with so many events over 90 days, and the rollups that `suggest` prints for them."""
    (folder / "datasets").mkdir()
    (folder / "datasets" / "web.toml").write_text(_DATASET)
    deploy(folder, _RAW)
    with rollhouse.open(folder) as house:
        deploy(folder, _RAW + house.suggest("web", dimensions=["country", "type"], grains=["hour", "day"]))
        house.sql(_FILL.format(count))
        house.sql("; ".join(f"OPTIMIZE TABLE {name} FINAL" for name in ("events", "web_by_hour", "web_by_day")))
        yield house


def _measure(folder, count, runs):
    with filled(folder, count) as house:
        # `sql` opens a connection for each statement, which would count against it.
        engine = house._access.owner.target.engine

        def direct(sql):
            return result.read_result(engine.output(sql, result.FORMAT, {}, result.SETTINGS))

        found = {}
        for name, (request, raw, hand) in _QUERIES.items():
            contenders = [(house.query, ["web"], request), (direct, [raw], {}), (direct, [hand], {})]
            seconds = [[], [], []]
            for _ in range(runs + 1):
                answers = []
                for times, (function, args, keywords) in zip(seconds, contenders, strict=True):
                    started = time.perf_counter()
                    rows = function(*args, **keywords).rows
                    times.append(time.perf_counter() - started)
                    answers.append([row["grain" in request :] for row in rows])
                if not answers[0] == answers[1] == answers[2]:
                    raise SystemExit(f"the answers to {name!r} differ")
            found[name] = seconds[0][0], *(statistics.median(times[1:]) for times in seconds)
        busy, rate = _during_intake(house, folder / "more.jsonl", runs // 3)
        for name, (request, raw, _) in _QUERIES.items():
            answers = [house.query("web", **request).rows, direct(raw).rows]
            if len({tuple(row["grain" in request :] for row in rows) for rows in answers}) > 1:
                raise SystemExit(f"after the load, the answers to {name!r} differ")
        return found, busy, rate


def _during_intake(house, path, loads):
    """The seconds of each query that one client asks in turn, and the events a second meanwhile."""
    seconds, began = [], time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(lambda: sum(house.load("events", path, again=True).stored for _ in range(loads)))
        for request, _, _ in itertools.takewhile(lambda _: not loading.done(), itertools.cycle(_QUERIES.values())):
            started = time.perf_counter()
            house.query("web", **request)
            seconds.append(time.perf_counter() - started)
    return seconds, loading.result() / (time.perf_counter() - began)
