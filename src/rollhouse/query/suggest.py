"""Write the DDL of rollups and projections that would speed a dataset up, with the reasons as comments."""

import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from rollhouse.errors import InputError, UnknownNameError
from rollhouse.model.buckets import GRAINS
from rollhouse.model.pipeline import Pipeline
from rollhouse.model.totals import Total, all_of
from rollhouse.query.dataset import Dataset, through_view, type_of
from rollhouse.query.routing.candidates import column_types, keeps_rows
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import (
    Call,
    Const,
    Expr,
    Opaque,
    Ref,
    aggregates_of,
    columns_of,
    is_repeatable,
    show,
    subexpressions,
    substitute,
)
from rollhouse.sql.quoting import Name, literal, quote
from rollhouse.sql.types import Type

_UNITS = {"h": "HOUR", "d": "DAY", "w": "WEEK", "mo": "MONTH", "y": "YEAR"}
_DAYS = {"HOUR": 1 / 24, "DAY": 1, "WEEK": 7, "MONTH": 30, "YEAR": 365}
_MARKS = [("_version", "UInt8"), ("_deleted", "UInt8")]
_WHY = {
    "Summing": "Every measure is made of sums and counts, so a Summing table can add them up. "
    "The count keeps a key whose sums are zero.",
    "Aggregating": "Not every measure adds up, so an Aggregating table keeps states that can be merged.",
    "Replacing": "A row that changes cannot be taken back from these buckets, so each changed one is computed anew.",
}
_PARTITIONS = {"minute": "toYYYYMM", "hour": "toYYYYMM", "day": "toYear", "week": "toYear"}


@dataclass(frozen=True)
class Wanted:
    """What the suggested tables should be able to answer."""

    measures: Sequence[str] = ()
    """Empty for all of the dataset's measures."""
    dimensions: Sequence[str] = ()
    grains: Sequence[str] = ()
    """Each may end in a retention, as in `hour:90d`."""
    lookups: Sequence[str] = ()
    """Dimensions whose single values are looked up in raw rows. Each gets a projection."""


@dataclass(frozen=True)
class _Column:
    name: str
    type: str
    first: Expr
    """Its value in the view that reads the raw rows."""
    again: Expr
    """Its value in a view that reads a finer rollup."""
    has_large_state: bool = False


def suggest(engine: Engine, pipeline: Pipeline, database: str, dataset: Dataset, wanted: Wanted) -> str:
    writer = _DdlWriter(engine, pipeline, database, through_view(pipeline, dataset, has_rollup=True))
    statements = [writer.projection(name) for name in wanted.lookups]
    if wanted.measures or wanted.dimensions or wanted.grains or not wanted.lookups:
        statements += writer.rollups(wanted)
    return "\n\n".join(statements) + "\n"


