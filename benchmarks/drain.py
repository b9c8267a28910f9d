"""Draining a Kafka backlog, beside the consumer that a team would write itself."""

import gc
import json
import os
import subprocess
import sys
import time
from contextlib import closing
from datetime import datetime
from functools import partial
from sqlite3 import connect

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

import rollhouse
from benchmarks.harness import apart, deploy, race
from benchmarks.workload import COLUMNS, TABLES, TOTALS, make_events
from rollhouse.demo.broker import Broker
from tests.front import Front

_EVENTS_PER_PARTITION = 15_625  # The test broker keeps about 5 MB a partition.


def run(count, runs):
    lines, expected = make_events(count)
    partitions = -(-count // _EVENTS_PER_PARTITION)
    with closing(Broker()) as broker:
        broker.create_topic("events", partitions)
        producer = Producer({"bootstrap.servers": broker.address, "queue.buffering.max.messages": 0})
        for n, line in enumerate(lines):
            producer.produce("events", line, partition=n // _EVENTS_PER_PARTITION)
        producer.flush()
        del lines, producer
        contenders = {
            "json.loads + clickhouse-connect, no fsync": partial(own_consumer, broker.address, partitions, count),
            "Rollhouse, exactly once and fsynced": partial(with_rollhouse, broker.address, count),
        }
        race("Drain from Kafka", count, runs, {name: (expected, each) for name, each in contenders.items()})


def with_rollhouse(brokers, count, folder):
    queue = f"""
        CREATE TABLE queue ({COLUMNS}) ENGINE = Kafka('{brokers}', 'events', '{folder.name}', 'JSONEachRow');
        CREATE MATERIALIZED VIEW queue_view TO events AS SELECT * FROM queue"""
    apart(deploy, folder, TABLES + queue)
    command = [sys.executable, "-m", "rollhouse", "run", "--port", "0"]
    environment = os.environ | {"ROLLHOUSE_KAFKA_BROKERS": brokers}
    with subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.PIPE) as process:
        try:
            process.stderr.readline()  # It says that it is about to connect.
            started = time.perf_counter()
            with rollhouse.open(folder) as house, closing(connect(folder / ".rollhouse/journal.db")) as journal:
                # Asking the journal how many messages are committed costs the shared cores next to nothing.
                committed = "SELECT max(json_extract(value, '$[0]')) FROM marks WHERE kind = 'messages'"
                while journal.execute(committed).fetchone()[0] != count:
                    time.sleep(0.02)
                house.sql("SYSTEM FLUSH LOGS")  # Waits at the fence for the last commit to reach the rollup.
                return time.perf_counter() - started, house.sql(TOTALS).rows[0]
        finally:
            process.terminate()


def own_consumer(brokers, partitions, count, folder):
    with closing(Front(folder)) as front:
        front.sql(TABLES)
        return apart(_consume, brokers, partitions, count, int(front.url.rpartition(":")[2]), folder.name)


def _consume(brokers, partitions, count, port, group):
    """It gets the fetch settings, batch size and garbage collection of Rollhouse, and waits for no rebalance."""
    import clickhouse_connect

    client = clickhouse_connect.get_client(host="127.0.0.1", port=port, compress=False)
    context = client.create_insert_context("events")
    names = context.column_names
    gc.freeze()
    gc.set_threshold(500_000)
    started = time.perf_counter()
    tuning = {"fetch.wait.max.ms": 50, "fetch.queue.backoff.ms": 10, "queued.min.messages": 200_000}
    consumer = Consumer({"bootstrap.servers": brokers, "group.id": group, "enable.auto.commit": False, **tuning})
    consumer.assign([TopicPartition("events", n, OFFSET_BEGINNING) for n in range(partitions)])
    rows = []
    while count:
        for message in consumer.consume(10_000, 0.02):
            event = json.loads(message.value())
            event["event_time"] = datetime.fromisoformat(event["event_time"] + "Z")
            rows.append([event[name] for name in names])
        if len(rows) >= min(count, 100_000):
            client.insert(data=rows, context=context)
            consumer.commit()
            count, rows = count - len(rows), []
    elapsed = time.perf_counter() - started
    consumer.close()
    return elapsed, client.query(TOTALS).result_rows[0]
