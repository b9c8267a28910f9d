"""ClickHouse's own clients, unchanged, against `run --clickhouse-port`. Each logs in with a token."""

import json
import re
import subprocess
import sys
import time
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import clickhouse_connect
import jwt
import pandas
import pyarrow as pa
import pytest
from clickhouse_connect.driver.exceptions import ClickHouseError
from support import count, write_project

pytestmark = pytest.mark.clients

BUILT = Path(sys.prefix, "clients")
SECRET = "a secret that is long enough for HS256"
SCHEMA = """
    CREATE TABLE orders (id UInt64, at DateTime, country LowCardinality(String), amount Decimal(12, 2), tags Array(String))
    ENGINE = MergeTree ORDER BY id;
    CREATE MATERIALIZED VIEW totals ENGINE = SummingMergeTree ORDER BY country AS
    SELECT country, count() AS n, sum(amount) AS total FROM orders GROUP BY country;
    CREATE TABLE keyed (id UInt64) ENGINE = MergeTree ORDER BY id"""
TEN = datetime(2026, 3, 1, 10, tzinfo=UTC)


def token(scope):
    return jwt.encode({"scope": scope, "exp": int(time.time()) + 3600}, SECRET)


@pytest.fixture
def served(serve):
    options = {"env": {"ROLLHOUSE_JWT_SECRET": SECRET}, "options": ["--clickhouse-port", "0"]}
    run, house = serve(SCHEMA, 'sources.keyed.unique = { key = ["id"] }', **options)
    yield run, house
    run.stop()


def printed(*command, input=None):
    done = subprocess.run([*map(str, command)], capture_output=True, input=input)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@pytest.mark.parametrize(
    ("target", "compress"),
    [("embedded", "lz4"), ("embedded", "zstd"), ("embedded", "gzip"), ("server", False)],
    indirect=["target"],
)
def test_clickhouse_connect(served, compress):
    run, house = served
    writer, reader = (
        clickhouse_connect.get_client(dsn=run.clickhouse_url, password=token(each), compress=compress)
        for each in ("write", "sql")
    )
    summary = writer.insert("orders", [[1, TEN, "DE", Decimal("1.25"), ["a"]], [2, TEN, "DE", Decimal(10**11), []]])
    writer.insert_df("orders", pandas.DataFrame({"id": [3], "at": [TEN], "amount": [Decimal("2.50")]}))
    writer.insert_arrow(
        "orders", pa.table({"id": [4, -4], "at": [TEN, TEN], "country": ["FR", "FR"], "amount": [0.1, 0.1]})
    )
    assert summary.written_rows == 1
    assert sorted(each.cause for each in house.dead_letters()) == [
        "amount is not a valid Decimal(12, 2)",
        "id is not a valid UInt64",
    ]

    totals = "SELECT country, sum(total) AS total FROM totals GROUP BY 1 ORDER BY 1"
    expected = [("", Decimal("2.50")), ("DE", Decimal("1.25")), ("FR", Decimal("0.10"))]
    assert reader.query(totals).result_rows == expected
    assert [*reader.query_df(totals).itertuples(index=False, name=None)] == expected
    assert reader.query_arrow(totals)["total"].to_pylist() == [total for _, total in expected]
    many = {"ids": list(range(2, 20_000))}  # It sends so long a parameter as a form.
    assert reader.query("SELECT count() FROM orders WHERE id IN {ids:Array(UInt32)}", many).first_row == (2,)
    with reader.query_column_block_stream("SELECT number, toString(number) FROM numbers(1000000)") as blocks:
        assert sum(sum(block[0]) for block in blocks) == sum(range(1_000_000))
    with (
        pytest.raises(ClickHouseError, match="late"),
        reader.query_row_block_stream(
            "SELECT number, throwIf(number = 900000, 'late') FROM numbers(1000000)"
        ) as blocks,
    ):
        list(blocks)
    with pytest.raises(ClickHouseError, match="lacks the scope sql"):
        writer.query("SELECT * FROM orders")


def test_clickhouse_connect_gets_the_zone_of_a_column(served):
    reader = clickhouse_connect.get_client(dsn=served[0].clickhouse_url, password=token("sql"))
    [found] = reader.query("SELECT toDateTime('2026-03-01 19:00:00', 'Asia/Tokyo')").first_row
    assert (found, found.utcoffset()) == (TEN, ZoneInfo("Asia/Tokyo").utcoffset(found))


def test_the_javascript_client(served):
    assert json.loads(printed("node", BUILT / "node/client.js", served[0].clickhouse_url, token("sql write"))) == {
        "ping": True,
        "written": "1",
        "totals": [{"country": "", "total": 2.5}, {"country": "DE", "total": 2.5}],
        "streamed": 500_000,
        "refusal": ["60", "UNKNOWN_TABLE"],
        "late": "error",
    }


