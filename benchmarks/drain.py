"""Draining a Kafka backlog, beside the engine's own reader and the consumer that a team would write itself."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from benchmarks import kafka
from benchmarks.harness import alike, race, with_release
from benchmarks.workload import TABLES, make_events
from tests.front import Front

_TUNED = "kafka_max_block_size = 100000, kafka_flush_interval_ms = 200, kafka_poll_timeout_ms = 20"
_TWO = f"{_TUNED}, kafka_num_consumers = 2, kafka_thread_per_consumer = 1"


def run(count, runs):
    lines, expected = make_events(count)
    with kafka.topic(lines) as brokers:
        del lines
        contenders = {
            **with_release(partial(_with_rollhouse, brokers, count)),
            "ENGINE = Kafka, tuned": partial(_with_engine, brokers, count, _TUNED),
            "ENGINE = Kafka, tuned, two consumers": partial(_with_engine, brokers, count, _TWO),
            "json.loads and clickhouse-connect, tuned, two processes": partial(_own_consumers, brokers, count),
        }
        race(f"Drain {count:,} events from Kafka", runs, alike(expected, contenders), events=count)


def consumer(brokers, folder, front, count, partitions=()):
    arguments = brokers, folder.name, front.url.rpartition(":")[2], count, *partitions
    command = [sys.executable, "-P", Path(__file__).with_name("consumer.py"), *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _with_rollhouse(brokers, count, folder):
    kafka.project(folder, brokers)
    return kafka.drain(folder, count), kafka.rollhouse_totals(folder)


def _with_engine(brokers, count, settings, folder):
    with kafka.engine_reader(folder, brokers, settings) as (front, _):
        started = time.perf_counter()
        totals = kafka.engine_totals(front, count)
        return time.perf_counter() - started, totals


def _own_consumers(brokers, count, folder):
    with closing(Front(folder)) as front, ExitStack() as stack:
        front.sql(TABLES)
        shares = [(len(range(n, count, 2)), range(n, kafka.PARTITIONS, 2)) for n in range(2)]
        processes = [stack.enter_context(consumer(brokers, folder, front, *share)) for share in shares]
        for each in processes:
            each.stdout.readline()
        started = time.perf_counter()
        for each in processes:
            print(json.dumps(kafka.FETCHING), file=each.stdin, flush=True)
        for each in processes:
            each.stdout.readline()
        return time.perf_counter() - started, kafka.engine_totals(front, count)
