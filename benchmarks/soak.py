"""Kafka and HTTP traffic with bad events, queries, changes, corrections, backups, kills, outages and a full disk.

It ends by comparing every table with its own count. `make soak` gives it the right to mount its small disk.
"""

import argparse
import errno
import itertools
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import httpx
from confluent_kafka import Producer

import rollhouse
from benchmarks.harness import COMMAND, memory, wait_until
from rollhouse.demo.broker import Broker
from tests.support import Run, bets_schema, kafka_engine, lines, make_bets, write_dataset, write_project

_BY_SPORT = """CREATE MATERIALIZED VIEW by_sport ENGINE = SummingMergeTree ORDER BY sport AS
    SELECT sport, count() AS n, sum(amount) AS total FROM bets GROUP BY sport;"""
_BASE = bets_schema(kafka_engine())
_SCHEMAS = [
    _BASE + _BY_SPORT,
    _BASE.replace("id % 2", "(id + 1) % 2") + _BY_SPORT,
    _BASE.replace("ORDER BY id", "ORDER BY (sport, id)"),
    _BASE.replace("ORDER BY day", "PARTITION BY toYYYYMM(day) ORDER BY day") + _BY_SPORT,
]
_BROKEN = [b'{"id": 1, "at": "2026-02-30 00:00:00"}', b'{"id": 1, "at": 1772359200, "sport": 300}', b'{"id": 1, "at']
_TRAFFIC = {"measures": ["bets"], "from": "2026-01-25"}
_BOUNDS = {
    "MiB of memory": 2000,
    "file descriptors": 1000,  # The engine keeps three for each thread that has run a query.
    "threads": 300,
    "parts of one table": 300,
    "MiB of journal": 32,
}


class Books:
    """The independent count."""

    def __init__(self):
        self.events = self.broken = 0
        self.counts, self.totals, self._lock, self._chance = Counter(), Counter(), threading.Lock(), random.Random(1)

    def take(self, size):
        with self._lock:
            bets, broken = make_bets(size, self.events), [each for each in _BROKEN if self._chance.random() < 0.03]
            self.events, self.broken = self.events + size, self.broken + len(broken)
            self.add(bets)
            return bets[0]["id"], lines(bets) + broken

    def add(self, bets):
        for bet in bets:
            self.counts[key := (bet["at"][:13], bet["sport"])] += 1
            self.totals[key] += Decimal(str(bet["amount"]))

    def by(self, part):
        found = defaultdict(lambda: (0, 0))
        for key, count in self.counts.items():
            found[part(*key)] = found[part(*key)][0] + count, found[part(*key)][1] + self.totals[key]
        return sorted((key, *values) for key, values in found.items())


