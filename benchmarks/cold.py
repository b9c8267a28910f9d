"""From starting the process until the events that wait are in the rollup."""

import time
from functools import partial

from benchmarks import kafka
from benchmarks.harness import race, running
from benchmarks.workload import make_events

_COUNT = 50_000


def run(_, runs):
    lines, expected = make_events(_COUNT)
    with kafka.topic(lines, _COUNT) as brokers:
        contenders = {
            "Rollhouse": partial(_with_rollhouse, brokers),
            "ENGINE = Kafka, defaults": partial(_with_engine, brokers, "", None),
            "ENGINE = Kafka, tuned": partial(_with_engine, brokers, kafka.PROMPT, kafka.FETCHING),
        }
        race(f"Cold start with {_COUNT:,} events", runs, {name: (expected, each) for name, each in contenders.items()})


def _with_rollhouse(brokers, folder):
    kafka.project(folder, brokers)
    started = time.perf_counter()
    with running(folder) as process:
        process.stderr.readline()
        totals = kafka.rollhouse_totals(folder, _COUNT)
        return time.perf_counter() - started, totals


def _with_engine(brokers, settings, client, folder):
    with kafka.engine_reader(folder, brokers, settings, client) as (front, starting):
        started = time.perf_counter()
        totals = kafka.engine_totals(front, _COUNT)
        return starting + time.perf_counter() - started, totals
