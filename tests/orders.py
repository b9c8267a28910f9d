"""Orders that change, rollups over them with FINAL, and what those should hold."""

import random
from collections import defaultdict
from decimal import Decimal

import pytest

COLUMNS = "id UInt64, status String, amount Decimal(12, 2), placed Date, _version UInt64, _deleted UInt8"
ORDERS = f"""
CREATE TABLE orders ({COLUMNS})
ENGINE = ReplacingMergeTree(_version, _deleted) PARTITION BY toMonth(placed) ORDER BY id;
"""
BY_STATUS = """
CREATE TABLE by_status (status String, n Int64, revenue Decimal(38, 2)) ENGINE = SummingMergeTree ORDER BY status;
CREATE MATERIALIZED VIEW by_status_mv TO by_status AS
SELECT status, count() AS n, sum(amount) AS revenue FROM orders FINAL WHERE status != 'draft' GROUP BY status;
"""
ROLLUPS = f"""{BY_STATUS}
CREATE TABLE by_day (day Date, n AggregateFunction(count), mean AggregateFunction(avg, Decimal(12, 2)))
ENGINE = AggregatingMergeTree ORDER BY day;
CREATE MATERIALIZED VIEW by_day_mv TO by_day AS
SELECT placed AS day, countState() AS n, avgState(amount) AS mean FROM orders FINAL GROUP BY day;
CREATE MATERIALIZED VIEW by_year ENGINE = AggregatingMergeTree ORDER BY year AS
SELECT toYear(day) AS year, countMergeState(n) AS n, avgMergeState(mean) AS mean FROM by_day GROUP BY year;
CREATE TABLE extremes (day Date, most Decimal(12, 2), kinds UInt64, each Decimal(12, 2) ALIAS most / kinds, _version UInt8, _deleted UInt8)
ENGINE = ReplacingMergeTree(_version, _deleted) ORDER BY day;
CREATE MATERIALIZED VIEW extremes_mv TO extremes AS
SELECT placed AS day, max(amount) AS most, uniqExact(status) AS kinds FROM orders FINAL GROUP BY day;
CREATE MATERIALIZED VIEW days_by_kinds ENGINE = SummingMergeTree ORDER BY kinds AS
SELECT kinds, toInt64(count()) AS days FROM extremes FINAL GROUP BY kinds;
"""


def change(id, version, status="new", amount="5", month=1, deleted=0):
    placed = f"2026-{month:02}-01"
    return {"id": id, "status": status, "amount": amount, "placed": placed, "_version": version, "_deleted": deleted}


def make_changes(count, seed=0, keys=40):
    chance = random.Random(seed)
    return [
        change(
            chance.randrange(keys),
            seed * 10 + chance.randrange(25),
            chance.choice(["new", "paid", "draft", "refunded"]),
            f"{chance.randrange(-500, 9000) / 100}",
            chance.choice([1, 2, 10]),
            int(chance.random() < 0.2),
        )
        for _ in range(count)
    ]


def current(changes):
    """Of equal versions, FINAL takes the last partition by its id, and in that the last row."""
    ranked = sorted(changes, key=lambda each: (each["_version"], each["placed"][5:7].lstrip("0")))
    return [each for each in {each["id"]: each for each in ranked}.values() if not each["_deleted"]]


def grouped(rows, key):
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return sorted(groups.items())


def total(rows):
    return sum(Decimal(row["amount"]) for row in rows)


def by_status(changes):
    rows = (row for row in current(changes) if row["status"] != "draft")
    return [(status, len(rows), total(rows)) for status, rows in grouped(rows, lambda row: row["status"])]


def empty(house):
    names = ["orders", "by_status", "by_day", "by_year", "extremes", "days_by_kinds"]
    house.sql("; ".join(f"TRUNCATE TABLE {name}" for name in names))


def assert_orders_exact(house, changes):
    rows = current(changes)
    stored = house.sql("SELECT id, status, amount FROM orders FINAL ORDER BY id").rows
    assert stored == sorted((row["id"], row["status"], Decimal(row["amount"])) for row in rows)
    assert house.sql("SELECT status, n, revenue FROM by_status FINAL WHERE n != 0 ORDER BY status").rows == by_status(
        changes
    )
    for table, key, width in [("by_day", "day", 10), ("by_year", "year", 4)]:
        query = f"SELECT toString({key}) AS k, countMerge(n) AS c, avgMerge(mean) FROM {table} GROUP BY k HAVING c != 0"
        groups = grouped(rows, lambda row, width=width: row["placed"][:width])
        expected = [(k, len(each), pytest.approx(float(total(each)) / len(each))) for k, each in groups]
        assert sorted(house.sql(query)) == expected
    extremes = [
        (day, max(Decimal(row["amount"]) for row in each), len({row["status"] for row in each}))
        for day, each in grouped(rows, lambda row: row["placed"])
    ]
    assert house.sql("SELECT toString(day), most, kinds FROM extremes FINAL ORDER BY day").rows == extremes
    days = [(kinds, len(each)) for kinds, each in grouped(extremes, lambda row: row[2])]
    assert house.sql("SELECT kinds, days FROM days_by_kinds FINAL WHERE days != 0 ORDER BY kinds").rows == days
