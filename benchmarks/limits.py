"""Each stated limit, at its edge and far past it. A process that goes past the caps on memory or time is killed."""

import gzip
import io
import json
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import pyarrow as pa
from confluent_kafka import Producer

from benchmarks.harness import COMMAND, apart, deploy, memory, wait_until
from rollhouse.demo.broker import Broker
from tests.support import Run, kafka_engine, write_dataset, write_project

_MOST_MIB, _MOST_SECONDS = 1500, 40
_MIB = 1 << 20
_SCHEMA = "CREATE TABLE t (n UInt32, s String, at DateTime DEFAULT now()) ENGINE = MergeTree ORDER BY n"
_DATASET = 'table = "t"\ntime = "at"\ndimensions.n = "n"\nmeasures.rows = "count()"'


def _event(size):
    return b'{"n": 1, "s": "%s"}' % (b"x" * (size - 17))


def _nested(depth):
    return b'{"n": 1, "s": %s%s}' % (b"[" * (depth - 1), b"]" * (depth - 1))


_FILES = [
    ("an event of 16 MiB", "json", lambda: _event(16 * _MIB), "1 row stored"),
    ("one byte more", "json", lambda: _event(16 * _MIB + 1), "larger than 16 MiB"),
    ("an event of 300 MiB", "json", lambda: _event(300 * _MIB), "MiB"),
    ("256 levels", "json", lambda: _nested(256), "1 row stored"),
    ("257 levels", "json", lambda: _nested(257), "256"),
    ("5 million levels", "json", lambda: _nested(5_000_000), "256"),
    ("500,000 fields", "json", lambda: json.dumps({"n": 1} | {f"f{n}": 1 for n in range(500_000)}).encode(), "1 row"),
    ("200,000 broken lines", "json", lambda: b'{"n": 1}\n' + b'{"n":\n' * 200_000, "200,000 rejected"),
    ("a CSV cell of 17 MiB", "csv", lambda: b"n,s\n1," + b"x" * 17 * _MIB, "larger than 16 MiB"),
    ("a CSV line of 300 MiB", "csv", lambda: b"n,s\n1," + b"x" * 300 * _MIB, "longer than 64 MiB"),
    ("a quote that never closes", "csv", lambda: b'n,s\n1,"' + b"2,abcdefgh\n" * 3_000_000, "1 rejected"),
    ("150,000 rows", "csv", lambda: b"n\n" + b"\n".join(b"%d" % n for n in range(150_000)), "150,000 rows"),
]
_ROWS, _QUERY, _SQL = "/v1/tables/t/rows", "/v1/datasets/t/query", "/v1/sql"
_WIDE = "SELECT repeat(toString(number % 10), 1000000) FROM numbers(1000) SETTINGS max_block_size = 10"
_MINUTES = {"measures": ["rows"], "grain": "minute", "from": "1971-01-01", "to": "2100-01-01", "fill": True}
_REQUESTS = [
    ("a body of 32 MiB", _ROWS, lambda: (_event(1023) + b"\n") * 32 * 1024, {}, 200),
    ("one byte more", _ROWS, lambda: (_event(1023) + b"\n") * 32 * 1024 + b"\n", {}, 413),
    ("gzip that unpacks to 2 GiB", _ROWS, lambda: gzip.compress(b" " * 16 * _MIB) * 128, {}, 413),
    ("32 MiB of tiny events", _ROWS, lambda: b'{"n":1}\n' * 4 * _MIB, {}, 200),
    ("32 MiB of brackets", _ROWS, lambda: b'{"s":' + b"[" * 31 * _MIB, {}, 200),
    ("a key of 256 characters", _ROWS, lambda: b"{}", {"Idempotency-Key": "k" * 256}, 400),
    ("a query of 2 MiB", _QUERY, lambda: b" " * 2 * _MIB, {}, 413),
    ("a query of 500,000 levels", _QUERY, lambda: b"[" * 500_000, {}, 400),
    ("an answer past max_rows", _QUERY, lambda: b'{"measures": ["rows"], "dimensions": ["n"]}', {}, 422),
    ("filling 129 years of minutes", _QUERY, lambda: json.dumps(_MINUTES).encode(), {}, 422),
    ("100 filters", _QUERY, lambda: _filtered([["n", "!=", n] for n in range(100)]), {}, 200),
    ("101 filters", _QUERY, lambda: _filtered([["n", "!=", n] for n in range(101)]), {}, 400),
    ("a list of 10,000 values", _QUERY, lambda: _filtered([["n", "in", [*range(10_000)]]]), {}, 200),
    ("a list of 100,000 values", _QUERY, lambda: _filtered([["n", "in", [*range(100_000)]]]), {}, 400),
    ("headers of 100 KiB", _QUERY, lambda: _filtered([]), {"X-Padding": "x" * (100 << 10)}, 400),
    ("a purge of 2 MiB", "/v1/dead-letters/purge", lambda: b" " * 2 * _MIB, {}, 413),
    ("10 billion rows for the console", _SQL, lambda: b'{"query": "SELECT * FROM numbers(1e10)"}', {}, 200),
    ("1 GB of text for the console", _SQL, lambda: json.dumps({"query": _WIDE}).encode(), {}, 200),
]
_SETTINGS = "queries = { max_seconds = 2, max_concurrent = 2 }\nhttp = { clickhouse_port = 0, max_log_mb = 8 }"
_ENDLESS = "SELECT sum(sipHash64(number)) FROM numbers(1e12)"


