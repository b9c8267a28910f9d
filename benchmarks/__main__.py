import argparse
import os
import platform

from benchmarks import backfill, check, datasets, drain, load, unique

BENCHMARKS = {each.__name__.partition(".")[2]: each.run for each in (drain, load, backfill, check, datasets, unique)}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; all by default")
parser.add_argument("--events", type=int, default=1_000_000)
parser.add_argument("--runs", type=int, default=3)
arguments = parser.parse_args()
print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
for name in arguments.names or BENCHMARKS:
    BENCHMARKS[name](arguments.events, arguments.runs)
