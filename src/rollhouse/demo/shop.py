"""The demo's pipeline: generated orders, and changes to them, go through a test broker into a real `rollhouse run`."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

from confluent_kafka import Producer

from rollhouse.demo.broker import Broker
from rollhouse.errors import WarehouseError
from rollhouse.warehouse import Warehouse

_PROJECT = Path(__file__).parent / "project"
_COUNTRIES = ("US",) * 6 + ("DE", "DE", "DE", "JP", "JP", "GB", "GB", "BR", "IN", "FR", "CA", "AU", "MX", "SE")
_NEXT_STATUS = {"placed": "paid", "paid": "shipped"}
_NEW_PER_TICK = 400
_MEAN_AGE_SECONDS = 3 * 86400


@dataclass
class Order:
    id: int
    placed_at: int
    country: str
    cents: int
    status: str = "placed"
    version: int = 0
    deleted: int = 0


@dataclass
class Shop:
    """Places orders, and then pays, reduces, ships or deletes them. It keeps its own totals, to check the rollups'."""

    producer: Producer
    placed: int = 0
    changes: int = 0
    orders: int = 0
    """Those that have not been deleted."""
    cents: int = 0
    unshipped: list[Order] = field(default_factory=list)
    generator: random.Random = field(default_factory=lambda: random.Random(7))

    @property
    def revenue(self) -> Decimal:
        return Decimal(self.cents).scaleb(-2)

    def send(self) -> None:
        for order in self.generator.sample(self.unshipped, len(self.unshipped) // 20):
            self._change(order)
        self.unshipped = [each for each in self.unshipped if each.status in _NEXT_STATUS and not each.deleted]
        for _ in range(_NEW_PER_TICK):
            self._place()
        self.producer.flush(10)

    def _place(self) -> None:
        """Many are dated back, so that the charts have some days to show."""
        chance = self.generator
        placed_at = int(time.time() - chance.expovariate(1 / _MEAN_AGE_SECONDS))
        order = Order(self.placed, placed_at, chance.choice(_COUNTRIES), chance.randrange(100, 20_000))
        self.placed, self.orders, self.cents = self.placed + 1, self.orders + 1, self.cents + order.cents
        self.unshipped.append(order)
        self._produce(order)

    def _change(self, order: Order) -> None:
        if (fate := self.generator.random()) < 0.05:
            order.deleted, self.orders, self.cents = 1, self.orders - 1, self.cents - order.cents
        elif fate < 0.15:
            discount = order.cents // 10
            order.cents, self.cents = order.cents - discount, self.cents - discount
        else:
            order.status = _NEXT_STATUS[order.status]
        order.version, self.changes = order.version + 1, self.changes + 1
        self._produce(order)

    def _produce(self, order: Order) -> None:
        event = dict(vars(order))
        event["amount"] = event.pop("cents") / 100
        self.producer.produce("orders", json.dumps(event).encode(), str(order.id).encode())


@contextmanager
def running_shop(port: int) -> Iterator[tuple[Shop, Warehouse, str]]:
    """Start a broker and `run` on a temporary project. Yield the producer, the warehouse and the console's address."""
    with ExitStack() as stack:
        project = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollhouse-demo-")))
        shutil.copytree(_PROJECT, project, dirs_exist_ok=True)
        with Warehouse(project, target="embedded") as house:
            house.apply()
        broker = stack.enter_context(closing(Broker()))
        broker.create_topic("orders", 8)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("ROLLHOUSE_")}
        run = subprocess.Popen(
            [sys.executable, "-m", "rollhouse", "run", "--port", str(port)],
            cwd=project,
            env=environment | {"ROLLHOUSE_KAFKA_BROKERS": broker.address},
            process_group=0,  # Ctrl-C must not stop `run`: the demo still verifies through it.
            stderr=stack.enter_context((project / "run.log").open("w")),
        )
        stack.callback(run.wait)
        stack.callback(run.terminate)
        while "listening on" not in (said := (project / "run.log").read_text()):
            if run.poll() is not None:
                raise WarehouseError(f"`rollhouse run` did not start: {said.strip().removeprefix('error: ')}")
            time.sleep(0.05)
        yield (
            Shop(Producer({"bootstrap.servers": broker.address, "log_level": 0})),
            stack.enter_context(Warehouse(project, target="embedded")),
            said.partition("listening on ")[2].split()[0],
        )


def totals(house: Warehouse) -> list[tuple[str, int, int, Decimal]]:
    """Return each table's name, stored rows, orders and revenue."""
    parts = [
        "SELECT 'orders', (SELECT count() FROM orders), count(), sum(amount) FROM orders FINAL",
        *(
            f"SELECT '{name}', count(), sum(orders), sum(revenue) FROM {name}"
            for name in ("by_minute", "by_hour", "by_day")
        ),
    ]
    return [house.sql(part).rows[0] for part in parts]
