import argparse
import os
import platform

from benchmarks import (
    backfill,
    backup,
    check,
    clickhouse,
    cold,
    corrections,
    datasets,
    drain,
    follow,
    latency,
    load,
    neighbours,
    plan,
    protobuf,
    requests,
    rewriting,
    scale,
    shapes,
    trickle,
    unique,
    updates,
    watched,
)
from benchmarks.harness import reporting_steal

MODULES = (
    latency,
    cold,
    drain,
    protobuf,
    watched,
    requests,
    shapes,
    load,
    follow,
    unique,
    updates,
    trickle,
    neighbours,
    check,
    plan,
    clickhouse,
    datasets,
    rewriting,
    scale,
    backfill,
    corrections,
    backup,
)
BENCHMARKS = {each.__name__.partition(".")[2]: each.run for each in MODULES}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; all by default")
parser.add_argument("--events", type=int, default=1_000_000)
parser.add_argument("--runs", type=int, default=3)
arguments = parser.parse_args()
print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
for name in [name for name in os.environ if name.startswith("ROLLHOUSE_")]:
    del os.environ[name]
for name in arguments.names or BENCHMARKS:
    with reporting_steal():
        BENCHMARKS[name](arguments.events, arguments.runs)
