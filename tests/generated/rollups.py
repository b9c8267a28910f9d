"""Views and their destinations. Most are right, and some have one mistake that `check` has to find."""

import re
from dataclasses import dataclass, replace

from generated.source import Source, Ttl, draw_source, draw_ttl
from generated.times import Bucket, draw_bucket

FILTERS = ["qty > 1", "shop = 'a'", "shop != 'b'", "buyer IN (1, 2, 257)", "tip IS NOT NULL", "delta >= 0"]
_DIMENSIONS = {
    "shop": ("shop", None),
    "buyer": ("buyer", None),
    "cohort": ("buyer % 3", "Int16"),
    "chain": ("lower(ifNull(toString(shop), ''))", "String"),
    "is_bulk": ("qty > 4", "UInt8"),
    "is_dear": ("worth > 9", "UInt8"),
    "weekday": ("toDayOfWeek({})", "UInt8"),
}
_VALUES = ["qty", "qty", "delta", "price", "price", "tip", "fee", "worth", "worth", "made", "toInt64(qty) * 100"]
_SIMPLE = {"count": "sum", "sum": "sum", "min": "min", "max": "max"}


def dimensions(source):
    """Each dimension's SQL and type."""
    return {name: (sql.format(source.time), type or source.types[name]) for name, (sql, type) in _DIMENSIONS.items()}


@dataclass(frozen=True)
class Measure:
    """`form` is how the destination keeps it: as a `number`, a `simple` aggregate function or a `state`."""

    name: str
    function: str
    value: str
    condition: str | None
    form: str
    stored: str | None = None
    """A type in place of the computed one."""

    def sql(self, suffix=""):
        arguments = [self.value, "id" * (self.function == "argMax"), self.condition and f"ifNull({self.condition}, 0)"]
        return f"{self._function}{suffix}({', '.join(filter(None, arguments))})"

    def written(self):
        return self.sql("State" * (self.form == "state"))

    def merged(self, suffix=""):
        """The SQL that combines the stored column's rows."""
        if self.form == "state":
            return f"{self._function}Merge{suffix}({self.name})"
        return f"{_SIMPLE.get(self.function, 'sum')}({self.name})"

    def type(self, source):
        given = source.types.get(self.value, "Int64")
        if self.form == "state":
            types = [given * bool(self.value), "UInt32" * (self.function == "argMax"), "UInt8" * bool(self.condition)]
            return f"AggregateFunction({', '.join([self._function, *filter(None, types)])})"
        type = self.stored or self._result_type(given)
        return f"SimpleAggregateFunction({_SIMPLE[self.function]}, {type})" if self.form == "simple" else type

    @property
    def _function(self):
        return self.function + "If" * bool(self.condition)

    def _result_type(self, given):
        if self.function in ("count", "uniqExact"):
            return "UInt64"
        if self.function == "sum":
            return re.sub(r"Decimal\(\d+", "Decimal(38", re.sub(r"(Int|Float)\d+", r"\g<1>64", given))
        return "Float64" if self.function == "avg" else given


def draw_measure(chance, name, engine):
    function = chance.choice(["sum"] * 6 + ["count", "min", "max", "avg", "uniqExact", "argMax"])
    value = "" if function == "count" else chance.choice(_VALUES)
    if engine == "Replacing":
        return Measure(name, "argMax", value or "qty", None, "number")
    if engine == "":
        return Measure(name, "sum", value or "qty", None, "number")
    forms = ["state", *["simple"] * (function in _SIMPLE)]
    if (engine == "Summing" and function in ("sum", "count")) or chance.random() < 0.02:
        forms += ["number"] * 6
    condition = chance.choice(FILTERS) if chance.random() < 0.2 else None
    stored = chance.choice(["Float64", "Float32", "Int64", "UInt64", "UInt8", "Decimal(38, 1)", "Decimal(38, 6)"])
    form = chance.choice(forms)
    return Measure(
        name, function, value, condition, form, stored if form != "state" and chance.random() < 0.06 else None
    )


@dataclass(frozen=True)
class Key:
    """A time bucket in a destination."""

    name: str
    bucket: Bucket
    type: str


