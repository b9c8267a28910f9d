"""Generate rows that are likely to expose a fault: few distinct values, so keys collide, and those that views test."""

import random
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from rollhouse.model.pipeline import Pipeline, Table
from rollhouse.sql.expr import Call, Const, Expr, Ref, subexpressions
from rollhouse.sql.query import Union
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.types import Type

Row = dict[str, str]
"""The SQL literal for each column."""

_START = datetime(2026, 3, 10, 12, tzinfo=UTC)
_TESTS = re.compile(r"(not)?(equals|in|i?like)|(less|greater)(orequals)?|position\w*|(starts|ends)with|hastoken\w*")
_PARSES_TIME = re.compile(r"toDate|parseDateTime")
_TEXTS = {
    "IPv4": ["10.0.0.1", "10.0.0.2"],
    "IPv6": ["::1", "::2"],
    "Bool": ["true", "false"],
    "UUID": [f"00000000-0000-0000-0000-00000000000{n}" for n in "123"],
}


def make_rows(
    pipeline: Pipeline, table: Table, rng: random.Random, count: int, *, texts: str = "abc", around: datetime = _START
) -> list[Row]:
    """Return rows for `table`, with times `around` a moment. Each character of `texts` is a value for its strings."""
    named = _named_values(pipeline, table)
    times = _read_as_times(pipeline, table)
    pools = {
        column.name: _values(Type("DateTime") if column.name in times else column.type, texts, around)
        for column in table.insertable
    }
    pools |= (
        {table.deleted.name: ["0", "0", "1"]} if isinstance(table.deleted, Ref) and table.deleted.name in pools else {}
    )
    # Some columns get one value and some get all, so that rows agree in any combination of them.
    pools = {name: rng.sample(pool, min(len(pool), rng.choice([1, 2, 3, 9]))) for name, pool in pools.items() if pool}
    for name in sorted(named.keys() & pools.keys()):
        pools[name] = [*named[name], *pools[name][: max(2, len(named[name]) // 2)]]
    return [{name: rng.choice(pool) for name, pool in pools.items()} for _ in range(count)]


def _named_values(pipeline: Pipeline, table: Table) -> dict[str, list[str]]:
    """Return the constants that the views below `table` test each of its columns against."""
    found: dict[str, dict[str, None]] = {}
    for call in _parts_of_views(pipeline, table):
        match call:
            case Call(test, (Ref(name), Const(sql)) | (Const(sql), Ref(name))) if _TESTS.fullmatch(test.lower()):
                values = re.findall(r"'(?:[^'\\]|\\.)*'|-?[\d.]+", sql.replace("%", "") if "ike" in test else sql)
                found.setdefault(name.rpartition(".")[2], {}).update(dict.fromkeys(values))
    return {name: list(values) for name, values in found.items()}


def _read_as_times(pipeline: Pipeline, table: Table) -> set[str]:
    """Return the String columns of `table` that a view below it parses as a time."""
    calls = (each for each in _parts_of_views(pipeline, table) if isinstance(each, Call))
    parsed = {
        arg.name for call in calls if _PARSES_TIME.match(call.name) for arg in call.args[:1] if isinstance(arg, Ref)
    }
    return {column.name for column in table.insertable if column.name in parsed and column.type.bare.name == "String"}


def _parts_of_views(pipeline: Pipeline, table: Table) -> Iterator[Expr]:
    for view in (view for name in pipeline.below([table.name]) for view in pipeline.views_from(name)):
        yield from (part for expr in _expressions(view.definition.query) for part in subexpressions(expr))


def _expressions(union: Union) -> Iterator[Expr]:
    for query in union:
        yield from (*query.where, *query.having, *(expr for _, expr in query.outputs))
        for inner in (*query.subqueries, *(each.rows for each in query.inputs)):
            yield from () if isinstance(inner, Name) else _expressions(inner)


def _values(type: Type, texts: str, around: datetime) -> list[str]:
    bare = type.bare
    if bare.name.startswith("Enum"):
        return list(map(literal, bare.labels[:3]))
    if bare.is_time:
        moments = [around + timedelta(minutes=step) for step in (0, 20, -70, -1500)]
        return [literal(f"{moment:%Y-%m-%d %H:%M:%S}"[: None if "Time" in bare.name else 10]) for moment in moments]
    if bare.is_number:
        whole = ["1", "10", "20", "60"] if bare.is_integer else ["1.25", "10.14", "20", "60.5"]
        return whole if bare.name.startswith("UInt") else [*whole, "-1"]
    if bare.name in ("String", "FixedString"):
        return list(map(literal, texts))
    if bare.name not in ("Array", "Map", "Tuple"):
        return list(map(literal, _TEXTS.get(bare.name, [])))
    inner = [_values(each, texts, around) for each in bare.inner]
    if bare.name == "Array":
        return [f"[{', '.join(inner[0][start : start + 2])}]" for start in (0, 1)]
    return [f"{bare.name.lower()}({', '.join(parts)})" for parts in zip(*inner, strict=False)]
