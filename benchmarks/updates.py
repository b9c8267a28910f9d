"""A rollup over rows that change: against the same events appended, and against a view that refreshes."""

import base64
import json
import random
import statistics
import threading
import time
from decimal import Decimal
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import rollhouse
from benchmarks import kafka
from benchmarks.harness import apart, deploy, first_row, race

_COLUMNS = (
    "id UInt64, status LowCardinality(String), amount Decimal(12, 2), placed Date, _version UInt64, _deleted UInt8"
)
_TABLES = (
    f"CREATE TABLE orders ({_COLUMNS})"
    + """
ENGINE = {engine} ORDER BY id;
CREATE TABLE by_status (status String, n Int64, revenue Decimal(38, 2), _version UInt8, _deleted UInt8)
ENGINE = {rollup} ORDER BY status;
CREATE MATERIALIZED VIEW v {refresh} TO by_status AS
SELECT status, count() AS n, sum(amount) AS revenue FROM orders {final} GROUP BY status
"""
)
_REPLACING, _SUMMING = "ReplacingMergeTree(_version, _deleted)", "SummingMergeTree((n, revenue))"
_APPENDED = _TABLES.format(engine="MergeTree", rollup=_SUMMING, refresh="", final="")
_FOLLOWED = _TABLES.format(engine=_REPLACING, rollup=_SUMMING, refresh="", final="FINAL")
_RECOMPUTED = _TABLES.format(engine=_REPLACING, rollup=_REPLACING, refresh="", final="FINAL")
_REFRESHED = _TABLES.format(engine=_REPLACING, rollup="MergeTree", refresh="REFRESH EVERY 1 SECOND", final="FINAL")
_DEBEZIUM = '[sources.orders]\nenvelope = "debezium"\nencodings = { amount = "decimal(2)" }'
_TOTALS = "SELECT sum(n), sum(revenue) FROM by_status FINAL"
_STATUSES = ["new", "paid", "shipped", "refunded"]
_BATCH, _EVERY, _SECONDS = 100, 0.1, 10


def run(count, runs):
    for rows in (count, 10 * count):
        _throughput(rows, count, runs)
        _staleness(rows, runs)


def _updates(rows, count, first=1):
    chance = random.Random(first)
    for version in range(first, first + count):
        values = {"status": chance.choice(_STATUSES), "amount": chance.randrange(10_000) / 100, "placed": "2026-03-01"}
        yield {"id": chance.randrange(1, rows), **values, "_version": version, "_deleted": 0}


def _as_change_event(row):
    cents = base64.b64encode(round(row["amount"] * 100).to_bytes(2)).decode()
    after = {"id": row["id"], "status": row["status"], "amount": cents, "placed": 20513}
    return {"before": None, "after": after, "source": {"lsn": row["_version"]}, "op": "u"}


def _throughput(rows, count, runs):
    updates = list(_updates(rows, count))
    cents = [(each["id"], round(each["amount"] * 100)) for each in updates]
    appended = rows + count, Decimal(100 * rows + sum(each for _, each in cents)) / 100
    replaced = rows, Decimal(100 * rows + sum(each - 100 for each in dict(cents).values())) / 100
    lines = [json.dumps(each) for each in updates]
    title = f"updates: {count:,} events for random keys of {rows:,} rows"
    with kafka.topic(lines) as brokers:
        contenders = {
            "appended, with an ordinary view": (appended, partial(_drain, _APPENDED, rows, brokers, count)),
            "as updates, with FINAL": (replaced, partial(_drain, _FOLLOWED, rows, brokers, count)),
        }
        race(f"{title}, from Kafka", runs, contenders, events=count)
    with TemporaryDirectory() as folder:
        (plain := Path(folder, "rows.jsonl")).write_text("\n".join(lines))
        (changes := Path(folder, "changes.jsonl")).write_text(
            "\n".join(json.dumps(_as_change_event(each)) for each in updates)
        )
        contenders = {
            "appended, with an ordinary view": (appended, partial(apart, _load, _APPENDED, "", rows, plain)),
            "as updates, with FINAL": (replaced, partial(apart, _load, _FOLLOWED, "", rows, plain)),
            "as updates, each changed group computed anew": (
                replaced,
                partial(apart, _load, _RECOMPUTED, "", rows, plain),
            ),
            "as Debezium's events, with FINAL": (replaced, partial(apart, _load, _FOLLOWED, _DEBEZIUM, rows, changes)),
        }
        race(f"{title}, from a file", runs, contenders, events=count)


def _drain(sql, rows, brokers, count, folder):
    engine = f"Kafka('{brokers}', 'events', '{folder.name}', 'JSONEachRow')"
    view = "CREATE MATERIALIZED VIEW q TO orders AS SELECT * FROM queue"
    apart(_prepare, folder, f"{sql}; CREATE TABLE queue ({_COLUMNS}) ENGINE = {engine}; {view}", rows)
    return kafka.drain(folder, count), apart(first_row, folder, _TOTALS)


def _prepare(folder, sql, rows):
    _filled(folder, sql, rows).close()


def _filled(folder, sql, rows):
    deploy(folder, sql)
    house = rollhouse.open(folder)
    house.sql(f"INSERT INTO orders SELECT number, 'new', 1, '2026-03-01', 0, 0 FROM numbers({rows})")
    house.sql("OPTIMIZE TABLE orders FINAL")
    return house


def _load(sql, toml, rows, file, folder):
    (folder / "rollhouse.toml").write_text(toml)
    with _filled(folder, sql, rows) as house:
        started = time.perf_counter()
        house.load("orders", file)
        return time.perf_counter() - started, house.sql(_TOTALS).rows[0]


def _staleness(rows, runs):
    contenders = {"with FINAL": _FOLLOWED, "REFRESH EVERY 1 SECOND": _REFRESHED}
    title = f"updates: mean time until a reader sees one of {_BATCH / _EVERY:,.0f} updates/s, in {rows:,} rows"
    batches = round(_SECONDS / _EVERY)
    race(
        title,
        runs,
        {name: ((batches,), partial(apart, _watch, sql, rows, batches)) for name, sql in contenders.items()},
    )


def _watch(sql, rows, batches, folder):
    """Each batch also sets one row's amount to its own number, which shows how far the rollup has got."""
    with _filled(folder, sql, rows) as house:
        time.sleep(2)
        start, seen = time.monotonic(), []

        def send():
            events = []
            for number in range(1, batches + 1):
                marker = {"id": 0, "status": "marker", "amount": number, "placed": "2026-03-01", "_version": number}
                events += [*_updates(rows, _BATCH - 1, number * _BATCH), marker]
                time.sleep(max(0, start + number * _EVERY - time.monotonic()))
                if number == batches or time.monotonic() < start + (number + 1) * _EVERY:  # Else more are waiting.
                    house.insert("orders", events)
                    events = []

        (sender := threading.Thread(target=send)).start()
        while len(seen) < batches:
            [(reached,)] = house.sql("SELECT sum(revenue) FROM by_status WHERE status = 'marker'").rows
            seen += [time.monotonic()] * (int(reached) - len(seen))
            time.sleep(0.02)
        sender.join()
        return statistics.mean(at - start - number * _EVERY for number, at in enumerate(seen, 1)), [len(seen)]
