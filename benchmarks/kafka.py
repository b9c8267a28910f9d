"""What the Kafka benchmarks share: a topic, and the same pipeline in Rollhouse and under ENGINE = Kafka."""

import time
from contextlib import closing, contextmanager
from decimal import Decimal
from sqlite3 import connect

from confluent_kafka import Producer

import rollhouse
from benchmarks.harness import apart, deploy, wait_until
from benchmarks.workload import COLUMNS, DATASET, TABLES, TOTALS
from rollhouse.demo.broker import Broker
from tests.front import Front

EVENTS_PER_PARTITION = 15_625  # The test broker keeps about 5 MB a partition.
FETCHING = {"fetch.wait.max.ms": 20, "fetch.queue.backoff.ms": 10, "queued.min.messages": 200_000}
"""What Rollhouse tells librdkafka. The tuned peers get it too."""
PROMPT = "kafka_flush_interval_ms = 50, kafka_poll_timeout_ms = 10, kafka_consumer_reschedule_ms = 10"


@contextmanager
def topic(lines, count):
    """A broker with `lines` waiting in its topic `events`."""
    with closing(Broker()) as broker:
        broker.create_topic("events", -(-count // EVENTS_PER_PARTITION))
        producer = Producer({"bootstrap.servers": broker.address, "log_level": 0})
        for n, line in enumerate(lines):
            producer.produce("events", line, partition=n // EVENTS_PER_PARTITION)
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


def rollhouse_totals(folder, count):
    """Waits for `count` messages. Asking the journal costs the shared cores next to nothing."""
    committed = "SELECT max(json_extract(value, '$[0]')) FROM marks WHERE kind = 'messages'"
    with closing(connect(folder / ".rollhouse/journal.db")) as journal:
        wait_until(lambda: journal.execute(committed).fetchone()[0] == count, every=0.01)
    with rollhouse.open(folder) as house:
        while (found := house.sql(TOTALS).rows[0])[0] < count:
            pass
    return found


@contextmanager
def engine_reader(folder, brokers, settings="", client=None):
    """Gives the engine's process as it starts to read, and the seconds that it took to start, less its DDL."""
    started = time.perf_counter()
    with closing(Front(folder, kafka=client or {})) as front:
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