class Soak:
    def __init__(self, project, logs, broker, backups):
        self.project, self.logs, self.broker, self.backups = project, logs, broker, backups
        self.books, self.done, self.producing = Books(), threading.Event(), threading.Lock()
        self.faults, self.answers, self.peaks, self.chance = Counter(), Counter(), defaultdict(dict), random.Random(2)
        self.schemas, self.started = itertools.cycle(_SCHEMAS), time.monotonic()
        self.corrected, self.exports = [], itertools.count(1 << 40, 50)
        """The bets of the day that is replaced, before all of the traffic's; and the first id of each export."""
        self.change()
        self.run = self.start()

    def start(self):
        return Run(self.logs, broker=self.broker, options=["--project", str(self.project)])

    def request(self, method, path, **options):
        with suppress(httpx.TransportError):
            reply = httpx.request(method, f"{self.run.http.base_url}{path}", trust_env=False, verify=False, **options)
            self.answers[reply.status_code] += 1
            assert reply.status_code in (200, 429, 503), reply.text
            return reply.json() if reply.is_success else None

    def produce(self):
        producer = Producer({"bootstrap.servers": self.broker.address, "log_level": 0})
        while not self.done.wait(0.05):
            with self.producing:
                for message in self.books.take(150)[1]:
                    producer.produce("events", message)
                assert producer.flush(120) == 0

    def post(self):
        while not self.done.wait(0.1):
            first, messages = self.books.take(20)
            options = {"content": b"\n".join(messages), "headers": {"Idempotency-Key": str(first)}, "timeout": 60}
            while not (reply := self.request("POST", "/v1/tables/bets/rows", **options)):
                time.sleep(0.3)
            assert reply == {"accepted": 20, "rejected": len(messages) - 20}, reply

    def ask(self):
        seen = 0
        while not self.done.wait(0.2):
            if reply := self.request("POST", "/v1/datasets/bets/query", json=_TRAFFIC, timeout=60):
                assert seen <= (seen := reply["rows"][0]["bets"]) <= self.books.events, "a reader saw a gap or a double"

    def watch(self):
        while not self.done.wait(2):
            pid, minute = self.run.process.pid, int(time.monotonic() - self.started) // 60
            with suppress(FileNotFoundError, ProcessLookupError):
                status = self.request("GET", "/v1/status", timeout=60) or {"tables": []}
                journal = sum(path.stat().st_size for path in self.project.glob(".rollhouse/journal.db*")) / 2**20
                files, threads = (len([*Path(f"/proc/{pid}/{name}").iterdir()]) for name in ("fd", "task"))
                parts = max((each["parts"] for each in status["tables"]), default=0)
                for name, value in zip(_BOUNDS, (memory(pid, "VmRSS"), files, threads, parts, journal), strict=True):
                    self.peaks[name][minute] = max(value, self.peaks[name].get(minute, 0))

    def command(self, *arguments):
        done = subprocess.run([*COMMAND, *arguments], cwd=self.project, capture_output=True)
        assert b"Traceback" not in done.stderr, done.stderr
        return done

    def apply(self):
        return self.command("apply", "--yes", "--allow-drop")

    def replace_and_erase(self, fault=lambda: None):
        export, file = (
            make_bets(50, next(self.exports), datetime(2026, 1, 20, tzinfo=UTC), 1),
            self.project / "export.jsonl",
        )
        file.write_bytes(b"\n".join(lines(export)))
        for arguments in (
            ["load", "bets", file, "--replace", "--from", "2026-01-20", "--to", "2026-01-21", "--yes"],
            ["erase", f"id={export[0]['id']}", "--yes"],
        ):
            with ThreadPoolExecutor(1) as pool:
                first = pool.submit(self.command, *arguments)
                time.sleep(self.chance.uniform(0.5, 3))
                fault()
            assert first.result().returncode == 0 or (done := self.command(*arguments)).returncode == 0, done.stderr
        self.corrected = export[1:]

    def kill_during_a_correction(self):
        self.replace_and_erase(self.kill)

    def change(self):
        write_project(self.project, next(self.schemas), 'keep_replaced_days = 0\nverify_every = "2m"')
        assert (done := self.apply()).returncode == 0, done.stderr

    def kill(self):
        assert self.run.alive, self.run.log
        self.run.kill()
        self.run = self.start()

    def kill_during_a_change(self):
        self.during_a_change(self.kill)

    def fill_the_disk_during_a_change(self):
        self.during_a_change(self.fill_the_disk)

    def during_a_change(self, fault):
        write_project(self.project, next(self.schemas))
        with ThreadPoolExecutor(1) as pool:
            applying = pool.submit(self.apply)
            time.sleep(self.chance.uniform(0.5, 4))
            fault()
            applying.result()
        assert (done := self.apply()).returncode == 0, done.stderr

    def back_up(self):
        """Restore the backup beside the traffic. It has to be one moment, in which every table agrees."""
        with tempfile.TemporaryDirectory() as copy, rollhouse.open(self.project) as house:
            before = house.sql("SELECT count() FROM archive").rows[0][0]
            house.backup(self.backups)
            with rollhouse.open(write_project(Path(copy), (self.project / "schema" / "main.sql").read_text())) as other:
                other.restore(self.backups)
                [(rows, ids)] = other.sql("SELECT count(), uniqExact(id) FROM archive").rows
                assert before <= rows == ids == other.sql("SELECT sum(n) FROM daily").rows[0][0] and other.verify().ok

    def kill_during_a_backup(self):
        with subprocess.Popen([*COMMAND, "backup", self.backups], cwd=self.project, stderr=subprocess.PIPE) as backup:
            time.sleep(self.chance.uniform(0.5, 2))
            self.kill()
            assert b"Traceback" not in backup.communicate()[1]

    def take_the_broker_down(self):
        with self.producing:  # A producer that retries may send an event twice, which is not what is tested.
            self.broker.go_down()
            time.sleep(self.chance.uniform(2, 12))
            self.broker.come_up()

    def fill_the_disk(self):
        filler, until = self.project / "filler", time.monotonic() + self.chance.uniform(4, 10)
        with filler.open("wb", buffering=0) as stream:
            while time.monotonic() < until:
                try:
                    stream.write(bytes(1 << 20))
                except OSError as error:
                    assert error.errno == errno.ENOSPC
                    time.sleep(0.05)
        filler.unlink()

    def go(self, seconds):
        """The last third has no kills, so that a leak would show."""
        faults = [self.change, self.take_the_broker_down, self.fill_the_disk, self.fill_the_disk_during_a_change]
        faults += [self.replace_and_erase, self.back_up]
        kills = [self.kill, self.kill_during_a_change, self.kill_during_a_correction, self.kill_during_a_backup]
        with ThreadPoolExecutor(8) as pool:
            workers = [pool.submit(each) for each in (self.produce, self.ask, self.watch, *[self.post] * 4)]
            try:
                while (elapsed := time.monotonic() - self.started) < seconds and not any(w.done() for w in workers):
                    time.sleep(self.chance.uniform(2, 12))
                    fault = self.chance.choice(faults + kills * (elapsed < seconds * 2 / 3))
                    print(f"{elapsed:5.0f} s, {self.books.events:,} events: {fault.__name__}", flush=True)
                    fault()
                    self.faults[fault.__name__] += 1
            finally:
                self.done.set()
        for worker in workers:
            worker.result()

    def judge(self):
        (books := self.books).add(self.corrected)
        with rollhouse.open(self.project) as house:
            wait_until(lambda: house.status().sources[0].lag == 0, every=1, seconds=120)
            hour = "left(toString({}), 13) || toString(sport)"
            for table, key, measures, part in [
                ("archive", hour.format("at"), "count(), sum(amount)", lambda at, sport: f"{at}{sport}"),
                ("hourly", hour.format("hour"), "sum(n), sum(total)", lambda at, sport: f"{at}{sport}"),
                ("daily", "toString(day)", "sum(n), sum(total)", lambda at, _: at[:10]),
                ("by_sport", "sport", "sum(n), sum(total)", lambda _, sport: sport),
            ]:
                if table != "by_sport" or _BY_SPORT in (self.project / "schema" / "main.sql").read_text():
                    assert sorted(house.sql(f"SELECT {key} AS k, {measures} FROM {table} GROUP BY k")) == books.by(
                        part
                    ), table
            ids = house.sql("SELECT uniqExact(id), max(id) + 1 FROM archive WHERE at >= '2026-01-25'")
            assert ids.rows == [(books.events, books.events)]
            assert sum(group.count for group in house.dead_letter_groups()) == books.broken
            assert house.verify().ok
            assert house.sql("SELECT name FROM system.detached_parts").rows == []
        self.run.stop()
        assert not [*self.project.glob(".rollhouse/engine/*/rollhouse_scratch_*")]
        assert not any("Traceback" in log.read_text() or "differs" in log.read_text() for log in self.logs.iterdir())
        print(f"Exact: {books.events:,} events and {books.broken:,} dead letters.\nFaults: {dict(self.faults)}")
        print(f"HTTP answers: {dict(self.answers)}")
        for name, bound in _BOUNDS.items():
            print(f"Most {name}, by minute: {' '.join(f'{value:.0f}' for value in self.peaks[name].values())}")
            assert max(self.peaks[name].values()) <= bound, f"more than {bound} {name}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak")
    parser.add_argument("--minutes", type=float, default=20)
    seconds, logs = parser.parse_args().minutes * 60, Path(tempfile.mkdtemp(prefix="rollhouse-soak-"))
    print(f"The logs are in {logs}", file=sys.stderr)
    with ExitStack() as stack:
        project = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2g", "soak", project], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", project])
        write_dataset(project, "bets", 'table = "archive"\ntime = "at"\nmeasures.bets = "count()"')
        broker = stack.enter_context(closing(Broker()))
        broker.create_topic("events", 16)
        soak = Soak(project, logs, broker, stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(lambda: soak.run.kill())
        soak.go(seconds)
        soak.judge()


if __name__ == "__main__":
    main()
