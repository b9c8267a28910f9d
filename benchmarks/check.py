"""How the time of `check` grows with the project."""

import statistics
import tempfile
import time
from pathlib import Path

import rollhouse
from benchmarks.workload import TABLES

_CHAIN = """
    CREATE TABLE daily (day Date, events AggregateFunction(count)) ENGINE = AggregatingMergeTree ORDER BY day;
    CREATE MATERIALIZED VIEW daily_view TO daily AS
    SELECT toDate(hour) AS day, countMergeState(events) AS events FROM hourly WHERE day > today() GROUP BY day;"""


def run(count, runs):
    print(f"\nCheck: median of {runs}")
    for statements in (50, 200, 800):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "schema").mkdir()
            for n in range(statements // 5):
                sql = TABLES + _CHAIN
                for word in ("TABLE events", "FROM events", "hourly", "daily"):
                    sql = sql.replace(word, f"{word}_{n}")
                Path(folder, "schema", f"{n}.sql").write_text(sql)
            seconds = []
            for _ in range(runs):
                started = time.perf_counter()
                findings = rollhouse.open(folder).check()
                seconds.append(time.perf_counter() - started)
        if [finding.rule for finding in findings] != ["depends-on-clock"] * (statements // 5):
            raise SystemExit(f"unexpected findings: {findings[:3]}")
        median = statistics.median(seconds)
        print(f"  {statements:4} statements {median:6.2f} s {1000 * median / statements:6.1f} ms each")
