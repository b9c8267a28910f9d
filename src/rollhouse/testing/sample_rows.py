"""Generate rows that are likely to expose a fault: few distinct values, so keys collide, and those that views test."""

import random
import re
from datetime import UTC, datetime, timedelta

from rollhouse.model.pipeline import Pipeline, Table
from rollhouse.sql.expr import Call, Const, Ref, subexpressions
from rollhouse.sql.quoting import literal
from rollhouse.sql.types import Type

Row = dict[str, str]
"""The SQL literal for each column."""


def make_rows(pipeline: Pipeline, table: Table, rng: random.Random, count: int) -> list[Row]:
    named = _named_values(pipeline, table)
    pools = {column.name: [*named.get(column.name, []), *_values(column.type)] for column in table.insertable}
    pools |= (
        {table.deleted.name: ["0", "0", "1"]} if isinstance(table.deleted, Ref) and table.deleted.name in pools else {}
    )
    # Some columns get one value and some get all, so that rows agree in any combination of them.
    pools = {name: rng.sample(pool, min(len(pool), rng.choice([1, 2, 3, 9]))) for name, pool in pools.items() if pool}
    return [{name: rng.choice(pool) for name, pool in pools.items()} for _ in range(count)]


def _named_values(pipeline: Pipeline, table: Table) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for view in (view for name in pipeline.below([table.name]) for view in pipeline.views_from(name)):
        for expr in filter(None, [view.select.where, *view.select.outputs.values()]):
            for call in subexpressions(expr):
                if isinstance(call, Call) and call.name in ("equals", "in", "greaterOrEquals", "lessOrEquals"):
                    column, value = call.args
                    if isinstance(column, Ref) and isinstance(value, Const):
                        found.setdefault(column.name, []).extend(re.findall(r"'(?:[^'\\]|\\.)*'|-?[\d.]+", value.sql))
    return found


def _values(type: Type) -> list[str]:
    bare = type.bare
    if bare.name.startswith("Enum"):
        return list(map(literal, bare.labels[:3]))
    if bare.is_time:
        # Recent, so that no TTL takes them.
        start = datetime.now(UTC).replace(minute=0, second=0) - timedelta(hours=1)
        moments = [start + timedelta(minutes=step) for step in (0, 20, -70, -1500)]
        return [literal(f"{moment:%Y-%m-%d %H:%M:%S}"[: None if "Time" in bare.name else 10]) for moment in moments]
    if bare.is_number:
        whole = ["1", "10", "20", "60"] if bare.is_integer else ["1.25", "10.14", "20", "60.5"]
        return whole if bare.name.startswith("UInt") else [*whole, "-1"]
    if bare.name == "Array":
        return [f"[{', '.join(_values(bare.inner[0])[start : start + 2])}]" for start in (0, 1)]
    if bare.name == "Map":
        return [f"map({k}, {v})" for k, v in zip(*map(_values, bare.inner), strict=False)]
    texts = {"String": "abc", "FixedString": "abc", "IPv4": ["10.0.0.1", "10.0.0.2"], "Bool": ["true", "false"]}
    return list(
        map(
            literal,
            texts.get(bare.name, [f"00000000-0000-0000-0000-00000000000{n}" for n in "123" if bare.name == "UUID"]),
        )
    )
