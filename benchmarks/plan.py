"""A `plan` with nothing to do, in a process that has the warehouse open, and from the command line."""

import subprocess
import sys
import time
from functools import partial

import rollhouse
from benchmarks.harness import alike, apart, race, with_release
from benchmarks.workload import TABLES

_OBJECTS = 42


def run(_, runs):
    for where, measure in {"in an open warehouse": _open, "from the command line": _command}.items():
        contenders = with_release(partial(_deployed, measure))
        race(f"Plan {_OBJECTS} objects with nothing to do, {where}", runs, alike((0,), contenders))


def _deployed(measure, folder):
    (folder / "schema").mkdir()
    for n in range(_OBJECTS // 3):
        sql = TABLES
        for word in ("TABLE events", "FROM events", "hourly"):
            sql = sql.replace(word, f"{word}_{n}")
        (folder / "schema" / f"{n}.sql").write_text(sql)
    return apart(measure, folder)


def _open(folder):
    with rollhouse.open(folder) as house:
        house.apply()
        house.plan()
        started = time.perf_counter()
        steps = house.plan().steps
        return time.perf_counter() - started, [len(steps)]


def _command(folder):
    command = [sys.executable, "-m", "rollhouse"]
    subprocess.run([*command, "apply"], cwd=folder, check=True, capture_output=True)
    started = time.perf_counter()
    lines = subprocess.check_output([*command, "plan"], cwd=folder).splitlines()
    return time.perf_counter() - started, [len(lines) - 1]
