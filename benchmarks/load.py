"""Loading a file with every value checked, beside the engine's own unchecked insert."""

import tempfile
import time
from decimal import Decimal
from functools import partial
from pathlib import Path

import rollhouse
from benchmarks.harness import apart, deploy, race
from benchmarks.workload import TABLES, TOTALS, make_events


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
        medians = race("Load JSON lines", count, runs, contenders)
    print(f"  1% bad events against clean: {medians['Rollhouse'] / medians['Rollhouse, 1% bad events']:.2f}x")


def _bare(path, folder):
    from chdb import session

    durable = "SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1"
    engine = session.Session(str(folder))
    engine.query(TABLES.replace("user_id);", f"user_id) {durable};").replace("hour);", f"hour) {durable};"))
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
