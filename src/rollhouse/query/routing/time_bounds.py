"""Turn the conditions that bound a time column into a span. The engine finds each edge by trying the condition."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from rollhouse.model.buckets import time_bucket_of
from rollhouse.model.coverage import BEGINNING, END, SECOND, Span
from rollhouse.model.pipeline import Table
from rollhouse.query.routing.row_facts import NEAR
from rollhouse.query.time_axis import MOMENT
from rollhouse.sql.columns import Column
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import Call, Const, Expr, Ref, columns_of, is_repeatable, substitute
from rollhouse.sql.quoting import literal

_MIRRORED = {"less": "greater", "lessOrEquals": "greaterOrEquals", "equals": "equals"}
_MIRRORED |= {b: a for a, b in _MIRRORED.items()}
_REACHED = {
    "greater": [("greater", True)],
    "greaterOrEquals": [("greaterOrEquals", True)],
    "less": [("greaterOrEquals", False)],
    "lessOrEquals": [("greater", False)],
    "equals": [("greaterOrEquals", True), ("greater", False)],
}
"""For each comparison, those that become true at its edges, each with whether that edge is the start."""


class Bounds(NamedTuple):
    span: Span
    others: frozenset[Expr]
    """The conditions that the span does not stand for."""
    inner: Span
    finer: tuple[Expr, ...]
    """If an edge lies within a microsecond, `span` has all of that and `inner` none, and rows must also meet these."""


def read_bounds(
    engine: Engine, table: Table, time: Column, values: Mapping[str, Expr], conditions: Iterable[Expr]
) -> Bounds:
    """`values` has the expression of each column that is computed from others. Dates count in the project's zone."""
    found = {each: edges for each in conditions if (edges := _edges(table, time, substitute(each, values)))}
    tests = tuple(test for edges in found.values() for test, _ in edges)
    is_fixed = all(map(is_repeatable, tests))
    ticks = iter(_cached(engine.local, time, tests) if is_fixed else _first_ticks(engine, time, tests))
    span, inner, finer, others = Span(), Span(), [], set(conditions)
    per_second, last = _scale(time)
    for condition, edges in found.items():
        own = [(next(ticks), is_start) for _, is_start in edges]
        if any(tick is None or (tick == last and time.type.bare.name == "Date") for tick, _ in own):
            continue
        others.remove(condition)
        for tick, is_start in ((tick or 0, is_start) for tick, is_start in own):
            low, rest = divmod(tick * SECOND, per_second)
            low = BEGINNING if tick == 0 else END if tick >= last else low
            span &= Span(low) if is_start else Span(end=low + bool(rest))
            inner &= Span(low + bool(rest)) if is_start else Span(end=low)
            limit = (Ref(time.name), Const(_value(time, str(tick))))
            finer += [Call("greaterOrEquals" if is_start else "less", limit)] if rest else []
    return Bounds(span, frozenset(others), inner, tuple(finer))


def _edges(table: Table, time: Column, condition: Expr) -> list[tuple[Expr, bool]]:
    """Return conditions over MOMENT that turn from false to true at the edges of `condition`, if that is a bound."""
    if not (isinstance(condition, Call) and condition.name in _REACHED and len(condition.args) == 2):
        return []
    name, (value, limit) = condition.name, condition.args
    if columns_of(limit):
        name, value, limit = _MIRRORED[name], limit, value
    bucket = time_bucket_of(value, table)
    if columns_of(limit) or bucket.of != Ref(time.name) or not bucket.is_distinct:
        return []
    return [
        (Call(test, (substitute(value, {time.name: MOMENT}), limit)), is_start) for test, is_start in _REACHED[name]
    ]


def _first_ticks(engine: Engine, time: Column, tests: tuple[Expr, ...]) -> list[int | None]:
    """Return the first tick since 1970 at which each test holds, by a binary search. None if it is ever NULL."""
    last = _scale(time)[1]
    if time.type.bare.name == "DateTime" and tests and (ticks := _named_ticks(engine, tests)):
        return ticks

    def at(test: Expr, tick: str) -> str:
        return substitute(test, {MOMENT.name: Const(_value(time, tick))}).sql

    steps = f"arrayMap(n -> toInt64(exp2({last.bit_length() - 1} - n)), range({last.bit_length()}))"
    searches = (
        f"if(isNull({at(test, '0')}), NULL, arrayFold((low, step) -> "
        f"if(ifNull({at(test, f'least(low + step - 1, {last - 1})')}, 0), low, low + step), {steps}, toInt64(0)))"
        for test in tests
    )
    ticks = engine.rows(f"SELECT {', '.join(searches)}")[0] if tests else []
    return [each if each is None else min(int(each), last) for each in ticks]


def _named_ticks(engine: Engine, tests: tuple[Expr, ...]) -> list[int | None] | None:
    """Spare the search if each test compares a DateTime column with `toDateTime(x)`, as dashboards write it."""
    limits, steps = [], []
    for test in tests:
        match test:
            case Call(name=name, args=(value, Call(name="toDateTime", args=(limit,)))) if value == MOMENT:
                limits.append(limit.sql)
                steps.append(int(name == "greater"))
            case _:
                return None
    if all(re.fullmatch(r"[1-3][0-9]{9}", each) for each in limits):
        seconds = [*map(int, limits)]
    else:
        seconds = engine.rows(f"SELECT {', '.join(f'toInt64(toDateTime({each}))' for each in limits)}")[0]
    return [None if second is None else second + step for second, step in zip(seconds, steps, strict=True)]


_cached = lru_cache(maxsize=1024)(_first_ticks)


def _scale(time: Column) -> tuple[int, int]:
    """Return the column's ticks in a second, and the tick at which the search ends."""
    type = time.type.bare
    if type.name != "DateTime64":
        return 1, 1 << 32 if type.name == "DateTime" else NEAR.end // SECOND
    per_second = 10 ** int(str(type.parameters[0]))
    return per_second, NEAR.end // SECOND * per_second


def _value(time: Column, tick: str) -> str:
    type, nanoseconds = time.type.bare, 10**9 // _scale(time)[0]
    is_fine = type.name == "DateTime64"
    value = f"fromUnixTimestamp64Nano(toInt64({tick}) * {nanoseconds})" if is_fine else f"toDateTime({tick})"
    return f"_CAST({value}, {literal(type.sql)})"
