"""Mending one day in 365 by repair, erase and replace, beside a full rebuild of the tables that each changes."""

import statistics
import tempfile
import time
from pathlib import Path

import rollhouse
from benchmarks.harness import apart, deploy
from benchmarks.workload import TABLES

_SCHEMA = TABLES.replace("ORDER BY (event_time", "PARTITION BY toYYYYMM(event_time) ORDER BY (event_time").replace(
    "ORDER BY (country", "PARTITION BY toYYYYMM(hour) ORDER BY (country"
)
_FILL = """INSERT INTO events SELECT toDateTime('2025-01-01') + intDiv(number * 31536000, {0}), rand(1) % 500000,
    'click', '/product/' || toString(rand(2) % 5000), rand(3) % 10000, ['US', 'DE', 'FR', 'BR', 'JP'][rand(4) % 5 + 1],
    toDecimal64(rand(5) % 30000, 2) / 100 FROM numbers({0})"""
_DAY = "toDate(event_time) = '2025-06-15'"
_PERSON = 777_777
_SETTLED = "FINAL SETTINGS optimize_skip_merged_partitions = 1"
_ROLLUP, _BOTH = "a full rebuild of the rollup", "a full rebuild of the table and the rollup"


def run(count, runs):
    results = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as folder:
            results.append(apart(_once, Path(folder), count * 20))
    print(f"\nCorrections: one day in 365, of {count * 20:,} rows in monthly partitions; median of {runs}")
    medians = {name: statistics.median(each[name] for each in results) for name in results[0]}
    print(f"  {'':48} seconds  of the first  of the second")
    for name, seconds in medians.items():
        print(f"  {name:48} {seconds:7.2f} {seconds / medians[_ROLLUP]:13.2f} {seconds / medians[_BOTH]:14.2f}")


def _timed(house, work):
    """Return the seconds from each phase of `work` to its end, and from its start as "all"."""
    phases = {"all": time.perf_counter()}
    work(progress=lambda name, *_: phases.setdefault(name.split()[0], time.perf_counter()))
    ended = time.perf_counter()
    expected = house.sql("SELECT count(), sum(revenue) FROM events").rows
    if house.sql("SELECT countMerge(events), sumMerge(revenue) FROM hourly").rows != expected:
        raise SystemExit("the rollup does not equal the raw rows")
    house.sql("; ".join(f"OPTIMIZE TABLE {name} {_SETTLED}" for name in ("events", "hourly")))
    return {name: ended - began for name, began in phases.items()}


def _once(folder, count):
    other_view = _SCHEMA.replace("uniqState(user_id)", "uniqState(user_id + 1)")
    deploy(folder, _SCHEMA.replace("(event_time, user_id)", "(event_time, duration_ms)"))
    (folder / "rollhouse.toml").write_text("keep_replaced_days = 0")
    with rollhouse.open(folder) as house:
        house.sql(f"{_FILL.format(count)}; OPTIMIZE TABLE events FINAL")
        rebuilds = []
        for schema in (other_view, _SCHEMA):
            (folder / "schema" / "main.sql").write_text(schema)
            rebuilds.append(_timed(house, house.apply)["all"])
        export = folder / "export.csv"
        changed = f"revenue + 1 AS revenue, if(duration_ms < 10, {_PERSON}, user_id) AS user_id"
        export.write_bytes(house.export(f"SELECT * REPLACE ({changed}) FROM events WHERE {_DAY}"))
        ends = {"from_": "2025-06-15", "to": "2025-06-16"}
        replace = _timed(house, lambda **how: house.replace("events", export, **ends, **how))
        erase = _timed(house, lambda **how: house.erase("user_id", _PERSON, **how))
        house.sql(f"ALTER TABLE events DELETE WHERE {_DAY} AND duration_ms < 100")
        repair = _timed(house, lambda **how: house.verify(repair=True, **how))
    return {
        _ROLLUP: rebuilds[1],
        _BOTH: rebuilds[0],
        "load --replace": replace["all"],
        "erase": erase["all"],
        "verify --repair, once it has found the day": repair["patching"],
        "verify --repair, with its comparison of all days": repair["all"],
    }
