"""Projects, processes and events for the tests."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from urllib.parse import urlsplit

import httpx
from confluent_kafka import Producer

COMMAND = [sys.executable, "-m", "rollhouse"]


def write_project(folder, sql, toml=None):
    (folder / "schema").mkdir(parents=True, exist_ok=True)
    (folder / "schema" / "main.sql").write_text(sql)
    if toml is not None:
        (folder / "rollhouse.toml").write_text(toml)
    return folder


def write_dataset(folder, name, toml):
    (folder / "datasets").mkdir(parents=True, exist_ok=True)
    (folder / "datasets" / f"{name}.toml").write_text(toml)


def despite(rules, sql):
    """`sql`, with the rules that it breaks on purpose silenced."""
    return sql.replace("CREATE MATERIALIZED", f"/* rollhouse: ignore {rules} */ CREATE MATERIALIZED")


def cli(project, *args, stdin=b"", env=None, expect=0):
    done = subprocess.run(
        [*COMMAND, *map(str, args)],
        cwd=project,
        input=stdin,
        capture_output=True,
        env=os.environ | (env or {}),
    )
    done.stdout, done.stderr = done.stdout.decode(errors="replace"), done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    assert expect is None or done.returncode == expect, done.stdout + done.stderr
    return done


def wait_for(probe, expected, seconds=60):
    deadline = time.monotonic() + seconds
    while (found := probe()) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert found == expected


def emptied(url, monkeypatch):
    monkeypatch.setenv("ROLLHOUSE_URL", url)
    address = urlsplit(url)
    login = address.username or "default", os.environ.get("ROLLHOUSE_TEST_PASSWORD", address.password or "")
    monkeypatch.setenv("ROLLHOUSE_PASSWORD", login[1])
    with httpx.Client(
        base_url=f"{address.scheme}://{address.netloc.rpartition('@')[2]}", auth=login, trust_env=False, timeout=60
    ) as http:
        names = http.post(
            "/", content="SELECT name FROM system.databases WHERE lower(name) NOT IN ('system', 'information_schema')"
        )
        for sql in [
            *(f"DROP DATABASE `{name}` SYNC SETTINGS check_table_dependencies = 0" for name in names.text.splitlines()),
            "CREATE DATABASE default",
        ]:
            http.post("/", content=sql).raise_for_status()


def let_workers_read_the_settings():
    """On a server, no command passes through `run`."""
    time.sleep(4 if os.environ.get("ROLLHOUSE_URL") else 0)


class Run:
    """A real `rollhouse run`."""

    def __init__(self, project, *, broker=None, env=None, prefix=(), options=(), wait=True):
        self.project = project
        self._log = project / f"run-{time.monotonic_ns()}.log"
        brokers = {"ROLLHOUSE_KAFKA_BROKERS": broker.address} if broker else {}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, *COMMAND, "run", "--port", "0", *options],
                cwd=project,
                stderr=log,
                env=os.environ | brokers | (env or {}),
                start_new_session=True,
            )
        self.http = httpx.Client(timeout=60, trust_env=False)
        if wait:
            assert self.started(), self.log

    @property
    def log(self):
        return self._log.read_text()

    @property
    def alive(self):
        return self.process.poll() is None

    def started(self):
        wait_for(lambda: "listening on" in self.log or not self.alive, True)
        if found := re.search(r"listening on ([^\s\"]+)", self.log):
            self.http.base_url = found[1]
        return bool(found)

    @property
    def clickhouse_url(self):
        return re.search(r"interface is at ([^\s\"]+)", self.log)[1]

    def post(self, table, body, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return self.http.post(f"/v1/tables/{table}/rows", content=body, headers=headers)

    def stop(self):
        self.process.terminate()
        assert self.process.wait(40) == 0, self.log
        assert "Traceback" not in self.log, self.log

    def kill(self):
        if self.alive:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.http.close()


def produce(broker, topic, messages, **options):
    producer = Producer({"bootstrap.servers": broker.address, "log_level": 0, "sticky.partitioning.linger.ms": 0})
    errors = []
    for message in messages:
        producer.produce(topic, message, on_delivery=lambda error, _: errors.append(error), **options)
    assert (producer.flush(30), set(map(str, filter(None, errors)))) == (0, set())


def kafka_engine(topic="events", format="JSONEachRow", more=""):
    return (
        f"ENGINE = Kafka SETTINGS kafka_broker_list = '127.0.0.1:1', kafka_topic_list = '{topic}', "
        f"kafka_group_name = 'readers', kafka_format = '{format}'{more}"
    )


def lines(events):
    return [json.dumps(event).encode() for event in events]


def bets_schema(engine="ENGINE = Null"):
    """A fan-out to a partitioned archive and a chain, with two views into one table."""
    return f"""
        CREATE TABLE bets (id UInt64, at DateTime, sport UInt8, amount Decimal(12, 2)) {engine};
        CREATE TABLE archive (id UInt64, at DateTime, sport UInt8, amount Decimal(12, 2), seen DateTime DEFAULT now())
        ENGINE = MergeTree PARTITION BY toYYYYMM(at) ORDER BY id;
        CREATE MATERIALIZED VIEW archive_view TO archive AS SELECT id, at, sport, amount FROM bets;
        CREATE TABLE hourly (hour DateTime, sport UInt8, n UInt64, total Decimal(38, 2))
        ENGINE = SummingMergeTree ORDER BY (hour, sport);
        CREATE MATERIALIZED VIEW hourly_odd TO hourly AS
        SELECT toStartOfHour(at) AS hour, sport, count() AS n, sum(amount) AS total FROM bets
        WHERE id % 2 = 1 GROUP BY hour, sport;
        CREATE MATERIALIZED VIEW hourly_even TO hourly AS
        SELECT toStartOfHour(at) AS hour, sport, count() AS n, sum(amount) AS total FROM bets
        WHERE id % 2 = 0 GROUP BY hour, sport;
        CREATE TABLE daily (day Date, n UInt64, total Decimal(38, 2)) ENGINE = SummingMergeTree ORDER BY day;
        CREATE MATERIALIZED VIEW daily_view TO daily AS
        SELECT toDate(hour) AS day, sum(n) AS n, sum(total) AS total FROM hourly GROUP BY day;
    """


def make_bets(count, first=0, start=datetime(2026, 1, 25, tzinfo=UTC), days=12):
    chance = random.Random(first)
    return [
        {
            "id": first + n,
            "at": f"{start + timedelta(seconds=chance.randrange(int(days * 86400))):%Y-%m-%d %H:%M:%S}",
            "sport": chance.randrange(4),
            "amount": chance.randrange(1, 100_000) / 100,
        }
        for n in range(count)
    ]


def add_up(bets, key):
    """Counts and amounts by key, computed without ClickHouse."""
    counts, totals = Counter(), Counter()
    for bet in bets:
        counts[key(bet)] += 1
        totals[key(bet)] += Decimal(str(bet["amount"]))
    return sorted((group, counts[group], totals[group]) for group in counts)


def assert_bets_exact(house, bets):
    assert [id for (id,) in house.sql("SELECT id FROM archive ORDER BY id")] == sorted(bet["id"] for bet in bets)
    hourly = "SELECT left(toString(hour), 13) || toString(sport) AS k, sum(n), sum(total) FROM hourly GROUP BY k"
    assert sorted(house.sql(hourly)) == add_up(bets, lambda bet: bet["at"][:13] + str(bet["sport"]))
    daily = "SELECT toString(day) AS k, sum(n), sum(total) FROM daily GROUP BY k"
    assert sorted(house.sql(daily)) == add_up(bets, lambda bet: bet["at"][:10])


def count(house, table):
    return house.sql(f"SELECT count() FROM {table}").rows[0][0]


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
