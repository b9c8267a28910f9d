"""Choose the few rollups that would save most of the time of slow queries, and name those that nothing reads."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, reduce

from rollhouse.errors import InputError, UnanswerableError
from rollhouse.model.buckets import GRAINS
from rollhouse.model.pipeline import Pipeline, Table, is_internal
from rollhouse.model.totals import Total
from rollhouse.query.dataset import Dataset, Field, parse_expression, type_of
from rollhouse.query.query_shapes import QueryShape
from rollhouse.query.routing.from_sql import AggregateSelect
from rollhouse.query.routing.rollups import Rollups
from rollhouse.query.suggest import Wanted, comment, suggest
from rollhouse.query.usage import SLOW_SECONDS
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import Call, Expr, Ref, columns_of
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name, quote_all
from rollhouse.state.values import QueryCost
from rollhouse.targets.target import Target

_MOST_ROLLUPS, _MOST_WEIGHED = 3, 12
_SAMPLED_GROUPS = 2000
_LEAST_SHARE_SAVED = 0.5


@dataclass(frozen=True)
class _Size:
    rows: int
    bytes: int
    share: float
    """Its bytes over those of the raw columns that it stands for."""


def suggest_from_usage(target: Target, rollups: Rollups, database: str) -> str:
    engine, pipeline = target.engine, target.deployed()
    costs = {QueryShape.parse(text): cost for text, cost in target.journal.query_shapes.all().items()}
    costs = {shape: cost for shape, cost in costs.items() if _is_wanted(engine, pipeline, rollups, shape)}
    size_of = cache(lambda shape: _size(engine, pipeline.tables[shape.table], shape))
    parts = []
    for number in range(1, _MOST_ROLLUPS + 1):
        options = [(shape, served) for shape, served in _options(costs) if size_of(shape).share <= _LEAST_SHARE_SAVED]
        saved = {
            shape: sum(costs[each].seconds for each in served) * (1 - size_of(shape).share) for shape, served in options
        }
        if not options:
            break
        shape, served = max(options, key=lambda each: saved[each[0]])
        size, queries = size_of(shape), sum(costs[each].queries for each in served)
        seconds = sum(costs.pop(each).seconds for each in served)
        with suppress(InputError):
            dataset = _dataset(engine, pipeline.tables[shape.table], shape, number)
            ddl = suggest(
                engine,
                pipeline,
                database,
                dataset,
                Wanted((), [*dataset.dimensions], [shape.grain] * bool(shape.grain)),
            )
            estimate = (
                f"Estimated saving: {saved[shape]:,.2f} s of the {seconds:,.2f} s that slow queries took "
                f"({queries:,} of them). "
                f"Estimated size: {size.rows:,} rows, and {size.bytes / 2**20:,.2f} MiB before compression."
            )
            parts.append(f"{comment(estimate)}\n{ddl.rstrip()}")
    nothing = f"No rollup would halve the work of the queries that took over {SLOW_SECONDS * 1000:.0f} ms."
    return "\n\n".join([*(parts or [comment(nothing)]), *map(comment, _unread(target, database))]) + "\n"


def _options(costs: Mapping[QueryShape, QueryCost]) -> Iterator[tuple[QueryShape, list[QueryShape]]]:
    """Yield rollups, each with the shapes that it answers: one for each costly shape, and one for the first few."""
    costly = sorted(costs, key=lambda each: -costs[each].seconds)[:_MOST_WEIGHED]
    joined = costly[:1]
    for each in costly[1:]:
        joined += filter(None, [joined[-1].joined(each)])
    for shape in dict.fromkeys([*costly, *joined]):
        both = {each: shape.joined(each) for each in costs}
        served = [each for each, one in both.items() if one and (one.keys, one.grain) == (shape.keys, shape.grain)]
        yield reduce(lambda a, b: a.joined(b) or a, served, shape), served


def _is_wanted(engine: Engine, pipeline: Pipeline, rollups: Rollups, shape: QueryShape) -> bool:
    """Tell whether the table still has the shape's columns, and no rollup answers it yet."""
    if not (table := pipeline.tables.get(shape.table)):
        return False
    select = AggregateSelect(table, _keys(shape), frozenset(), _totals(engine, table, shape), {})
    if not select.columns <= table.columns.keys():
        return False
    with suppress(UnanswerableError):
        route = rollups.best_route(table, lambda each: select.queries(engine, each, explain=False), 0, as_stored=True)
        return route.reads_raw_rows
    return True