def draw_key(chance, name, input_type, least_hours=0):
    bucket = draw_bucket(chance, input_type == "Date", least_hours)
    zone = bucket.zone or (input_type.split("'")[1] if "'" in input_type else None)
    type = f"DateTime('{zone}')" if zone and bucket.type == "DateTime" else bucket.type
    if "64(" in input_type and ("Interval" in bucket.template or "trunc" in bucket.template):  # These stay as wide.
        type = "Date32" if type == "Date" else f"DateTime64(3, '{zone}')" if zone else "DateTime64(3)"
    if bucket.type != "UInt32" and chance.random() < 0.08:
        type = chance.choice(
            ["DateTime", "DateTime('UTC')", "DateTime('Asia/Tokyo')", "DateTime64(3)", "Date", "Date32"]
        )
    return Key(name, bucket, type)


@dataclass(frozen=True)
class Rollup:
    """A view and its destination. `engine` is a prefix of MergeTree; without one, rows are copied and not grouped."""

    name: str
    reads: str
    engine: str
    keys: tuple[Key, ...]
    dimensions: tuple[str, ...]
    measures: tuple[Measure, ...] = ()
    """Empty in a chain, where a rollup has the measures of the one above."""
    filter: str | None = None
    unordered: str | None = None
    """A column that is grouped by and left out of ORDER BY, which is right if another determines it."""
    partition: str = ""
    ttl: Ttl | None = None

    @property
    def view(self):
        return f"{self.name}_view"

    @property
    def groups(self):
        return [*self.dimensions, *(key.name for key in self.keys), *["id"] * (not self.engine)]

    @property
    def time(self):
        return next((key for key in self.keys if key.type.startswith("Date")), None)


@dataclass(frozen=True)
class Pipeline:
    source: Source
    rollups: tuple[Rollup, ...]
    is_recent: bool
    """Whether events are from the last weeks, so that a TTL takes some and leaves others."""

    def parent(self, rollup):
        return next((each for each in self.rollups if each.name == rollup.reads), None)

    def lineage(self, rollup):
        """The rollups from the source down to this one."""
        parent = self.parent(rollup)
        return [*(self.lineage(parent) if parent else ()), rollup]

    def measures(self, rollup):
        return self.lineage(rollup)[0].measures

    def with_rollup(self, rollup):
        return replace(
            self, rollups=tuple(({each.name: each for each in self.rollups} | {rollup.name: rollup}).values())
        )

    def input_type(self, rollup):
        parent, type = self.parent(rollup), self.source.time_type
        return parent.time.type.removesuffix("32") if parent else type

    def bucket_of_event(self, rollup, key):
        """The SQL for a key from an event's columns, before it gets its stored type."""
        parent = self.parent(rollup)
        time = (
            f"CAST({self.bucket_of_event(parent, parent.time)} AS {parent.time.type})" if parent else self.source.time
        )
        return key.bucket.sql(time)

    def sql(self):
        return self.source.sql() + "".join(self.table_sql(each) + self.view_sql(each) for each in self.rollups)

    def table_sql(self, rollup):
        ttl, time = rollup.ttl, rollup.time and rollup.time.name
        columns = [
            *(f"{name} {dimensions(self.source)[name][1]}" for name in rollup.dimensions),
            *(f"{key.name} {key.type}" for key in rollup.keys),
            *["id UInt32"] * (not rollup.engine),
            *(
                f"{each.name} {each.type(self.source)}{ttl.of_column(each.name, time) if ttl else ''}"
                for each in self.measures(rollup)
            ),
        ]
        order = [name for name in rollup.groups if name != rollup.unordered]
        expiry = ttl.of_table(time) if ttl else ""
        if expiry.endswith("GROUP BY"):
            merged = (f"{each.name} = {each.merged('State')}" for each in self.measures(rollup))
            expiry += f" {order[0]} SET {', '.join(merged)}"
        return (
            f"CREATE TABLE {rollup.name} ({', '.join(columns)})\n"
            f"ENGINE = {rollup.engine}MergeTree{'(version)' * (rollup.engine == 'Replacing')}"
            f"{f' PARTITION BY {rollup.partition}({time})' if rollup.partition and time else ''} "
            f"ORDER BY ({', '.join(order)}){expiry} SETTINGS allow_nullable_key = 1;\n"
        )

    def view_sql(self, rollup):
        parent, known = self.parent(rollup), dimensions(self.source)
        time = parent.time.name if parent else self.source.time
        columns = [
            *(
                name if parent or known[name][0] == name else f"{known[name][0]} AS {name}"
                for name in rollup.dimensions
            ),
            *(f"{key.bucket.sql(time)} AS {key.name}" for key in rollup.keys),
            *["id"] * (not rollup.engine),
            *(
                f"{each.merged('State') if parent else each.written() if rollup.engine else each.value} AS {each.name}"
                for each in self.measures(rollup)
            ),
        ]
        return (
            f"CREATE MATERIALIZED VIEW {rollup.view} TO {rollup.name} AS\nSELECT {', '.join(columns)}\nFROM {rollup.reads}"
            f"{f' WHERE {rollup.filter}' if rollup.filter else ''}"
            f"{' GROUP BY ' + ', '.join(rollup.groups) if rollup.engine else ''};\n"
        )


