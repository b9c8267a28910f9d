"""Draining a Kafka backlog, beside the engine's own reader and the consumer that a team would write itself."""

import gc
import json
import time
from contextlib import closing
from datetime import datetime
from functools import partial

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from benchmarks import kafka
from benchmarks.harness import apart, race, running
from benchmarks.workload import TABLES, TOTALS, make_events
from tests.front import Front

_TUNED = "kafka_max_block_size = 100000, kafka_flush_interval_ms = 1000, kafka_poll_timeout_ms = 20"


def run(count, runs):
    lines, expected = make_events(count)
    with kafka.topic(lines, count) as brokers:
        del lines
        contenders = {
            "Rollhouse": partial(with_rollhouse, brokers, count),
            "ENGINE = Kafka, defaults": partial(with_engine, brokers, count, "", None),
            "ENGINE = Kafka, tuned": partial(with_engine, brokers, count, _TUNED, kafka.FETCHING),
            "json.loads and clickhouse-connect, tuned": partial(own_consumer, brokers, count),
        }
        contenders = {name: (expected, each) for name, each in contenders.items()}
        race(f"Drain {count:,} events from Kafka", runs, contenders, events=count)


def with_rollhouse(brokers, count, folder):
    kafka.project(folder, brokers)
    with running(folder) as process:
        process.stderr.readline()  # It says that it is about to connect.
        started = time.perf_counter()
        totals = kafka.rollhouse_totals(folder, count)
        return time.perf_counter() - started, totals


def with_engine(brokers, count, settings, client, folder):
    with kafka.engine_reader(folder, brokers, settings, client) as (front, _):
        started = time.perf_counter()
        totals = kafka.engine_totals(front, count)
        return time.perf_counter() - started, totals


def own_consumer(brokers, count, folder):
    partitions = -(-count // kafka.EVENTS_PER_PARTITION)
    with closing(Front(folder)) as front:
        front.sql(TABLES)
        return apart(_consume, brokers, partitions, count, int(front.url.rpartition(":")[2]), folder.name)


def _consume(brokers, partitions, count, port, group):
    """It gets the fetch settings, batch size and garbage collection of Rollhouse, and waits for no rebalance."""
    import clickhouse_connect

    client = clickhouse_connect.get_client(host="127.0.0.1", port=port, compress=False, autogenerate_session_id=False)
    context = client.create_insert_context("events")
    names = context.column_names
    gc.freeze()
    gc.set_threshold(500_000)
    started = time.perf_counter()
    consumer = Consumer(
        {"bootstrap.servers": brokers, "group.id": group, "enable.auto.commit": False, **kafka.FETCHING}
    )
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
