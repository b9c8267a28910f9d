"""Each stated limit, at its edge and far past it. A process that goes past the caps on memory or time is killed."""

import gzip
import json
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from benchmarks.harness import COMMAND, apart, deploy, memory, port_of, running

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
_ROWS, _QUERY = "/v1/tables/t/rows", "/v1/datasets/t/query"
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


def main():
    failures = []
    print(f"Limits, under caps of {_MOST_MIB} MiB and {_MOST_SECONDS} s")
    with tempfile.TemporaryDirectory() as name:
        apart(deploy, folder := Path(name), _SCHEMA)
        (folder / "datasets").mkdir()
        (folder / "datasets" / "t.toml").write_text(_DATASET)
        for name, format, make, words in _FILES:
            (path := folder / f"input.{format}").write_bytes(make())
            options = {"cwd": folder, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            with (
                subprocess.Popen([*COMMAND, "load", "t", path], **options) as load,
                _capped(name, load, failures) as wrong,
            ):
                said = load.stdout.read()
                wrong += [said[-300:]] if words not in said or "Traceback" in said else []
        for name, path, make, headers, status in _REQUESTS:
            with running(folder) as run:
                url, body = f"http://127.0.0.1:{port_of(run)}{path}", make()
                with _capped(name, run, failures) as wrong:
                    try:
                        reply = httpx.post(url, content=body, headers=headers, timeout=None, trust_env=False)
                        wrong += [f"{reply.status_code} {reply.text[:200]}"] if reply.status_code != status else []
                    except httpx.TransportError as error:
                        wrong.append(repr(error))
    raise SystemExit(1 if failures else 0)


if __name__ == "__main__":
    main()
