"""A raw table with rollups, and comparing SQL that they answer with the same SQL as it is written."""

import io
import json
import math

RANGE = "at >= toDateTime(1772100000) AND at <= toDateTime(1774900000)"


def raw(time="DateTime", more="", ttl=""):
    return f"""CREATE TABLE events (at {time}, kind LowCardinality(String), country Nullable(String), user UInt32,
        amount Decimal(10, 2), tip Nullable(Int32), ms UInt16, url String {more}) ENGINE = MergeTree ORDER BY at {ttl};"""


def rollup(name, keys, totals="count() AS n, sum(amount) AS total", where=""):
    names = ", ".join(key.rpartition(" ")[2] for key in keys)
    return f"""CREATE MATERIALIZED VIEW {name} ENGINE = SummingMergeTree ORDER BY ({names}) SETTINGS allow_nullable_key = 1
        AS SELECT {", ".join(keys)}, {totals} FROM events {where} GROUP BY {names};"""


def fill(house, start="toDateTime('2026-02-20')", seconds=45 * 86400, rows=6000):
    house.sql(f"""INSERT INTO events (at, kind, country, user, amount, tip, ms, url)
        SELECT toDateTime64({start}, 9) + toIntervalNanosecond(if(number % 3, toInt64(sipHash64(number) % ({seconds} * 1000000000)),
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