def _filtered(filters):
    return json.dumps({"measures": ["rows"], "filters": filters}).encode()


def _at_once(times, send):
    with ThreadPoolExecutor(times) as pool:
        return {each.status_code for each in pool.map(lambda _: send(), range(times))}


def _sql(run, text, **options):
    return httpx.post(run.clickhouse_url, content=text, timeout=None, trust_env=False, **options)


def _waiting_bodies(run, _):
    body = (_event(1023) + b"\n") * 30 * 1024
    return _at_once(12, lambda: run.post("t", body))


def _full_log(run, _):
    body = (_event(1023) + b"\n") * 1024
    run.http.post("/v1/pause", json={"name": "t"}).raise_for_status()
    found = {run.http.post(_ROWS, params={"wait": "false"}, content=body).status_code for _ in range(100)}
    run.http.post("/v1/resume", json={"name": "t"}).raise_for_status()
    return found


def _unpacking_insert(run, _):
    """One value of 1 MiB, which a LowCardinality column repeats in 2,000 rows."""
    values = pa.DictionaryArray.from_arrays(pa.array([0] * 2000, pa.int32()), pa.array(["x" * _MIB]))
    with pa.ipc.new_stream(sink := io.BytesIO(), (table := pa.table({"s": values})).schema) as stream:
        stream.write_table(table)
    return _sql(run, b"INSERT INTO t (s) FORMAT ArrowStream\n" + sink.getvalue()).is_client_error


def _large_message(run, broker):
    """It is a dead letter, and the source gets past it. The mock broker's retention would drop a message after it."""
    producer = Producer({"bootstrap.servers": broker.address, "message.max.bytes": 100 * _MIB, "log_level": 0})
    producer.produce("events", _event(50 * _MIB))
    producer.flush()
    wait_until(lambda: run.http.get("/v1/status").json()["sources"][-1]["lag"] == 0, every=0.2)
    wait_until(lambda: run.http.get("/v1/dead-letters/events?source=topic").json()["count"] == 1, every=0.2)
    return "larger than 16 MiB" in run.http.get("/v1/dead-letters/events?source=topic").text


