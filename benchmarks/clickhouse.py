"""ClickHouse's HTTP interface, beside the engine alone: small queries, a large result, and Native inserts."""

import socket
import statistics
import tempfile
import time
from contextlib import closing, contextmanager
from decimal import Decimal
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

from benchmarks.harness import alike, apart, deploy, first_row, memory, race, running
from benchmarks.workload import COLUMNS, DURABLE_TABLES, TABLES, TOTALS, make_events

_SMALL = "SELECT country, sumMerge(revenue) FROM hourly WHERE hour > {} GROUP BY country ORDER BY country"
_LARGE = "SELECT events.* FROM events ARRAY JOIN range({}) AS copy"
_QUERIES, _COPIES, _ROWS_PER_INSERT, _ROUNDS = 200, 10, 250_000, 4


def run(count, runs):
    lines, expected = make_events(count)
    with tempfile.TemporaryDirectory() as name:
        bodies = apart(_as_native, Path(name), lines)
        contenders = {
            "a bare insert, fsynced": partial(apart, _insert_bare, bodies * _ROUNDS),
            "Rollhouse": partial(_insert_over_http, bodies * _ROUNDS),
        }
        race(
            f"Insert {count * _ROUNDS:,} events as Native, in {len(bodies) * _ROUNDS} requests",
            runs,
            alike(tuple(_ROUNDS * each for each in expected), contenders),
            events=count * _ROUNDS,
        )
        (folder := Path(name, "project")).mkdir()
        apart(deploy, folder, TABLES)
        with _interface(folder) as (post, pid), closing(_engine(Path(name, "bare"), bodies)) as engine:
            for body in bodies:
                post(body.read_bytes(), query="INSERT INTO events FORMAT Native")
            _small_queries(post, engine, runs)
            _large_results(post, pid, engine, runs)


def _small_queries(post, engine, runs):
    """Each takes its turn for every query, so that all meet the same noise."""
    asking = {
        "the engine alone": lambda n: engine.query(_SMALL.format(n), "TSV").bytes(),
        "a query that differs from an earlier one in a number": lambda n: post(_SMALL.format(n)),
        "a query that has not been seen": lambda n: post(f"{_SMALL.format(n)} -- n{n}"),
        "the first, in the Native that drivers ask for": lambda n: post(
            f"{_SMALL.format(n)} FORMAT Native", client_protocol_version=54460
        ),
    }
    if post(_SMALL.format(0)) != len(engine.query(_SMALL.format(0), "TSV").bytes()):
        raise SystemExit("the answers differ in size")
    seconds = {name: [] for name in asking}
    for n in range(1, _QUERIES * runs):
        for name, ask in asking.items():
            started = time.perf_counter()
            ask(n)
            seconds[name].append(time.perf_counter() - started)
    print(f"\nA small query; milliseconds, median of {_QUERIES * runs}, and more than the engine alone")
    alone = statistics.median(seconds["the engine alone"])
    for name, times in seconds.items():
        print(f"  {name:56} {1000 * statistics.median(times):6.2f} {1000 * (statistics.median(times) - alone):+6.2f}")


def _large_results(post, pid, engine, runs):
    """chDB's own streaming hands the result to Python block by block. Nothing at all reads /dev/null."""
    for format in ("TSV", "Native"):
        sql, size = _LARGE.format(_COPIES), post(f"{_LARGE.format(1)} FORMAT {format}")
        before = memory(pid)

        def in_blocks(_, format=format, sql=sql, size=size):
            started = time.perf_counter()
            copies = round(sum(len(block.bytes()) for block in engine.send_query(sql, format)) / size)
            return time.perf_counter() - started, (copies,)

        def to_nothing(_, format=format, sql=sql):
            started = time.perf_counter()
            engine.query(f"{sql} INTO OUTFILE '/dev/null' APPEND FORMAT {format}")
            return time.perf_counter() - started, (_COPIES,)

        def over_http(_, format=format, sql=sql, size=size):
            started = time.perf_counter()
            copies = round(post(f"{sql} FORMAT {format}") / size)
            return time.perf_counter() - started, (copies,)

        race(
            f"{_COPIES * size / 1e6:.0f} MB of {format}",
            runs,
            alike(
                (_COPIES,),
                {
                    "the engine, streaming to Python": in_blocks,
                    "Rollhouse": over_http,
                    "the engine, to /dev/null": to_nothing,
                },
            ),
        )
        print(f"  peak memory: {before:.0f} MiB after a tenth of that, {memory(pid):.0f} MiB after all")


@contextmanager
def _interface(folder):
    """Gives a function that posts a body and returns the size of the answer, and the process's id."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "rollhouse.toml").write_text(f"http.clickhouse_port = {port}\nqueries.max_seconds = 600")
    buffer = bytearray(1 << 20)
    with running(folder) as process, closing(HTTPConnection("127.0.0.1", port)) as http:
        next(line for line in process.stderr if "listening on" in line)

        def post(body, **arguments):
            http.request("POST", f"/?{urlencode(arguments)}", body)
            if (reply := http.getresponse()).status != 200:
                raise SystemExit(reply.read().decode())
            return sum(iter(lambda: reply.readinto(buffer), 0))

        post("SELECT count() FROM events")
        yield post, process.pid


def _as_native(folder, lines):
    import chdb

    paths = []
    for start in range(0, len(lines), _ROWS_PER_INSERT):
        (source := folder / "part.jsonl").write_bytes(b"\n".join(lines[start : start + _ROWS_PER_INSERT]))
        paths.append(folder / f"{start}.native")
        chdb.query(f"SELECT * FROM file('{source}', JSONEachRow, '{COLUMNS}') INTO OUTFILE '{paths[-1]}' FORMAT Native")
    return paths


def _engine(folder, bodies):
    from chdb import session

    engine = session.Session(str(folder))
    engine.query(DURABLE_TABLES)
    _insert_all(engine, bodies)
    return engine


def _insert_all(engine, bodies):
    for path in bodies:
        engine.query(f"INSERT INTO events FROM INFILE '{path}' SETTINGS async_insert = 0 FORMAT Native")


def _insert_bare(bodies, folder):
    with closing(_engine(folder, [])) as engine:
        started = time.perf_counter()
        _insert_all(engine, bodies)
        elapsed, (events, revenue) = time.perf_counter() - started, engine.query(TOTALS, "TSV").data().split()
    return elapsed, (int(events), Decimal(revenue))


def _insert_over_http(bodies, folder):
    apart(deploy, folder, TABLES)
    data = [path.read_bytes() for path in bodies]
    with _interface(folder) as (post, _):
        started = time.perf_counter()
        for body in data:
            post(body, query="INSERT INTO events FORMAT Native")
        return time.perf_counter() - started, apart(first_row, folder, TOTALS)
