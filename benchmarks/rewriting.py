"""SQL as Grafana and Superset write it, answered from rollups and as written; and what the rewriting itself costs."""

import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.datasets import filled
from benchmarks.harness import apart
from rollhouse.query.client_sql.statements import Options

_GRAFANA = '( "event_time" >= toDateTime({start}) AND "event_time" <= toDateTime({end}) )'
_SUPERSET = "`event_time` >= toDateTime('{first}') AND `event_time` < toDateTime('{last}')"
_QUERIES = {
    "Grafana: events by hour": 'SELECT toStartOfInterval(toDateTime("event_time"), INTERVAL 3600 second) AS time, '
    f'count() FROM "default"."events" WHERE {_GRAFANA} GROUP BY time ORDER BY time ASC',
    "Grafana: revenue by day and country": 'SELECT toStartOfInterval(toDateTime("event_time"), INTERVAL 86400 second) '
    f'AS time, country, sum(revenue) FROM "default"."events" WHERE {_GRAFANA} GROUP BY country, time ORDER BY 1, 2',
    "Grafana: one country by 6 hours": "SELECT (intDiv(toUInt32(event_time), 21600) * 21600) * 1000 AS t, sum(revenue) "
    f"FROM default.events WHERE {_GRAFANA} AND country IN ('DE') GROUP BY t ORDER BY t",
    "Grafana: a figure": f"SELECT uniqCombined(12)(user_id), sum(revenue) / count() FROM events WHERE {_GRAFANA}",
    "Grafana: a variable's values": "SELECT DISTINCT country FROM events ORDER BY country",
    "Superset: revenue by day": "SELECT toStartOfDay(toDateTime(`event_time`)) AS `event_time_5fc732`, "
    "SUM(`revenue`) AS "
    f"`SUM(revenue)_ad3e0c` FROM `default`.`events` WHERE {_SUPERSET} GROUP BY toStartOfDay(toDateTime(`event_time`)) "
    "ORDER BY 1 LIMIT 10000",
    "Superset: users by week": "SELECT toMonday(toDateTime(`event_time`)) AS `event_time_5fc732`, "
    f"uniqCombined(12)(user_id) AS `users` FROM `default`.`events` WHERE {_SUPERSET} "
    "GROUP BY toMonday(toDateTime(`event_time`)) ORDER BY 1 LIMIT 10000",
    "Superset: a pie": "SELECT `country` AS `country_e909c2`, COUNT(*) AS `count_e2942a` FROM `default`.`events` "
    f"WHERE {_SUPERSET} GROUP BY `country` ORDER BY `count_e2942a` DESC, 1 LIMIT 100",
    "Superset: a pivot by month": "SELECT toStartOfMonth(toDateTime(`event_time`)) AS `m`, `event_type` AS `t`, "
    "AVG(`revenue`) > 1 AS `a` FROM `default`.`events` GROUP BY toStartOfMonth(toDateTime(`event_time`)), `event_type` "
    "HAVING COUNT(*) > 10 ORDER BY 1, 2 LIMIT 10000",
    "Superset: a big number": "SELECT SUM(`revenue`) AS `SUM(revenue)_ad3e0c` FROM `default`.`events` "
    f"WHERE {_SUPERSET} AND `event_type` IN ('purchase') LIMIT 50000",
}
_LEFT_ALONE = f"SELECT url, count() AS n FROM events WHERE {_GRAFANA} GROUP BY url ORDER BY n DESC, url LIMIT 10"


def run(count, runs):
    with tempfile.TemporaryDirectory() as folder:
        found, alone = apart(_measure, Path(folder), count * 20, runs * 7)
    print(f"\nSQL from rollups: {count * 20:,} events, with a new range each time; milliseconds, median of {runs * 7}")
    print(f"  {'':38} as written  rewritten  of that, rewriting  the first time  as written / rewritten")
    for name, (written, rewritten, rewriting, first) in found.items():
        print(
            f"  {name:38} {written:10.1f} {rewritten:10.1f} {rewriting:19.1f} {first:15.1f} "
            f"{written / rewritten:22.1f}x"
        )
    print(f"  the median ratio: {statistics.median(each[0] / each[1] for each in found.values()):.1f}x")
    print(f"  deciding to leave a query alone: {alone:.2f}")


def _with_range(sql, n):
    """Grafana's range moves by seconds, and Superset's here by days."""
    first, last = f"2026-06-{n % 9 + 1:02} 00:00:00", f"2026-08-{n % 28 + 2:02} 00:00:00"
    return sql.format(start=1780478400 + 37 * n, end=1787852700 + 37 * n, first=first, last=last)


def _measure(folder, count, runs):
    with filled(folder, count) as house:
        owner = house._access.owner

        def timed(sql, use_rollups):
            """As on the port. Gives the milliseconds in all and before the query starts, and its rows."""
            reading = owner.client_sql.query(sql, Options()).reading
            started = time.perf_counter()
            with closing(owner.selects.start(reading, use_rollups=use_rollups)) as output:
                ready, data = time.perf_counter(), output.read()
            return 1000 * (time.perf_counter() - started), 1000 * (ready - started), data

        found = {}
        for number, (name, sql) in enumerate(_QUERIES.items()):
            ranges = range(number * (runs + 1), (number + 1) * (runs + 1))
            pairs = [[timed(_with_range(sql, n), each) for each in (False, True)] for n in ranges]
            if any(written[2] != rewritten[2] for written, rewritten in pairs):
                raise SystemExit(f"the answers to {name!r} differ")
            samples = [(written[0], rewritten[0], rewritten[1] - written[1]) for written, rewritten in pairs]
            found[name] = *map(statistics.median, zip(*samples[1:], strict=True)), samples[0][2]
        pairs = [[timed(_with_range(_LEFT_ALONE, n), each)[1] for each in (False, True)] for n in range(runs)]
        return found, statistics.median(rewritten - written for written, rewritten in pairs)
