"""The soak's events, and its own count of them."""

import json
import random
import threading
from collections import Counter, defaultdict
from decimal import Decimal

from tests.support import kafka_engine, lines, make_bets

_BROKEN = [b'{"id": 1, "at": "2026-02-30 00:00:00"}', b'{"id": 1, "at": 1772359200, "sport": 300}', b'{"id": 1, "at']
_ORDER = "order_id UInt64, status String, cents UInt32, _version UInt64, _deleted UInt8"
ORDERS = f"""CREATE TABLE order_changes ({_ORDER}) {kafka_engine("orders")};
    CREATE TABLE orders ({_ORDER}) ENGINE = ReplacingMergeTree(_version, _deleted) ORDER BY order_id;
    CREATE MATERIALIZED VIEW orders_view TO orders AS SELECT * FROM order_changes;
    CREATE TABLE by_status (status String, n Int64, cents Int64) ENGINE = SummingMergeTree ORDER BY status;
    CREATE MATERIALIZED VIEW by_status_view TO by_status AS
    SELECT status, count() AS n, sum(cents) AS cents FROM orders FINAL GROUP BY status;"""


class Books:
    """The independent count."""

    def __init__(self):
        self.events = self.broken = 0
        self.counts, self.totals, self._lock, self._chance = Counter(), Counter(), threading.Lock(), random.Random(1)

    def take(self, size):
        with self._lock:
            bets, broken = make_bets(size, self.events), [each for each in _BROKEN if self._chance.random() < 0.03]
            self.events, self.broken = self.events + size, self.broken + len(broken)
            self.add(bets)
            return bets[0]["id"], lines(bets) + broken

    def add(self, bets):
        for bet in bets:
            self.counts[key := (bet["at"][:13], bet["sport"])] += 1
            self.totals[key] += Decimal(str(bet["amount"]))

    def by(self, part):
        found = defaultdict(lambda: (0, 0))
        for key, count in self.counts.items():
            found[part(*key)] = found[part(*key)][0] + count, found[part(*key)][1] + self.totals[key]
        return sorted((key, *values) for key, values in found.items())


class Orders:
    """A table whose rows are inserted, updated and deleted, as Debezium reports it."""

    def __init__(self):
        self.changes, self._rows, self._chance = 0, {}, random.Random(3)

    def change(self):
        id, chance = self._chance.randrange(20_000), self._chance
        before = self._rows.pop(id, None)
        if not before or chance.random() < 0.9:
            status = chance.choice(["new", "paid", "shipped"])
            self._rows[id] = {"order_id": id, "status": status, "cents": chance.randrange(100_000)}
        self.changes, after = self.changes + 1, self._rows.get(id)
        op = "d" if not after else "u" if before else "c"
        return json.dumps({"op": op, "before": before, "after": after, "source": {"lsn": self.changes}}).encode()

    def by_status(self):
        amounts = defaultdict(list)
        for row in self._rows.values():
            amounts[row["status"]].append(row["cents"])
        return sorted((status, len(each), sum(each)) for status, each in amounts.items())
