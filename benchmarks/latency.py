"""From producing an event until a reader sees it in the rollup."""

import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection

from confluent_kafka import Producer

from benchmarks import kafka
from benchmarks.harness import port_of, race, running, wait_until
from benchmarks.workload import TOTALS, make_events

_RATE, _SECONDS, _TICK = 5000, 15, 0.005
_ASK_EVERY = 0.02


def run(_, runs):
    lines, expected = make_events(_RATE * _SECONDS)
    contenders = {
        "Rollhouse": _rollhouse,
        "ENGINE = Kafka, defaults": partial(_engine, "", None),
        "ENGINE = Kafka, 200 ms flush": partial(_engine, "kafka_flush_interval_ms = 200", None),
        "ENGINE = Kafka, tuned": partial(_engine, kafka.PROMPT, kafka.FETCHING),
    }
    contenders = {name: (expected, partial(_measure, each, lines)) for name, each in contenders.items()}
    race(f"Produce to visible, p99 at {_RATE:,} events/s", runs, contenders)


@contextmanager
def _rollhouse(folder, brokers):
    kafka.project(folder, brokers)
    with running(folder) as process, closing(HTTPConnection("127.0.0.1", port_of(process))) as http:

        def visible():
            http.request("POST", "/v1/datasets/events/query", '{"measures": ["events"]}')
            return json.load(http.getresponse())["rows"][0]["events"]

        yield visible, partial(kafka.rollhouse_totals, folder)


@contextmanager
def _engine(settings, client, folder, brokers):
    with kafka.engine_reader(folder, brokers, settings, client) as (front, _):
        yield lambda: int(front.sql(TOTALS).split()[0]), partial(kafka.engine_totals, front)


def _measure(contender, lines, folder):
    """With one partition, a count tells which events are visible. The first event warms the reader up."""
    with kafka.topic(lines[:1], 1) as brokers, contender(folder, brokers) as (visible, totals):
        producer = Producer({"bootstrap.servers": brokers, "linger.ms": 0, "log_level": 0})
        producer.list_topics("events")
        wait_until(visible)
        sent, delays = [], []

        def send():
            started = time.perf_counter()
            while len(sent) < len(lines) - 1:
                time.sleep(_TICK)
                now = time.perf_counter()
                for line in lines[1 + len(sent) : 1 + int((now - started) * _RATE)]:
                    sent.append(now)
                    producer.produce("events", line)
            producer.flush()

        def look():
            count, now = visible() - 1, time.perf_counter()
            delays.extend(now - at for at in sent[len(delays) : count])
            return len(delays) == len(lines) - 1

        with ThreadPoolExecutor(1) as pool:
            pool.submit(send)
            wait_until(look, every=_ASK_EVERY, seconds=_SECONDS + 60)
        return statistics.quantiles(delays, n=100)[98], totals(len(lines))