_SERVICES = [
    ("a Kafka message of 50 MiB", _large_message, True),
    ("a query past max_seconds", lambda run, _: _sql(run, _ENDLESS).status_code, 408),
    ("20 queries for 2 places", lambda run, _: _at_once(20, lambda: _sql(run, _ENDLESS)), {408, 429}),
    ("a statement of 256 KiB", lambda run, _: _sql(run, "SELECT 1".ljust(256 << 10)).status_code, 200),
    ("a statement of 30 MiB", lambda run, _: _sql(run, "SELECT 1".ljust(30 * _MIB)).status_code, 413),
    ("an INSERT that unpacks to 2 GiB", _unpacking_insert, True),
    ("360 MiB past max_waiting_mb", _waiting_bodies, {200, 429}),
    ("100 MiB past max_log_mb", _full_log, {202, 429}),
]
_TOPIC = f"""; CREATE TABLE topic (n UInt32, s String) {kafka_engine()};
    CREATE MATERIALIZED VIEW topic_view TO t AS SELECT n, s FROM topic"""
_DOUBLING = "".join(f"CREATE FUNCTION f{n + 1} AS x -> f{n}(x) + f{n}(x);" for n in range(40))
_COLUMNS = ", ".join(f"c{n} UInt32" for n in range(1000))
_PROJECTS = [
    ("1,000 columns", f"CREATE TABLE t ({_COLUMNS}) ENGINE = MergeTree ORDER BY c0", "applied"),
    ("2^40 calls of functions", f"CREATE FUNCTION f0 AS x -> x; {_DOUBLING} CREATE VIEW v AS SELECT f40(1)", "2000"),
]


@contextmanager
def _capped(name, process, failures):
    """The body adds to the list that it gets what went wrong."""
    started, over, peak, wrong = time.monotonic(), threading.Event(), 0, []

    def watch():
        nonlocal peak
        while not over.wait(0.02):
            with suppress(FileNotFoundError, ProcessLookupError):
                peak = max(peak, memory(process.pid, "VmRSS"))
            if peak > _MOST_MIB or time.monotonic() - started > _MOST_SECONDS:
                wrong.append("past a cap")
                return process.kill()
        return None

    threading.Thread(target=watch).start()
    try:
        yield wrong
    finally:
        over.set()
    print(f"  {name:32} {time.monotonic() - started:5.1f} s {peak:5.0f} MiB  {'; '.join(wrong) or 'ok'}", flush=True)
    failures += wrong


def _command(name, folder, arguments, words, failures):
    options = {"cwd": folder, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*COMMAND, *arguments], **options) as process, _capped(name, process, failures) as wrong:
        said = process.stdout.read()
        wrong += [said[-300:]] if words not in said or "Traceback" in said else []


def _request(name, folder, ask, expected, failures, broker=None):
    with ExitStack() as stack:
        stack.callback((run := Run(folder, broker=broker)).kill)
        wrong = stack.enter_context(_capped(name, run.process, failures))
        try:
            wrong += [] if (found := ask(run, broker)) == expected else [f"got {found}"]
        except httpx.TransportError as error:
            wrong.append(repr(error))


def _status_of(path, body, headers, run, _):
    return run.http.post(path, content=body, headers=headers).status_code


def main():
    failures = []
    print(f"Limits, under caps of {_MOST_MIB} MiB and {_MOST_SECONDS} s")
    with tempfile.TemporaryDirectory() as name, closing(Broker()) as broker:
        for number, (case, sql, words) in enumerate(_PROJECTS):
            _command(case, write_project(Path(name, str(number)), sql), ["apply"], words, failures)
        apart(deploy, folder := write_project(Path(name, "t"), _SCHEMA), _SCHEMA)
        write_dataset(folder, "t", _DATASET)
        for case, format, make, words in _FILES:
            (path := folder / f"input.{format}").write_bytes(make())
            _command(case, folder, ["load", "t", path], words, failures)
        for case, path, make, headers, status in _REQUESTS:
            _request(case, folder, partial(_status_of, path, make(), headers), status, failures)
        broker.create_topic("events", 1)
        apart(deploy, write_project(folder, _SCHEMA, _SETTINGS), _SCHEMA + _TOPIC)
        for case, ask, expected in _SERVICES:
            _request(case, folder, ask, expected, failures, broker)
    raise SystemExit(1 if failures else 0)


if __name__ == "__main__":
    main()
