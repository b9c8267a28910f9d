"""Running contenders side by side."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import rollhouse

COMMAND = [sys.executable, "-m", "rollhouse"]


def apart(function, *args):
    """Call `function` in a fresh process, which has its own engine."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def deploy(folder, sql):
    (folder / "schema").mkdir(exist_ok=True)
    (folder / "schema" / "main.sql").write_text(sql)
    with rollhouse.open(folder) as house:
        house.apply()


@contextmanager
def running(folder):
    """A real `rollhouse run`, which has only just been started."""
    with subprocess.Popen([*COMMAND, "run", "--port", "0"], cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def port_of(process):
    return next(int(line.rpartition(":")[2]) for line in process.stderr if "listening on" in line)


def wait_until(condition, *, every=0.02, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"no result after {seconds} s")
        time.sleep(every)


def memory(pid=None, field="VmHWM"):
    """A process's peak in MiB, or with VmRSS what it has now."""
    found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid or os.getpid()}/status").read_text())
    return int(found[1]) / 1024 if found else 0


def race(title, runs, contenders, *, events=None):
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
    print(f"\n{title}; median of {runs}. The last column is its time over Rollhouse's.")
    for name, median in medians.items():
        spread = f"{min(seconds[name]):.3f} to {max(seconds[name]):.3f}"
        rate = f"{events / median:10,.0f}/s" if events else ""
        print(f"  {name:46} {median:7.3f} s ({spread}) {rate} {median / medians['Rollhouse']:6.2f}x", flush=True)
    return medians
