"""The template `cdc` against PostgreSQL, Debezium on Kafka Connect, and Apache Kafka."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import psycopg
import pytest
from apache_kafka.debezium import Connect, Postgres
from support import wait_for

import rollhouse
from rollhouse.project.template import create_project

pytestmark = pytest.mark.apache_kafka

TRUTH = "SELECT placed, status, count(*), sum(amount) FROM orders GROUP BY 1, 2 ORDER BY 1, 2"
ROLLUP = "SELECT day, status, sum(orders) AS n, sum(revenue) FROM daily_orders GROUP BY ALL HAVING n != 0 ORDER BY 1, 2"
STATEMENTS = [
    "INSERT INTO orders VALUES (%(id)s, %(status)s, %(cents)s / 100.0, '2026-03-01'::date + %(day)s) ON CONFLICT DO NOTHING",
    "UPDATE orders SET status = %(status)s WHERE id = %(id)s",
    "UPDATE orders SET amount = %(cents)s / 100.0, placed = '2026-03-01'::date + %(day)s WHERE id = %(id)s",
    "UPDATE orders SET amount = amount + 1 WHERE id BETWEEN %(id)s AND %(id)s + 3",
    "UPDATE orders SET id = %(other)s WHERE id = %(id)s",
    "DELETE FROM orders WHERE id = %(id)s",
]


def write_at_random(postgres, seed, stop):
    """Transactions of several statements, some of them rolled back. Returns how many were committed."""
    chance, committed = random.Random(seed), 0
    with postgres.connect() as connection:
        connection.execute("SET deadlock_timeout = '20ms'")
        while not stop.is_set():
            with suppress(psycopg.errors.UniqueViolation, psycopg.errors.DeadlockDetected), connection.transaction():
                for statement in chance.choices(STATEMENTS, [4, 2, 2, 1, 1, 1], k=3):
                    values = {"id": chance.randrange(3000), "other": chance.randrange(3000), "day": chance.randrange(5)}
                    values |= {
                        "status": chance.choice(["new", "paid", "refunded"]),
                        "cents": chance.randrange(-999, 99999),
                    }
                    connection.execute(statement, values)
                    time.sleep(0.01)
                if chance.random() < 0.1:
                    raise psycopg.Rollback
                committed += 1
    return committed


def test_the_rollup_equals_the_databases_own_group_by_through_kills(tmp_path, broker, start):
    create_project(tmp_path, "cdc")
    (tmp_path / "rollhouse.toml").write_text('[sources.order_changes]\nenvelope = "debezium"')
    with rollhouse.open(tmp_path) as house:
        house.apply()
    broker.create_topic("shop.public.orders", 3)
    stop = threading.Event()
    with ExitStack() as stack:
        postgres = stack.enter_context(closing(Postgres(tmp_path)))
        database = stack.enter_context(postgres.connect())
        database.execute(
            "CREATE TABLE orders (id bigint PRIMARY KEY, status text NOT NULL, amount numeric(12, 2), placed date NOT NULL)"
        )
        database.execute("INSERT INTO orders SELECT n, 'new', n / 7.0, '2026-03-01' FROM generate_series(0, 1999) AS n")
        config = json.loads((tmp_path / "connector.json").read_text())["config"] | postgres.connector_settings()
        connect = stack.enter_context(
            closing(Connect(tmp_path, broker.address, config, {"offset.flush.interval.ms": 1500}))
        )
        pool = stack.enter_context(ThreadPoolExecutor())
        stack.callback(stop.set)
        writers = [pool.submit(write_at_random, postgres, seed, stop) for seed in range(4)]
        connect.start()
        for round in range(4):
            run = start(broker=broker)
            time.sleep(1.5)
            if round % 2:
                connect.kill()
                connect.start()
            run.kill()
        stop.set()
        assert sum(each.result() for each in writers) > 200

        start(broker=broker)
        with rollhouse.open(tmp_path) as house:
            wait_for(lambda: house.sql(ROLLUP).rows, database.execute(TRUTH).fetchall())
            assert (list(house.dead_letters()), house.verify().ok) == ([], True)
            database.execute("TRUNCATE orders")
            wait_for(lambda: ["truncated" in each.cause for each in house.dead_letters()], [True])
