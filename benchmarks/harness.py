"""Running contenders side by side."""

import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import rollhouse


def apart(function, *args):
    """Call `function` in a fresh process, which has its own engine."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def deploy(folder, sql):
    (folder / "schema").mkdir(exist_ok=True)
    (folder / "schema" / "main.sql").write_text(sql)
    with rollhouse.open(folder) as house:
        house.apply()


def race(title, events, runs, contenders):
    """Each contender is its expected totals, and a function from an empty folder to its seconds and totals."""
    seconds = {name: [] for name in contenders}
    for _ in range(runs):
        for name, (expected, contender) in contenders.items():
            with tempfile.TemporaryDirectory() as folder:
                elapsed, totals = contender(Path(folder))
            if tuple(totals) != expected:
                raise SystemExit(f"{name} gave {totals}, not {expected}")
            seconds[name].append(elapsed)
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    reference = next(iter(medians.values()))
    print(f"\n{title}: {events:,} events, median of {runs}")
    for name, median in medians.items():
        spread = f"{min(seconds[name]):.2f} to {max(seconds[name]):.2f}"
        print(f"  {name:42} {median:6.2f} s ({spread}) {events / median:10,.0f}/s {reference / median:6.2f}x")
    return medians
