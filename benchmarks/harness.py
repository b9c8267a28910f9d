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
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import rollhouse

COMMAND = [sys.executable, "-m", "rollhouse"]
RELEASE = "435594f"
"""The commit of the first release, which is measured beside the working tree."""


def apart(function, *args):
    """Call `function` in a fresh process, which has its own engine."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


@cache
def _release_source():
    folder = Path(sys.prefix, f"release-{RELEASE}")
    if not folder.exists():
        archive = subprocess.run(["git", "archive", RELEASE, "src"], capture_output=True, check=True).stdout
        folder.mkdir()
        subprocess.run(["tar", "-xC", folder], input=archive, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return str(folder / "src")


@contextmanager
def first_release():
    """The processes that are started inside are of the first release."""
    source = _release_source()
    with patch.dict(os.environ, PYTHONPATH=source), patch.object(sys, "path", [source, *sys.path]):
        yield


def with_release(contender):
    """Returns the contender under its name, and the same of the first release."""
    return {"Rollhouse": contender, "the first release": first_release()(contender)}


def deploy(folder, sql):
    (folder / "schema").mkdir(exist_ok=True)
    (folder / "schema" / "main.sql").write_text(sql)
    with rollhouse.open(folder) as house:
        house.apply()


def first_row(folder, sql):
    """For `apart`, which has the same release as the process that owns the warehouse."""
    with rollhouse.open(folder) as house:
        return house.sql(sql).rows[0]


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


@contextmanager
def reporting_steal():
    """On a virtual machine, say how much of the time that the cores wanted went to other guests."""

    def ticks():
        user, nice, system, _, _, irq, soft, steal = map(int, Path("/proc/stat").read_text().split()[1:9])
        return steal, user + nice + system + irq + soft + steal

    before = ticks()
    yield
    stolen, wanted = (now - then for now, then in zip(ticks(), before, strict=True))
    print(f"  steal time: {stolen / wanted:.0%}", flush=True)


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
    print(f"\n{title}; median of {runs}. The last column is its time over that of {next(iter(medians))}.")
    for name, median in medians.items():
        spread = f"{min(seconds[name]):.3f} to {max(seconds[name]):.3f}"
        rate = f"{events / median:10,.0f}/s" if events else ""
        print(
            f"  {name:56} {median:7.3f} s ({spread}) {rate} {median / next(iter(medians.values())):6.2f}x", flush=True
        )
    return medians


def alike(expected, contenders):
    """Returns `contenders` for `race`, all with the same totals."""
    return {name: (expected, each) for name, each in contenders.items()}
