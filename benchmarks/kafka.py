"""What the Kafka benchmarks share: a topic, and the same pipeline in Rollhouse and under ENGINE = Kafka."""

import atexit
import json
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from decimal import Decimal
from functools import cache
from http.client import HTTPConnection
from pathlib import Path
from sqlite3 import connect

from confluent_kafka import Producer

import rollhouse
from benchmarks.harness import apart, deploy, first_row, port_of, running, wait_until
from benchmarks.workload import COLUMNS, DATASET, TABLES, TOTALS
from tests.apache_kafka.cluster import Cluster, Topics
from tests.front import Front

PARTITIONS = 8
FETCHING = {"fetch.wait.max.ms": 20, "fetch.queue.backoff.ms": 10, "queued.min.messages": 200_000}
"""Settings of librdkafka like those of Rollhouse. The tuned peers get them too."""


def prompt(flush, poll):
    """The engine's settings for low latency, in milliseconds."""
    return f"kafka_flush_interval_ms = {flush}, kafka_poll_timeout_ms = {poll}, kafka_consumer_reschedule_ms = {poll}"


@cache
def _cluster():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    atexit.register((cluster := Cluster(Path(folder))).close)
    return cluster


@contextmanager
def topic(lines, partitions=PARTITIONS, name="events"):
    """Apache Kafka, with `lines` waiting in its topic `name`."""
    with closing(Topics(_cluster().address)) as broker:
        broker.create_topic(name, partitions)
        producer = Producer({"bootstrap.servers": broker.address, "log_level": 0})
        for n, line in enumerate(lines):
            producer.produce(name, line, partition=n % partitions)
            if n % 50_000 == 0:
                producer.flush()
        producer.flush()
        del producer
        yield broker.address


def queue(brokers, folder, settings=""):
    """Each contender has a group of its own."""
    engine = f"Kafka('{brokers}', 'events', '{folder.name}', 'JSONEachRow') {settings and 'SETTINGS'} {settings}"
    view = "CREATE MATERIALIZED VIEW queue_view TO events AS SELECT * FROM queue"
    return f"CREATE TABLE queue ({COLUMNS}) ENGINE = {engine};", view


def project(folder, brokers):
    (folder / "datasets").mkdir()
    (folder / "datasets" / "events.toml").write_text(DATASET)
    apart(deploy, folder, TABLES + "".join(queue(brokers, folder)))


def wait_for_rollhouse(folder, count):
    """Waits until `count` messages are committed and attached, at next to no cost to the shared cores."""
    committed = "SELECT max(json_extract(value, '$[0]')) FROM marks WHERE kind = 'messages'"
    with closing(connect(folder / ".rollhouse/journal.db")) as journal:
        wait_until(lambda: journal.execute(committed).fetchone()[0] == count, every=0.01)
    wait_until(lambda: not any(folder.glob(".rollhouse/engine/store/*/*/detached/*")), every=0.002)


def drain(folder, count, clock=lambda process: time.perf_counter()):
    """Returns the seconds from creating the consumer of the table `queue` until `count` messages are stored."""
    apart(_switch, folder, "pause")
    with running(folder) as process, ThreadPoolExecutor(1) as pool:
        port_of(process)
        pool.submit(apart, _switch, folder, "resume")
        process.stderr.readline()  # It says that it is about to connect.
        started = clock(process)
        wait_for_rollhouse(folder, count)
        return clock(process) - started


def _switch(folder, command):
    with rollhouse.open(folder) as house:
        getattr(house, command)("queue")


def rollhouse_totals(folder):
    return apart(first_row, folder, TOTALS)


@contextmanager
def dashboard(port):
    """Gives a function that asks `rollhouse run` over HTTP how many events its rollup has."""
    with closing(HTTPConnection("127.0.0.1", port)) as http:

        def visible():
            http.request("POST", "/v1/datasets/events/query", '{"measures": ["events"]}')
            return json.load(http.getresponse())["rows"][0]["events"]

        yield visible


@contextmanager
def engine_reader(folder, brokers, settings=""):
    """Gives the engine's process as it starts to read, and the seconds that it took to start, less its DDL."""
    started = time.perf_counter()
    with closing(Front(folder, kafka=FETCHING)) as front:
        starting = time.perf_counter() - started
        table, view = queue(brokers, folder, settings)
        front.sql(TABLES + table)
        front.sql(view)
        yield front, starting


def engine_totals(front, count):
    wait_until(lambda: int(front.sql("SELECT count() FROM events")) >= count, every=0.05)
    while int((found := front.sql(TOTALS).split())[0]) < count:
        pass
    return int(found[0]), Decimal(found[1])
