"""Queries over ClickHouse's interface: their answers, streaming, limits and ends."""

import json
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest
from support import COMMAND, cli, wait_for

from rollhouse.web.clickhouse.compression import unpack_blocks

shared = pytest.mark.xdist_group("interface")
ENDLESS = "SELECT count() FROM system.numbers WHERE sleep(0.01) = 0"
QUERIES = [
    "SELECT number % 2 AS n, count(), uniqIf(number, n) FROM numbers(5) GROUP BY n WITH TOTALS ORDER BY n",
    "WITH total AS (SELECT sum(id) AS total FROM countries), [1, 2] AS few SELECT total, total IN few AS a, 1 IN few AS b FROM total",
    "WITH chosen AS (SELECT 1) SELECT name FROM countries WHERE id IN chosen",
    "WITH countries AS (SELECT * FROM countries WHERE id IN (SELECT 1)) SELECT c.*, dictGet('names', 'name', id) FROM countries AS c",
    "WITH RECURSIVE t AS (SELECT 1 AS n UNION ALL SELECT n + 1 FROM t WHERE n < 3) SELECT n, sum(n) OVER (ORDER BY n) FROM t ORDER BY n",
    "SELECT * APPLY toString FROM above(least = 2) AS a LEFT JOIN values('number UInt64, x Decimal(3, 1)', (3, 1.5)) AS v USING number ORDER BY 1 SETTINGS join_use_nulls = 1",
    "SELECT arrayMap(x -> -x, [1]), arrayMap(negate, [1]), CASE 1 WHEN 1 THEN 'a;' END, exists(SELECT 1), '{}'::JSON(a Int8), 1.10::Decimal(3, 2), COUNT(DISTINCT 1); -- done",
    "SELECT toDate('2026-01-01') + INTERVAL number DAY AS d, extract(YEAR FROM d), grouping(d) FROM numbers(2) GROUP BY ROLLUP(d) ORDER BY d WITH FILL LIMIT 2",
    "WITH c AS (SELECT 1) SELECT 1 / -0.0, 1e20, 2., hex('\\xff') AS a FROM c",
    "1 + 1",
    "(SELECT 1 AS a) EXCEPT (SELECT 2)",
    "DESCRIBE TABLE kinds",
    "SHOW COLUMNS FROM orders LIKE '%o%'",
    "SHOW DICTIONARIES NOT LIKE 'private%'",
    "SHOW CREATE VIEW above",
    "EXPLAIN SYNTAX SELECT 1",
]


def running(house):
    return house.sql(
        "SELECT count() FROM system.processes WHERE query LIKE '%system.numbers%' AND query NOT LIKE '%processes%'"
    ).rows[0][0]


@contextmanager
def silent_client(interface, sql):
    """It sends a query, and reads nothing."""
    url = interface.http.base_url
    with socket.create_connection((url.host, url.port)) as client:
        client.sendall(
            f"GET /?password={interface.token('sql')}&query={quote(sql)} HTTP/1.1\r\nHost: a\r\n\r\n".encode()
        )
        yield


