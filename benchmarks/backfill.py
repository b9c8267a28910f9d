"""Adding a rollup to a filled table while events arrive, beside a bare INSERT ... SELECT under the same intake."""

import itertools
import statistics
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import rollhouse
from benchmarks.harness import apart, deploy
from benchmarks.workload import TABLES

RAW, ROLLUP, VIEW, _ = TABLES.split(";")
FILL = """INSERT INTO events SELECT toDateTime('2026-06-01') + intDiv(number * 2592000, {0}), rand(1) % 500000,
    'click', '/product/' || toString(rand(2) % 5000), rand(3) % 10000, ['US', 'DE', 'FR', 'BR', 'JP'][rand(4) % 5 + 1],
    toDecimal64(rand(5) % 30000, 2) / 100 FROM numbers({0})"""
_EVENTS = [{"event_time": "2026-07-01 00:00:00", "user_id": n, "country": "US", "revenue": 1} for n in range(500)]


def run(count, runs):
    results = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as folder:
            results.append(apart(_once, Path(folder), count * 10))
    print(f"\nBackfill: {count * 10:,} rows, with 500 events arriving every 0.1 s; median of {runs}")
    medians = {name: statistics.median(each[name] for each in results) for name in results[0]}
    for name, seconds in medians.items():
        print(f"  {name:42} {seconds:6.2f} s {seconds / medians['bare INSERT ... SELECT']:6.2f}x the bare time")


@contextmanager
def intake(house):
    """Gives the seconds that each insert took."""
    waits, stop = [], threading.Event()

    def send():
        while not stop.wait(0.1):
            started = time.perf_counter()
            house.insert("events", _EVENTS)
            waits.append(time.perf_counter() - started)

    thread = threading.Thread(target=send)
    thread.start()
    try:
        yield waits
    finally:
        stop.set()
        thread.join()


def _once(folder, count):
    deploy(folder, RAW)
    with rollhouse.open(folder) as house:
        house.sql(f"{FILL.format(count)}; OPTIMIZE TABLE events FINAL; {ROLLUP.replace('hourly', 'bare')}")
        house.insert("events", _EVENTS)
        engine = house._access.owner.target.engine  # `sql` would hold the fence, and so stop the intake.
        with intake(house) as usual:
            started = time.perf_counter()
            engine.execute(f"INSERT INTO bare {VIEW.partition(' AS')[2]}")
            bare = time.perf_counter() - started
        (folder / "schema" / "main.sql").write_text(TABLES)
        phases = {}
        with intake(house) as waits:
            started = time.perf_counter()
            house.apply(progress=lambda name, *_: phases.setdefault(name.split()[0], time.perf_counter()))
            ended = time.perf_counter()
        expected = house.sql("SELECT count(), sum(revenue) FROM events").rows
        if house.sql("SELECT countMerge(events), sumMerge(revenue) FROM hourly").rows != expected:
            raise SystemExit("the rollup does not equal the raw rows")
    moments = [started, phases["filling"], phases["verifying"], phases["swapping"], ended]
    planning, filling, verifying, swapping = (b - a for a, b in itertools.pairwise(moments))
    return {
        "bare INSERT ... SELECT": bare,
        "backfill": filling,
        "planning, both fences and the swap": planning + swapping,
        "verification": verifying,
        "slowest insert during apply": max(waits),
        "slowest insert during the bare one": max(usual),
    }