def test_the_jdbc_driver(served):
    run, house = served
    lines = printed("java", "-cp", f"{BUILT}/jdbc:{BUILT}/jdbc/*", "Client", run.clickhouse_url, token("sql write"))
    assert lines.splitlines() == [
        "schemas default",
        "tables keyed,orders,totals",
        "columns country,n,total",
        "keys id",
        "types true",
        "total 5.00",
        "first 1,2",
        *(f"refusal {code} true" for code in (60, 497, 164)),
    ]
    assert house.sql("SELECT * FROM orders ORDER BY id").rows == [
        (id, TEN, "D'E", Decimal("1.25"), ["a"]) for id in range(1, 5)
    ]


def test_the_go_driver_with_the_queries_of_grafana(served):
    start = int(TEN.timestamp())
    queries = {
        # $__timeInterval and $__timeFilter; their variants in milliseconds; $__dateFilter, $__conditionalAll and an ad hoc filter
        f"SELECT toStartOfInterval(toDateTime(at), INTERVAL 3600 second) AS time, sum(amount) FROM orders WHERE at >= toDateTime({start}) AND at <= toDateTime({start + 7200}) GROUP BY time ORDER BY time LIMIT 1000": "[2026-03-01 10:00:00 +0000 UTC 7.5][2026-03-01 11:00:00 +0000 UTC 15]",
        f"SELECT toStartOfInterval(toDateTime64(at, 3), INTERVAL 500 millisecond) AS time, count() FROM orders WHERE at >= fromUnixTimestamp64Milli({start}001) GROUP BY time": "[2026-03-01 11:00:00 +0000 UTC 6]",
        """SELECT count() FROM "default"."orders" WHERE toDate(at) >= toDate('2026-03-01') AND 1=1 settings additional_table_filters={'default.orders' : ' country = \\'FR\\' '}""": "[6]",
        "SHOW DATABASES": "[default]",
        'SHOW TABLES FROM "default"': "[keyed][orders][totals]",
        'DESC TABLE "default"."keyed"': "[id UInt64     ]",
        "SELECT * FROM orders WHERE 0": "",
    }
    lines = printed(
        BUILT / "go", "driver", served[0].clickhouse_url.removeprefix("http://"), token("sql write"), *queries
    )
    methods = [f"{name} {2 * n} 60 true" for n, name in enumerate(["none", "lz4", "zstd", "gzip", "deflate", "br"], 1)]
    assert lines.splitlines() == [*methods, *queries.values()]


def test_the_opentelemetry_exporter_with_its_own_tables(served, tmp_path):
    run, house = served
    command = [BUILT / "go", "exporter", run.clickhouse_url.removeprefix("http://"), token("write")]
    wanted = []
    while (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        before, wanted = wanted, re.findall(r"add it to schema/: (.*)", run.log)
        assert wanted != before, done.stderr
        write_project(tmp_path, ";\n".join([SCHEMA, *wanted]))
        house.apply()
    logs = "SELECT ServiceName, toString(Timestamp), LogAttributes['n'] AS n FROM otel_logs ORDER BY n"
    assert house.sql(logs).rows == [("shop", "2026-03-01 10:00:00.123456789", n) for n in "012"]
    assert house.sql("SELECT Duration, Events.Name FROM otel_traces").rows == [(1000, ["paid"])] * 3
    assert (count(house, "otel_traces_trace_id_ts"), house.sql("SELECT sum(Value) FROM otel_metrics_sum").rows) == (
        1,
        [(4.5,)],
    )
    assert list(house.dead_letters()) == []


def test_curl(served):
    def curl(arguments, *options, input=None):
        login = f"default:{token('sql write')}"
        return printed(
            "curl",
            "-sS",
            "--fail-with-body",
            "--noproxy",
            "*",
            "-u",
            login,
            f"{served[0].clickhouse_url}/{arguments}",
            *options,
            input=input,
        )

    rows = b"id,at,amount\n" + b"".join(b"%d,2026-03-01 10:00:00,0.01\n" % n for n in range(100_000))
    assert curl("ping") == "Ok.\n"
    curl("?query=INSERT+INTO+orders+FORMAT+CSVWithNames", "--data-binary", "@-", input=rows)
    assert curl("?query=SELECT+sum(total)+FROM+totals", "--compressed") == "1000\n"
    assert curl("", "-F", "query=SELECT count() FROM orders WHERE id < {n:UInt8}", "-F", "param_n=7") == "7\n"
