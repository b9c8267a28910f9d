"""How long a backup holds intake at two sizes, and how much a second backup copies."""

import statistics
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import rollhouse
from benchmarks.backfill import FILL, intake
from benchmarks.harness import apart, deploy, wait_until
from benchmarks.workload import TABLES, TOTALS

_DAILY = TABLES.replace(
    "MergeTree ORDER BY (event_time", "MergeTree PARTITION BY toDate(event_time) ORDER BY (event_time"
)


def run(count, runs):
    sizes, results = (count, count * 10), []
    for size in sizes * runs:
        with tempfile.TemporaryDirectory() as folder:
            results.append(apart(_once, Path(folder), size))
    print(f"\nBackup: {sizes[0]:,} and {sizes[1]:,} rows, with 500 events arriving every 0.1 s; median of {runs}")
    for name in results[0]:
        small, large = (statistics.median(each[name] for each in results[n::2]) for n in range(2))
        print(f"  {name:48} {small:8.3f} and {large:8.3f} {large / small:6.2f}x")


def _time_the_fence(target):
    """Gives the seconds for which this thread holds the fence, each time."""
    held, real, thread = [], target.between_batches, threading.current_thread()

    @contextmanager
    def timed(**options):
        with real(**options):
            started = time.perf_counter()
            yield
            if threading.current_thread() is thread:
                held.append(time.perf_counter() - started)

    target.between_batches = timed
    return held


def _once(folder, count):
    deploy(folder, _DAILY)
    with rollhouse.open(folder) as house:
        house.sql(f"{FILL.format(count)}; OPTIMIZE TABLE events FINAL; OPTIMIZE TABLE hourly FINAL")
        held = _time_the_fence(house._access.owner.target)
        with intake(house) as waits:
            wait_until(lambda: waits)
            started = time.perf_counter()
            first = house.backup(folder / "backup")
            seconds, pause = time.perf_counter() - started, max(held)
        house.sql(FILL.format(count // 100).replace("2026-06-01", "2026-07-02").replace("2592000", "25920"))
        second, expected = house.backup(folder / "backup"), house.sql(TOTALS).rows
    (folder / "copy" / "schema").mkdir(parents=True)
    with rollhouse.open(folder / "copy") as house:
        started = time.perf_counter()
        house.restore(folder / "backup")
        restoring = time.perf_counter() - started
        if not house.sql(TOTALS).rows == house.sql("SELECT count(), sum(revenue) FROM events").rows == expected:
            raise SystemExit("the restored warehouse differs")
    return {
        "intake is held, s": pause,
        "slowest insert, s": max(waits[1:]),
        "first backup, s": seconds,
        "restore, s": restoring,
        "first backup, MiB": first.bytes / 2**20,
        "bytes of a second after 1% more, over the first's": second.copied_bytes / first.bytes,
    }