class _DdlWriter:
    def __init__(self, engine: Engine, pipeline: Pipeline, database: str, dataset: Dataset) -> None:
        self._engine, self._database, self._dataset, self._table = engine, database, dataset, dataset.table
        self._pipeline = pipeline
        self._is_final = self._table.is_replacing and not keeps_rows(pipeline, self._table)
        self._objects = {name.table for name in pipeline.definitions if name.database == self._table.name.database}

    def projection(self, dimension: str) -> str:
        if not self._table.keeps_every_row:
            raise InputError(f"a projection needs a plain MergeTree table, which {self._table.name} is not")
        key = self._pick("dimension", [dimension], self._dataset.dimensions)[dimension]
        key = substitute(
            key, {name: c.default for name, c in self._table.columns.items() if c.default and not c.stored}
        )
        if not _can_be_stored(key):
            raise InputError(f"rows cannot be kept in the order of {show(key)}")
        name = _fresh(f"by_{dimension}", {name for _, name in self._table.definition.outline.extras})
        why = (
            f"A filter on one {dimension} needs its raw rows, which no rollup has. "
            "This keeps a second copy of them in that order, which the engine picks by itself."
        )
        return (
            f"{comment(why)}\nALTER TABLE {self._sql(self._table.name.table)} "
            f"ADD PROJECTION {_name(name)} (SELECT * ORDER BY {show(key)});"
        )

    def rollups(self, wanted: Wanted) -> Iterator[str]:
        dataset = self._dataset
        if not (keeps_rows(self._pipeline, self._table) or (self._is_final and not self._table.ttl_rules)):
            raise InputError(
                f"no rollup can equal {self._table.name}: a view would count rows that are later merged or expire, "
                "or would not run; declare the dataset over a MergeTree or Null table, or a Replacing one with no TTL"
            )
        grains = self._grains(wanted.grains)
        measures = self._pick("measure", wanted.measures or list(dataset.measures), dataset.measures)
        dimensions = self._pick("dimension", wanted.dimensions, dataset.dimensions)
        totals = {Total("count"): "events"}
        for name, expr in measures.items():
            for total in self._totals(expr):
                if aggregates_of(expr) == [expr] or total not in totals:
                    totals[total] = name if aggregates_of(expr) == [expr] else f"{name}_{total.function}"
        # A name that is also a raw column's would hide that column from the view's other expressions.
        taken = {*self._table.columns, *GRAINS}
        scope = {claim: each.expr for claim, each in dataset.scope.items()}
        keys = list(self._keys({**scope, **dimensions}, taken))
        engine = "Replacing" if self._is_final and any(keep for _, keep in grains) else self._engine_for(totals)
        values = [self._value(total, name, taken) for total, name in totals.items()]
        built: dict[str, str] = {}
        for grain, keep in grains or [("", "")]:
            finer = next((each for each in reversed(built) if each != "week" and engine != "Replacing"), "")
            name = _fresh("_by_".join([re.sub(r"\W", "_", dataset.name), *filter(None, [grain])]), self._objects)
            name = name if grain else _fresh(f"{name}_totals", self._objects)
            yield self._table_sql(name, grain, keep, keys, values, engine)
            yield self._view_sql(name, grain, finer, built.get(finer), keys, values)
            built[grain] = name

    def _engine_for(self, totals: Collection[Total]) -> str:
        sums = [total.is_additive and not self._type(total.call()).nullable for total in totals]
        if all(sums):
            return "Summing"
        is_signed = all(is_sum or total.function == "avg" for is_sum, total in zip(sums, totals, strict=True))
        return "Replacing" if self._is_final and not is_signed else "Aggregating"

    def _grains(self, typed: Sequence[str]) -> list[tuple[str, str]]:
        time, found = self._dataset.time, {}
        for text in typed or (["day"] if time else []):
            grain, _, keep = text.lower().replace(" ", "").partition(":")
            if grain not in GRAINS:
                raise UnknownNameError.among("grain", grain, GRAINS, "")
            if time is None or (GRAINS[grain][1] < 86400 and not time.type.bare.name.startswith("DateTime")):
                raise InputError(f"the dataset {self._dataset.name} has no time as fine as {grain}")
            length = re.fullmatch(r"([1-9]\d{0,4})(h|d|w|mo|y)[a-z]*", keep)
            if keep and not (length and int(length[1]) * _DAYS[_UNITS[length[2]]] <= 50 * 365):
                raise InputError(f"{keep!r} is not a retention of up to 50 years; write 48h, 90d, 12w, 18mo or 10y")
            found[grain] = f"{length[1]} {_UNITS[length[2]]}" if length else ""
        return sorted(found.items(), key=lambda each: GRAINS[each[0]][1])

    def _totals(self, measure: Expr) -> Iterator[Total]:
        for total in (Total.of(call).over({}, column_types(self._table)) for call in aggregates_of(measure)):
            if not _can_be_stored(total.call()):
                raise InputError(f"{total} may change after the insert, so no rollup can hold it")
            yield total

    def _keys(self, wanted: Mapping[str, Expr], taken: set[str]) -> Iterator[_Column]:
        """Yield the key columns. A value that cannot be stored, as from a dictionary, is replaced by its inputs."""
        seen = set()
        for name, whole in wanted.items():
            for expr in [whole] if _can_be_stored(whole) else map(Ref, sorted(columns_of(whole))):
                if expr not in seen:
                    seen.add(expr)
                    column = expr.name if isinstance(expr, Ref) and expr.name not in GRAINS else _fresh(name, taken)
                    yield _Column(column, self._type(expr).sql, expr, Ref(column))

    def _value(self, total: Total, measure: str, taken: set[str]) -> _Column:
        name, type = _fresh(measure, taken, total.function), self._type(total.call()).plain
        if total.is_additive:
            if self._is_final and type.is_unsigned:
                type = Type(type.name, (Type(type.bare.name[1:]),)) if type.nullable else Type(type.name[1:])
            return _Column(name, f"SimpleAggregateFunction(sum, {type.sql})", total.call(), Call("sum", (Ref(name),)))
        again = Call(total.call("MergeState").name, (Ref(name),), total.parameters)
        state = re.sub(r"^AggregateFunction\(\d+, ", "AggregateFunction(", self._type(total.call("State")).sql)
        return _Column(name, state, total.call("State"), again, not total.traits.is_small)

    def _table_sql(
        self, name: str, grain: str, keep: str, keys: list[_Column], values: list[_Column], engine: str
    ) -> str:
        time = self._dataset.time
        columns = [(grain, self._type(self._bucket(grain, time.expr)).sql)] if grain and time else []
        columns += [(each.name, each.type) for each in keys]
        for each in values:
            is_plain = engine != "Aggregating" and each.type.startswith("Simple")
            columns.append((each.name, each.type.partition(", ")[2][:-1] if is_plain else each.type))
        marks = _MARKS if engine == "Replacing" else []
        if marks and not (grain or keys):
            raise InputError("these measures are computed anew for each changed group, so name a dimension or a grain")
        columns += marks
        width = max(len(_name(column)) for column, _ in columns)
        scoped = len({each.expr for each in self._dataset.scope.values()})
        order = [*(each.name for each in keys[:scoped]), *filter(None, [grain]), *(each.name for each in keys[scoped:])]
        settings = ["allow_nullable_key = 1"] * any("Nullable" in each.type for each in keys)
        has_large_states = any(each.has_large_state for each in values)
        settings += ["index_granularity = 256"] * has_large_states
        why = [
            _WHY[engine],
            "Small granules keep a short range from reading many large states." * has_large_states,
            "The scope comes first in the key, for each request filters on it." * bool(scoped),
            f"Buckets are kept for {keep.lower()}{'s' * (not keep.startswith('1 '))}." * bool(keep),
        ]
        lines = [
            comment(" ".join(filter(None, why))),
            f"CREATE TABLE {self._sql(name)}\n(",
            ",\n".join(f"    {_name(column):{width}} {type}" for column, type in columns),
            f")\nENGINE = {engine}MergeTree" + (f"({', '.join(name for name, _ in marks)})" if marks else ""),
            f"PARTITION BY {_PARTITIONS[grain]}({grain})" if grain in _PARTITIONS else "",
            f"ORDER BY ({', '.join(map(_name, order))})" if order else "ORDER BY tuple()",
            f"TTL {grain} + INTERVAL 1 {grain.upper()} + INTERVAL {keep}" if keep else "",
            f"SETTINGS {', '.join(settings)}" if settings else "",
        ]
        return "\n".join(filter(None, lines)) + ";"

    def _view_sql(
        self, name: str, grain: str, finer: str, source: str | None, keys: list[_Column], values: list[_Column]
    ) -> str:
        time, where = self._dataset.time, [each for each in self._dataset.where if not source]
        if not all(map(_can_be_stored, where)):
            raise InputError("the dataset's `where` may change after the insert, so no rollup can follow it")
        outputs = {grain: self._bucket(grain, Ref(finer) if source else time.expr)} if grain and time else {}
        outputs |= {each.name: each.again if source else each.first for each in (*keys, *values)}
        groups = [*filter(None, [grain]), *(each.name for each in keys)]
        lines = [
            comment(f"Each {finer} lies inside one {grain}, so this reads the finer rollup.") if source else "",
            f"CREATE MATERIALIZED VIEW {self._sql(_fresh(f'{name}_view', self._objects))} TO {self._sql(name)} AS",
            "SELECT",
            ",\n".join(
                f"    {show(expr)}" + f" AS {_name(column)}" * (expr != Ref(column)) for column, expr in outputs.items()
            ),
            f"FROM {self._sql(source or self._table.name.table)}{' FINAL' * (self._is_final and not source)}",
            f"WHERE {show(all_of(where))}" if where else "",
            f"GROUP BY {', '.join(map(_name, groups))}" if groups else "",
        ]
        return "\n".join(filter(None, lines)) + ";"

    def _pick(self, kind: str, names: Sequence[str], fields: Mapping[str, object]) -> dict[str, Expr]:
        known = {**self._dataset.dimensions, **self._dataset.measures}
        if unknown := [name for name in names if name not in fields]:
            raise UnknownNameError.among(kind, unknown[0], fields, f"{self._dataset.name} declares none")
        return {name: known[name].expr for name in names}

    def _bucket(self, grain: str, time: Expr) -> Expr:
        """Return the bucket in the project's time zone, which is the default of requests."""
        is_zoned = self._dataset.time and time == self._dataset.time.expr and self._dataset.time.type.zone
        return Call(GRAINS[grain][0], (time, Const(literal(self._engine.timezone))) if is_zoned else (time,))

    def _type(self, expr: Expr) -> Type:
        return type_of(self._engine, self._table, expr)

    def _sql(self, table: str) -> str:
        name = Name(self._table.name.database, table)
        return ".".join(map(_name, name[name.database == self._database :]))


def _can_be_stored(expr: Expr) -> bool:
    parts = list(subexpressions(expr))
    multiplies = any(isinstance(part, Call) and part.name == "arrayJoin" for part in parts)
    return is_repeatable(expr) and not multiplies and not any(isinstance(part, Opaque) for part in parts)


def _fresh(name: str, taken: set[str], suffix: str = "") -> str:
    """Return a name like `name` that is not in `taken`, and add it to that."""
    names = [name, *([f"{name}_{suffix}"] if suffix else []), *(f"{name}_{n}" for n in range(2, len(taken) + 3))]
    found = next(each for each in names if each not in taken)
    taken.add(found)
    return found


def _name(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else quote(name)


def comment(text: str) -> str:
    return textwrap.fill(text, 100, initial_indent="-- ", subsequent_indent="-- ")
