"""The table that takes events: its columns, its TTL, and events for it."""

from dataclasses import dataclass

from generated.times import TTL_DAYS, ZONES, iso

SHOPS = ["a", "b", "B"]
ALIASES = ["toInt64(qty) * 2", "toInt64(qty) + fee", "toInt64(qty) * 5 - 1"]
MATERIALIZED = ["toInt64(delta) * 3", "toInt64(abs(delta))"]
_TYPES = {
    "id": ["UInt32"],
    "shop": ["String", "LowCardinality(String)", "Enum8('b' = 1, 'a' = 2, 'B' = 3)", "Nullable(String)", "LowCardinality(Nullable(String))"],
    "buyer": ["UInt16", "UInt32", "Int64"],
    "qty": ["UInt8", "UInt16", "UInt32", "UInt64", "Int32"],
    "delta": ["Int8", "Int16", "Int64"],
    "price": ["Decimal(9, 2)", "Decimal(18, 4)", "Float64", "Float32"],
    "tip": ["Nullable(Int32)", "Nullable(Float64)", "Nullable(Decimal(9, 2))"],
    "fee": ["UInt16"],
}  # fmt: skip


@dataclass(frozen=True)
class Ttl:
    """`action` is what follows the expression. With `column`, that column expires instead of the row."""

    template: str
    days: int
    action: str = ""
    column: str | None = None

    def due(self, time):
        return self.template.format(time, self.days)

    def of_table(self, time):
        return "" if self.column else f" TTL {self.due(time)} {self.action}".rstrip()

    def of_column(self, name, time):
        return f" TTL {self.due(time)}" if name == self.column else ""


def draw_ttl(chance, action="", column=None):
    templates = ["toDateTime({}) + INTERVAL {} DAY", "toDateTime({}) + toIntervalDay({})", "toDate({}) + {}"]
    return Ttl(chance.choice(templates), chance.choice(TTL_DAYS), action, column)


@dataclass(frozen=True)
class Source:
    """`events`, which holds the raw rows, or is a Null table with an archive. The column `ts` has the event's time."""

    types: dict
    time_type: str
    time: str
    """The time as an expression, which for an epoch is not just the column."""
    alias: str
    materialized: str
    has_archive: bool
    order: str
    partition: str
    ttl: Ttl | None

    @property
    def raw(self):
        return "archive" if self.has_archive else "events"

    @property
    def has_dates(self):
        return self.time_type == "Date"

    @property
    def zone(self):
        return self.time_type.split("'")[1] if "'" in self.time_type else None

    def ts(self, moment):
        """The SQL for `ts`, from SQL for a moment."""
        time = f"fromUnixTimestamp64Milli(toInt64({moment}))"
        value = moment if "Int" in self.time_type else f"toDate({time}, 'UTC')" if self.has_dates else time
        return f"CAST({value} AS {self.time_type})"

    def event(self, row):
        moment = row["moment"]
        ts = moment if "Int" in self.time_type else iso(moment)[:10] if self.has_dates else iso(moment)
        return {"ts": ts} | {name: row[name] for name in self.types if (name, row[name]) != ("fee", 7)}

    def sql(self):
        key = f"{self.partition and f' PARTITION BY {self.partition}'} ORDER BY {self.order}".format(self.time)
        ttl = self.ttl.of_table(self.time) if self.ttl else ""
        engine = f"MergeTree{key}{ttl} SETTINGS allow_nullable_key = 1"
        computed = f"worth Int64 ALIAS {self.alias}, made Int64 MATERIALIZED {self.materialized}"
        if not self.has_archive:
            return f"CREATE TABLE events ({self._columns(computed, self.ttl)})\nENGINE = {engine};\n"
        return (
            f"CREATE TABLE events ({self._columns(computed, None)}) ENGINE = Null;\n"
            f"CREATE TABLE archive ({self._columns('worth Int64, made Int64', self.ttl)})\nENGINE = {engine};\n"
            f"CREATE MATERIALIZED VIEW archive_view TO archive AS SELECT ts, {', '.join(self.types)}, worth, made FROM events;\n"
        )

    def _columns(self, computed, ttl):
        columns = [
            f"{name} {type}{' DEFAULT 7' * (name == 'fee')}{ttl.of_column(name, self.time) if ttl else ''}"
            for name, type in self.types.items()
        ]
        return ", ".join([f"ts {self.time_type}", *columns, computed])


def draw_raw_ttl(chance, order):
    grouped = [{"action": "GROUP BY shop SET qty = sum(qty)"}] if order.startswith("(shop") else []
    return draw_ttl(
        chance, **chance.choice([*[{}] * 6, {"action": "WHERE buyer % 2 = 0"}, {"column": "price"}, *grouped])
    )


def draw_source(chance, is_recent):
    zone = chance.choice(ZONES)
    time_type, time = chance.choice(
        [
            *[("DateTime", "ts")] * 3,
            (f"DateTime('{zone}')", "ts"),
            ("DateTime64(3)", "ts"),
            (f"DateTime64(6, '{zone}')", "ts"),
            ("Date", "ts"),
            ("UInt64", "toDateTime(intDiv(ts, 1000))"),
            ("Int64", chance.choice(["fromUnixTimestamp64Milli(ts)", "toDateTime(ts / 1000)"])),
        ]
    )
    order = chance.choice(["ts", "id", "(shop, ts)", "(buyer, id)"])
    has_archive = chance.random() < 0.25
    return Source(
        types={name: chance.choice(types) for name, types in _TYPES.items()},
        time_type=time_type,
        time=time,
        # An archive stores what was computed, so there the alias reads no column that a statement updates.
        alias="toInt64(delta) + 10" if has_archive else chance.choice(ALIASES),
        materialized=chance.choice(MATERIALIZED),
        has_archive=has_archive,
        order=order,
        partition=chance.choice(["", "toYYYYMM({})", "toMonday({})", "buyer % 2"]),
        ttl=draw_raw_ttl(chance, order) if is_recent and chance.random() < 0.75 else None,
    )


def draw_row(chance, source, id, moment):
    """Fractions are quarters, so that floats add up exactly in any order."""
    return {
        "moment": moment,
        "id": id,
        "shop": chance.choice(SHOPS + [None] * ("Nullable" in source.types["shop"])),
        "buyer": chance.choice([1, 2, 3, 4, 257]),
        "qty": chance.choice([0, 1, 2, 5, 9, 200]),
        "delta": chance.choice([-100, -1, 0, 1, 100]),
        "price": chance.randrange(-8, 400) / 4,
        "tip": chance.choice([None, None, 0, 3, -3, 10]),
        "fee": chance.choice([7, 7, 0, 20]),
    }
