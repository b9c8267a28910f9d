"""Following a folder: its speed against `load`, and its cost and delay once many files are taken."""

import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import rollhouse
from benchmarks.harness import alike, apart, deploy, race
from benchmarks.workload import TABLES, TOTALS, make_events

_FILES, _MANY, _IDLE_SECONDS = 10, 100_000, 120
_FOLLOWING = "[sources.events]\nfiles = '{}/*'"


def run(count, runs):
    lines, expected = make_events(count)
    with tempfile.TemporaryDirectory() as name:
        for n in range(_FILES):
            Path(name, f"{n}.jsonl").write_bytes(b"\n".join([*lines[n::_FILES], b""]))
        contenders = {"load": partial(apart, _load, name), "following": partial(apart, _follow, name, count)}
        race(f"{count:,} events in {_FILES} files", runs, alike(expected, contenders), events=count)
    with tempfile.TemporaryDirectory() as name:
        apart(_many, Path(name), lines[: _MANY + 20])


def _load(files, folder):
    deploy(folder, TABLES)
    with rollhouse.open(folder) as house:
        house.sql("SELECT 1")
        started = time.perf_counter()
        house.load("events", files)
        return time.perf_counter() - started, house.sql(TOTALS).rows[0]


def _follow(files, count, folder):
    deploy(folder, TABLES)
    (folder / "rollhouse.toml").write_text(_FOLLOWING.format(files))
    with rollhouse.open(folder) as house:
        house.sql("SELECT 1")
        house._access.owner.sources.start()
        return _until(house, count), house.sql(TOTALS).rows[0]


def _until(house, count):
    journal, started = house._access.owner.target.journal, time.perf_counter()
    while sum(each.stored for each in journal.activity.all().values()) < count:
        time.sleep(0.01)
    return time.perf_counter() - started


def _many(folder, lines):
    (files := folder / "in").mkdir()
    for n, line in enumerate(lines[:_MANY]):
        (files / f"{n}.jsonl").write_bytes(line + b"\n")
    deploy(folder, TABLES)
    (folder / "rollhouse.toml").write_text(_FOLLOWING.format(files))
    with rollhouse.open(folder) as house:
        house.sql("SELECT 1")
        alone = _share_of_a_core(_IDLE_SECONDS / 4)
        house._access.owner.sources.start()
        print(f"\n{_MANY:,} files of one event are taken in {_until(house, _MANY):.1f} s")
        time.sleep(30)  # Merges.
        print(f"  idle: {_share_of_a_core(_IDLE_SECONDS):.1%} of a core; before the source started, {alone:.1%}")
        delays = []
        for n, line in enumerate(lines[_MANY:], 1):
            with (files / (f"{n}.jsonl" if n % 2 else f"new {n}.jsonl")).open("ab") as file:
                file.write(line + b"\n")
            delays.append(_until(house, _MANY + n))
        print(f"  a new line or file is in after {statistics.median(delays):.2f} s, and {max(delays):.2f} s at most")


def _share_of_a_core(seconds):
    before = sum(os.times()[:2])
    time.sleep(seconds)
    return (sum(os.times()[:2]) - before) / seconds