def draw_rollup_ttl(chance, pipeline, rollup):
    if not (pipeline.is_recent and rollup.time):
        return None
    options = [*[{}] * 4, {"column": "m1"}]
    if rollup.dimensions:
        options += [{"action": f"WHERE toString({rollup.dimensions[0]}) IN ('a', '1')"}]
        options += [{"action": "GROUP BY"}] * (rollup.engine in ("Summing", "Aggregating"))
    return draw_ttl(chance, **chance.choice(options))


def draw_rollup(chance, pipeline):
    name, source = f"rollup{len(pipeline.rollups) + 1}", pipeline.source
    parents = [each for each in pipeline.rollups if each.engine in ("Summing", "Aggregating") and each.time]
    if parents and chance.random() < 0.5:
        parent = chance.choice(parents)
        key = draw_key(chance, f"{name}_at", parent.time.type.removesuffix("32"), parent.time.bucket.hours)
        kept = tuple(each for each in parent.dimensions if chance.random() < 0.6)
        rollup = Rollup(name, parent.name, parent.engine, (key,), kept)
    else:
        engine = chance.choice(["Summing"] * 6 + ["Aggregating"] * 3 + ["Replacing", ""])
        keys = [draw_key(chance, f"{name}_at", source.time_type)] if chance.random() < 0.9 else []
        if keys and chance.random() < 0.3:
            keys.append(draw_key(chance, f"{name}_period", source.time_type, keys[0].bucket.hours))
        measures = [draw_measure(chance, f"m{n + 1}", engine) for n in range(chance.randint(1, 3))]
        if engine == "Replacing":
            measures.append(Measure("version", "max", "id", None, "number"))
        elif engine and chance.random() < 0.85:
            measures.append(Measure("n", "count", "", None, "number" if engine == "Summing" else "simple"))
        rollup = Rollup(
            name,
            chance.choice(["events", "events", source.raw]),
            engine,
            tuple(keys),
            tuple(chance.sample(list(_DIMENSIONS), chance.randint(0 if keys else 1, 2))),
            tuple(measures),
            filter=chance.choice(FILTERS) if chance.random() < 0.25 else None,
        )
        if len(keys) == 2 and engine != "Aggregating" and chance.random() < 0.7:
            rollup = replace(rollup, unordered=keys[1].name)
        elif len(rollup.groups) > 1 and chance.random() < 0.05:
            rollup = replace(rollup, unordered=chance.choice(rollup.groups))
    return replace(
        rollup,
        partition=chance.choice(["", "", "toYYYYMM", "toYear"]),
        ttl=draw_rollup_ttl(chance, pipeline, rollup) if chance.random() < 0.25 else None,
    )


def draw_pipeline(chance):
    is_recent = chance.random() < 0.45
    pipeline = Pipeline(draw_source(chance, is_recent), (), is_recent)
    for _ in range(chance.choice([1, 2, 2, 3])):
        pipeline = pipeline.with_rollup(draw_rollup(chance, pipeline))
    return pipeline
