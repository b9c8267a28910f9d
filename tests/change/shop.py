"""Purchases by named users, every kind of table below them, and what those should hold."""

import random
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from support import lines

# No compression, so that a value can be looked for on disk.
RAW = """
CREATE TABLE events (id UInt64, at DateTime, user_id String CODEC(NONE), country String, amount Decimal(12, 2))
ENGINE = MergeTree PARTITION BY toYYYYMM(at) ORDER BY (at, id);
"""
ROLLUPS = """
CREATE TABLE daily (day Date, country String, n UInt64, total Decimal(38, 2)) ENGINE = SummingMergeTree ORDER BY (day, country);
CREATE MATERIALIZED VIEW daily_view TO daily AS
SELECT toDate(at) AS day, country, count() AS n, sum(amount) AS total FROM events GROUP BY day, country;
CREATE MATERIALIZED VIEW monthly ENGINE = SummingMergeTree ORDER BY month AS
SELECT toStartOfMonth(day) AS month, sum(n) AS n, sum(total) AS total FROM daily GROUP BY month;
CREATE TABLE by_user (buyer String CODEC(NONE), n UInt64) ENGINE = SummingMergeTree ORDER BY buyer;
CREATE MATERIALIZED VIEW by_user_view TO by_user AS SELECT user_id AS buyer, count() AS n FROM events GROUP BY buyer;
CREATE TABLE by_country (country String, users AggregateFunction(groupUniqArray, String) CODEC(NONE), most SimpleAggregateFunction(max, Decimal(12, 2)))
ENGINE = AggregatingMergeTree ORDER BY country;
CREATE MATERIALIZED VIEW by_country_view TO by_country AS
SELECT country, groupUniqArrayState(user_id) AS users, max(amount) AS most FROM events GROUP BY country;
"""
UNIQUE = '[sources.events]\nunique = { key = "id" }\n'
USERS = [f"user-{n:04}" for n in range(12)]
START = datetime(2026, 1, 28, tzinfo=UTC)


def purchases(count, first=0, start=START, days=8, users=USERS):
    chance = random.Random(first)
    return [
        {
            "id": first + n,
            "at": f"{start + timedelta(seconds=chance.randrange(days * 86400)):%Y-%m-%d %H:%M:%S}",
            "user_id": chance.choice(users),
            "country": chance.choice(["CZ", "DE", "FR"]),
            "amount": f"{chance.randrange(1, 99_999) / 100:.2f}",
        }
        for n in range(count)
    ]


def write_events(path, events):
    path.write_bytes(b"\n".join([*lines(events), b""]))
    return path


def grouped(events, key, *values):
    groups = defaultdict(list)
    for event in events:
        groups[key(event)].append(event)
    return sorted((group, *(value(own) for value in values)) for group, own in groups.items())


def revenue(events):
    return sum(Decimal(each["amount"]) for each in events)


def assert_daily(house, events):
    found = house.sql("SELECT toString(day) || country AS k, sum(n), sum(total) FROM daily GROUP BY k")
    assert sorted(found) == grouped(events, lambda e: e["at"][:10] + e["country"], len, revenue)
    found = house.sql("SELECT left(toString(month), 7) AS k, sum(n), sum(total) FROM monthly GROUP BY k")
    assert sorted(found) == grouped(events, lambda e: e["at"][:7], len, revenue)


def assert_exact(house, events):
    assert sorted(house.sql("SELECT id, amount FROM events")) == sorted((e["id"], Decimal(e["amount"])) for e in events)
    assert_daily(house, events)
    by_user = house.sql("SELECT buyer, sum(n) FROM by_user GROUP BY buyer")
    assert sorted(by_user) == grouped(events, lambda e: e["user_id"], len)
    found = house.sql("SELECT country, length(groupUniqArrayMerge(users)), max(most) FROM by_country GROUP BY country")
    assert sorted(found) == grouped(
        events,
        lambda e: e["country"],
        lambda own: len({e["user_id"] for e in own}),
        lambda own: max(Decimal(e["amount"]) for e in own),
    )


def assert_verified(house):
    assert {each.status for each in house.verify().tables} == {"exact"}


def meanwhile(action):
    """A progress callback that calls `action` before each table is patched, and before the swap."""
    return lambda name, done, size: action() if name.startswith(("patching", "swapping")) else None
