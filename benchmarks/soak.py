"""Every way in and out at once, with bad events, changes, corrections, backups, kills, outages and a full disk.

It ends by comparing every table with its own count. `make soak` gives it the right to mount its small disk.
"""

import argparse
import errno
import gzip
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
from functools import partial
from pathlib import Path

import httpx
from confluent_kafka import Producer

import rollhouse
from benchmarks.harness import COMMAND, memory, wait_until
from benchmarks.soak_books import ORDERS, Books, Orders
from rollhouse.demo.broker import Broker
from tests.support import Run, bets_schema, kafka_engine, lines, make_bets, write_dataset, write_project

_BY_SPORT = """CREATE MATERIALIZED VIEW by_sport ENGINE = SummingMergeTree ORDER BY sport AS
    SELECT sport, count() AS n, sum(amount) AS total FROM bets GROUP BY sport;"""
_BASE = bets_schema(kafka_engine()) + ORDERS
_SCHEMAS = [
    _BASE + _BY_SPORT,
    _BASE.replace("id % 2", "(id + 1) % 2") + _BY_SPORT,
    _BASE.replace("ORDER BY id", "ORDER BY (sport, id)"),
    _BASE.replace("ORDER BY day", "PARTITION BY toYYYYMM(day) ORDER BY day") + _BY_SPORT,
]
_SETTINGS = """keep_replaced_days = 0
verify_every = "2m"
sources.bets.files = ["{0}/bets.log", "{0}/drops/*.jsonl.gz"]
sources.order_changes.envelope = "debezium"
"""
_FROM_ROLLUPS = "SELECT count() FROM archive WHERE at >= '2026-01-25'"
_TRAFFIC = {"measures": ["bets"], "from": "2026-01-25"}
_BOUNDS = {
    "MiB of memory": 2000,
    "file descriptors": 1000,  # The engine keeps three for each thread that has run a query.
    "threads": 300,
    "parts of one table": 300,
    "MiB of journal": 32,
}