def peak_memory(pid):
    """In MiB."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) >> 10


@shared
def test_an_answer_is_the_engines_own(interface):
    for sql in QUERIES:
        expected = interface.house.export(sql, format="JSONCompactEachRowWithNamesAndTypes")
        assert interface.post(sql, default_format="JSONCompactEachRowWithNamesAndTypes").content == expected, sql
    assert interface.refusal("WITH id AS (SELECT 2) SELECT 1 IN id FROM countries") == "AMBIGUOUS_IDENTIFIER"
    assert interface.text(b"SELECT hex('\xff')") == "FF\n"
    for format in ("Parquet", "ArrowStream", "CSVWithNames", "Native"):
        sql = "SELECT number, toString(number) FROM numbers(150000)"
        expected = interface.house.export(f"{sql} SETTINGS max_block_size = 8192", format=format)  # As a stream has.
        assert interface.post(f"{sql} FORMAT {format}").content == expected, format


@shared
def test_options_and_headers(interface):
    sql = "SELECT {text:String} AS text, toDateTime(0) AS t FROM {table:Identifier} FORMAT JSONEachRow"
    reply = interface.post(
        sql,
        param_text="a\\tb'",
        param_table="countries",
        query_id="mine",
        session_timezone="Asia/Tokyo",
        max_execution_time="600",
    )
    assert reply.json() == {"text": "a\tb'", "t": "1970-01-01 09:00:00"}
    assert [reply.headers[f"X-ClickHouse-{each}"] for each in ("Query-Id", "Timezone", "Format")] == [
        "mine",
        "Asia/Tokyo",
        "JSONEachRow",
    ]
    assert json.loads(reply.headers["X-ClickHouse-Summary"])["read_rows"] == "1"
    assert (
        interface.text("SELECT toDateTime(0), getSetting('max_execution_time')", max_execution_time="600")
        == "1970-01-01 00:00:00\t3\n"
    )
    for encoding in ("gzip", "deflate"):
        reply = interface.post("SELECT number FROM numbers(400000)", headers={"Accept-Encoding": encoding})
        assert (reply.headers["Content-Encoding"], sum(map(int, reply.text.split()))) == (encoding, sum(range(400_000)))
    assert unpack_blocks(interface.post("SELECT 1", compress="1").content, 100) == b"1\n"
    errors = {
        "SELECT nope": 404,
        "SELEC 1": 400,
        "SELECT 1 FORMAT Nope": 404,
        "SELECT " + "1 + " * 70_000: 413,
        "SELECT " + "[" * 5000: 400,
    }
    assert {sql: interface.post(sql).status_code for sql in errors} == errors


@shared
def test_native_blocks_for_a_protocol_version(interface):
    head = b"\x01\x00\x02\xff\xff\xff\xff\x00\x01"
    column = b"\x01t\x0fDateTime('UTC')\x00"
    blocks = interface.post(
        "SELECT toDateTime(number, 'UTC') AS t FROM numbers(3) FORMAT Native",
        client_protocol_version="54460",
        max_block_size="2",
    ).content
    assert blocks == head + b"\x02" + column + b"\0\0\0\0\1\0\0\0" + head + b"\x01" + column + b"\2\0\0\0"
    limited = "SELECT * FROM numbers(100) SETTINGS max_result_rows = 10 FORMAT Native"
    assert interface.refusal(limited, client_protocol_version="54460") == "TOO_MANY_ROWS_OR_BYTES"


@shared
def test_a_late_error_breaks_the_answer_off(interface):
    sql, received = "SELECT number, throwIf(number = 600000, 'late') FROM numbers(700000)", bytearray()
    with pytest.raises(httpx.RemoteProtocolError), interface.http.stream("POST", "/", content=sql) as reply:
        for piece in reply.iter_bytes():
            received += piece
    assert (
        b"DB::Exception: late"
        in received.partition(b"__exception__\r\n" + reply.headers["X-ClickHouse-Exception-Tag"].encode())[2]
    )
    assert interface.refusal(sql, wait_end_of_query="1") == "FUNCTION_THROW_IF_VALUE_IS_NON_ZERO"


@shared
def test_heavy_queries_are_limited_and_stop_no_insert(interface):
    with ExitStack() as stack:
        stack.enter_context(silent_client(interface, "SELECT number FROM system.numbers"))
        stack.enter_context(silent_client(interface, ENDLESS))
        wait_for(lambda: running(interface.house), 2, seconds=5)
        assert interface.refusal("SELECT count() FROM countries") == "TOO_MANY_SIMULTANEOUS_QUERIES"
        assert interface.text("SELECT version() FORMAT Null") == "" and interface.text("DESCRIBE words")
        interface.text("INSERT INTO orders (id) VALUES (1)")
        wait_for(lambda: running(interface.house), 0)
    assert interface.refusal(ENDLESS, max_execution_time="0.2") == "TIMEOUT_EXCEEDED"
    assert interface.house.sql("SELECT count() FROM system.events WHERE event LIKE '%WriteFailed'").rows == [(0,)]


@pytest.mark.embedded
def test_a_result_of_any_size_streams_and_a_query_ends_with_its_client(serve, tmp_path):
    run, house = serve(
        "CREATE TABLE t (a UInt8) ENGINE = MergeTree ORDER BY a", "http.clickhouse_port = 0\nqueries.max_seconds = 600"
    )
    sql = "SELECT number FROM numbers({}) FORMAT RowBinary"
    with httpx.Client(base_url=run.clickhouse_url, trust_env=False, headers={"Accept-Encoding": ""}) as http:
        peaks = []
        for rows in (5_000_000, 60_000_000):
            with http.stream("POST", "/", content=sql.format(rows)) as reply:
                assert sum(map(len, reply.iter_raw())) == 8 * rows
            with subprocess.Popen([*COMMAND, "sql", sql.format(rows)], cwd=tmp_path, stdout=subprocess.PIPE) as command:
                most = sum(len(command.stdout.read(rows // 10)) for _ in range(70))
                peaks.append(peak_memory(command.pid) + peak_memory(run.process.pid))
                assert most + len(command.stdout.read()) == 8 * rows
        assert peaks[1] < peaks[0] + 150

        foreign = [{"Host": "evil.example"}, {"Origin": "http://evil.example"}, {"Sec-Fetch-Site": "cross-site"}]
        assert [http.get("/?query=SELECT+1", headers=each).status_code for each in [{}, *foreign]] == [
            200,
            403,
            403,
            403,
        ]
        assert http.get("/", params={"query": "INSERT INTO t VALUES (1)"}).status_code == 403
        with pytest.raises(httpx.ReadTimeout):
            http.post("/", content=ENDLESS, timeout=0.5)
        wait_for(lambda: running(house), 0)
        with socket.create_connection((http.base_url.host, http.base_url.port)) as client:
            client.sendall(f"GET /?query={quote(ENDLESS)} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            wait_for(lambda: running(house), 1)
            run.stop()


def test_on_a_server(front, serve, tmp_path):
    front.sql("CREATE TABLE theirs (x UInt8) ENGINE = Memory")
    run, _ = serve(
        "CREATE TABLE t (a UInt8, s String) ENGINE = MergeTree ORDER BY a", options=["--clickhouse-port", "0"]
    )
    with httpx.Client(base_url=run.clickhouse_url, trust_env=False) as http:
        http.post("/", content="INSERT INTO t VALUES (1, 'a'), (256, 'b')").raise_for_status()
        http.post("/", content=b"INSERT INTO t FORMAT RowBinary\n\x02\x01c").raise_for_status()
        for sql, expected in {
            "WITH c AS (SELECT * FROM t) SELECT s FROM c WHERE a >= {least:UInt8} ORDER BY a FORMAT CSV": '"a"\n"c"\n',
            "SHOW TABLES": "t\n",
            "SELECT table_name FROM information_schema.tables": "t\n",
            "SELECT count() > 0 FROM system.settings": "1\n",
            "DESCRIBE t": "a\tUInt8\t\t\t\t\t\ns\tString\t\t\t\t\t\n",
        }.items():
            assert http.post("/?param_least=1", content=sql).text == expected
        assert [
            http.post("/", content=sql).status_code
            for sql in ("SELECT * FROM theirs", "SELECT nope", "SELECT throwIf(1)")
        ] == [404, 404, 400]
        front.control()
        with pytest.raises(httpx.ReadTimeout):
            http.post("/", content="SELECT sleep(2)", timeout=0.5)
        wait_for(lambda: any(each.startswith("KILL QUERY") for each in front.control()["statements"]), True)
    assert cli(tmp_path, "sql", "SELECT count() FROM t", "-f", "TSV").stdout == "2\n"
    run.stop()


@pytest.mark.embedded
def test_queries_run_in_a_rootless_container(deploy, start):
    """There the engine has the right to raise a thread's priority again, and yet the kernel refuses."""
    rootless = ["unshare", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*rootless, "true"]).returncode:
        pytest.skip("it needs user namespaces")
    deploy("CREATE TABLE t (x UInt8) ENGINE = Null").close()
    run = start(prefix=rootless)
    query = {"query": "SELECT sum(number) FROM numbers_mt(1000000)"}
    assert [run.http.post("/v1/sql", json=query).json().get("rows") for _ in range(3)] == [[["499999500000"]]] * 3