def _size(engine: Engine, table: Table, shape: QueryShape) -> _Size:
    """Count the groups, and weigh a sample of them."""
    keys, totals = ", ".join(each.sql for each in _keys(shape)) or "0", _totals(engine, table, shape)
    columns = quote_all(sorted(frozenset[str]().union(*map(columns_of, (*_keys(shape), *totals))))) or "0"
    rows, raw = engine.rows(f"SELECT uniq(tuple({keys})), sum(byteSize({columns})) FROM {table.name.sql}")[0]
    states = (Total.of(each).call("State").sql for each in totals if isinstance(each, Call))
    sample = f"sipHash64(toString(tuple({keys}))) % {rows // _SAMPLED_GROUPS + 1} = 0"
    row = ", ".join([keys, "count()", *states])
    each_row = engine.value(
        f"SELECT ifNotFinite(avg(size), 0) FROM (SELECT length(formatRow('RowBinary', {row})) "
        f"AS size FROM {table.name.sql} WHERE {sample} GROUP BY {keys if _keys(shape) else 'tuple()'})"
    )
    return _Size(rows, round(rows * each_row), rows * each_row / max(1, raw))


def _keys(shape: QueryShape) -> tuple[Expr, ...]:
    bucket = [Call(GRAINS[shape.grain][0], (Ref(shape.time),))] if shape.grain else []
    return (*bucket, *map(Ref, sorted(shape.keys)))


def _totals(engine: Engine, table: Table, shape: QueryShape) -> tuple[Expr, ...]:
    return tuple(parse_expression(engine, table.name, table.columns, each) for each in sorted(shape.totals))


def _dataset(engine: Engine, table: Table, shape: QueryShape, number: int) -> Dataset:
    def field(expr: Expr) -> Field:
        return Field(expr, type_of(engine, table, expr))

    totals = (each for each in _totals(engine, table, shape) if isinstance(each, Call) and each.args)
    measures = {
        "_".join([each.name, *sorted(columns_of(each)), *(p.sql for p in each.parameters)]): each for each in totals
    }
    return Dataset(
        f"{table.name.table}_rollup_{number}",
        table,
        field(Ref(shape.time)) if shape.time else None,
        frozenset(),
        {},
        {name: field(Ref(name)) for name in sorted(shape.keys)},
        {name: field(each) for name, each in measures.items()},
    )


def _unread(target: Target, database: str) -> Iterator[str]:
    """A rollup is read if a query has read it, or anything that is computed from it. A dictionary always counts."""
    pipeline, since = target.deployed(), target.journal.reads_noted_from.get()
    read = {*target.journal.last_reads.all(), *pipeline.dictionaries}
    read |= {name for name, each in pipeline.definitions.items() if each.kind is Kind.REFRESHABLE}
    count = 0
    while count != (count := len(read)):
        feeding = (each for name, each in pipeline.definitions.items() if read & {name, each.destination})
        read |= {name for each in list(feeding) for name in each.reads}
    rollups: list[Name] = [name for name in pipeline.tables if _is_rollup(pipeline, name) and not is_internal(name)]
    if since and (unread := [name.short(database) for name in sorted(rollups) if name not in read]):
        day = f"{datetime.fromtimestamp(since, UTC):%Y-%m-%d}"
        yield f"Nothing has read these rollups through Rollhouse since {day}: {', '.join(unread)}."


def _is_rollup(pipeline: Pipeline, name: Name) -> bool:
    views = pipeline.views_into(name)
    return bool(views) and (pipeline.tables[name].is_rollup or any(v.select.group_by is not None for v in views))
