"""Loading a file with every value checked, beside the engine's own unchecked insert."""

import tempfile
import time
from decimal import Decimal
from functools import partial
from pathlib import Path

import rollhouse
from benchmarks.harness import apart, deploy, race
from benchmarks.workload import DURABLE_TABLES, TABLES, TOTALS, make_events


def run(count, runs):
    with tempfile.TemporaryDirectory() as folder:
        contenders = {}
        for name, function, bad_every in [
            ("bare engine insert, fsynced", _bare, 0),
            ("Rollhouse", _checked, 0),
            ("Rollhouse, 1% bad events", _checked, 100),
        ]:
            lines, expected = make_events(count, bad_every=bad_every)
            path = Path(folder, f"{bad_every}.jsonl")
            path.write_bytes(b"\n".join(lines))
            contenders[name] = expected, partial(apart, function, path)
        race(f"Load {count:,} JSON lines", runs, contenders, events=count)


def _bare(path, folder):
    from chdb import session

    engine = session.Session(str(folder))
    engine.query(DURABLE_TABLES)
    started = time.perf_counter()
    engine.query(f"INSERT INTO events FROM INFILE '{path}' SETTINGS async_insert = 0 FORMAT JSONEachRow")
    elapsed = time.perf_counter() - started
    events, revenue = engine.query(TOTALS, "TSV").data().split()
    engine.close()
    return elapsed, (int(events), Decimal(revenue))


def _checked(path, folder):
    deploy(folder, TABLES)
    with rollhouse.open(folder) as house:
        house.sql("SELECT 1")
        started = time.perf_counter()
        house.load("events", path)
        return time.perf_counter() - started, house.sql(TOTALS).rows[0]