class Soak:
    def __init__(self, project, logs, broker, backups, files):
        self.project, self.logs, self.broker, self.backups, self.files = project, logs, broker, backups, files
        self.orders = Orders()
        (files / "drops").mkdir()
        self.books, self.done, self.producing = Books(), threading.Event(), threading.Lock()
        self.faults, self.answers, self.peaks, self.chance = Counter(), Counter(), defaultdict(dict), random.Random(2)
        self.schemas, self.started = itertools.cycle(_SCHEMAS), time.monotonic()
        self.corrected, self.exports = [], itertools.count(1 << 40, 50)
        """The bets of the day that is replaced, before all of the traffic's; and the first id of each export."""
        self.change()
        self.run = self.start()

    def start(self):
        return Run(self.logs, broker=self.broker, options=["--project", str(self.project), "--clickhouse-port", "0"])

    def request(self, method, path, **options):
        with suppress(httpx.TransportError):
            reply = httpx.request(method, f"{self.run.http.base_url}{path}", trust_env=False, verify=False, **options)
            self.answers[reply.status_code] += 1
            assert reply.status_code in (200, 202, 429, 503), reply.text
            return reply.json() if reply.is_success else None

    def as_a_driver(self, body, **params):
        """ClickHouse's clients send again after 429, and after 500 and above."""
        with suppress(httpx.TransportError):
            options = {"content": body, "params": params, "timeout": 60, "trust_env": False, "verify": False}
            reply = httpx.post(self.run.clickhouse_url, **options)
            self.answers[f"ClickHouse's {reply.status_code}"] += 1
            assert reply.status_code in (200, 429, 500, 503), reply.text
            return reply if reply.is_success else None

    def produce(self):
        producer = Producer({"bootstrap.servers": self.broker.address, "log_level": 0})
        while not self.done.wait(0.05):
            with self.producing:
                for message in self.books.take(150)[1]:
                    producer.produce("events", message)
                for _ in range(20):
                    producer.produce("orders", self.orders.change())  # To any partition, so they come out of order.
                assert producer.flush(120) == 0

    def write_files(self):
        """Append to a log, rotate it, and drop packed files into a folder."""
        log = self.files / "bets.log"
        for n in itertools.takewhile(lambda _: not self.done.wait(0.2), itertools.count(1)):
            data = b"".join(line + b"\n" for line in self.books.take(30)[1])
            with log.open("ab", buffering=0) as stream:
                stream.write(data[:100])
                stream.write(data[100:])
            if n % 100 == 0:
                log.rename(f"{log}.{n // 100}")
            if n % 25 == 0:
                (whole := self.files / "drop").write_bytes(gzip.compress(b"\n".join(self.books.take(200)[1])))
                whole.rename(self.files / "drops" / f"{n}.jsonl.gz")

    def insert(self):
        while not self.done.wait(0.2):
            first, messages = self.books.take(20)
            statement = b"INSERT INTO bets FORMAT JSONEachRow\n" + b"\n".join(messages)
            while not self.as_a_driver(statement, insert_deduplication_token=first):
                time.sleep(0.3)

    def post(self, waits=True):
        while not self.done.wait(0.1):
            first, messages = self.books.take(20)
            options = {"content": b"\n".join(messages), "headers": {"Idempotency-Key": str(first)}, "timeout": 60}
            while not (reply := self.request("POST", f"/v1/tables/bets/rows?wait={str(waits).lower()}", **options)):
                time.sleep(0.3)
            assert not waits or reply == {"accepted": 20, "rejected": len(messages) - 20}, reply

    def ask(self):
        seen = 0
        while not self.done.wait(0.2):
            if reply := self.request("POST", "/v1/datasets/bets/query", json=_TRAFFIC, timeout=60):
                assert seen <= (seen := reply["rows"][0]["bets"]) <= self.books.events, "a reader saw a gap or a double"
            if reply := self.as_a_driver(_FROM_ROLLUPS):
                assert seen <= (seen := int(reply.text)) <= self.books.events, "SQL saw a gap or a double"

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
        write_project(self.project, next(self.schemas), _SETTINGS.format(self.files))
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
            files = (self.project / name for name in ("schema/main.sql", "rollhouse.toml"))
            with rollhouse.open(write_project(Path(copy), *(path.read_text() for path in files))) as other:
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
        senders = [self.produce, self.write_files, self.insert, partial(self.post, waits=False), *[self.post] * 3]
        with ThreadPoolExecutor(9) as pool:
            workers = [pool.submit(each) for each in (self.ask, self.watch, *senders)]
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
            wait_until(lambda: all(each.lag == 0 for each in house.status().sources), every=1, seconds=120)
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
            for query in ("count(), sum(cents) FROM orders FINAL", "sum(n), sum(cents) FROM by_status"):
                assert sorted(house.sql(f"SELECT status, {query} GROUP BY status")) == self.orders.by_status(), query
            ids = house.sql("SELECT uniqExact(id), max(id) + 1 FROM archive WHERE at >= '2026-01-25'")
            assert ids.rows == [(books.events, books.events)]
            assert sum(group.count for group in house.dead_letter_groups()) == books.broken
            assert house.verify().ok
            assert house.sql("SELECT name FROM system.detached_parts").rows == []
        self.run.stop()
        assert not [*self.project.glob(".rollhouse/engine/*/rollhouse_scratch_*")]
        assert not any("Traceback" in log.read_text() or "differs" in log.read_text() for log in self.logs.iterdir())
        print(f"Exact: {books.events:,} events, {self.orders.changes:,} changes and {books.broken:,} dead letters.")
        print(f"Faults: {dict(self.faults)}\nHTTP answers: {dict(self.answers)}")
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
        broker.create_topic("orders", 4)
        backups, files = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
        soak = Soak(project, logs, broker, backups, files)
        stack.callback(lambda: soak.run.kill())
        soak.go(seconds)
        soak.judge()


if __name__ == "__main__":
    main()
