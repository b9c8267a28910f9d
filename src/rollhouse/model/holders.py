"""Follow a column through the pipeline: which expression over each table's rows has its value."""

import re
from collections.abc import Collection, Iterator, Mapping
from graphlib import TopologicalSorter

from rollhouse.model.pipeline import Merge, Pipeline, Table, View, stores_seen_keys
from rollhouse.sql.columns import Column
from rollhouse.sql.expr import Call, Expr, Ref, columns_of, is_of_one_row, substitute
from rollhouse.sql.quoting import Name

Holders = Mapping[Name, Collection[Expr]]

_WIDE = r"(String|UUID|U?Int(64|128|256))"
_KEEPS_VALUE = re.compile(rf"to{_WIDE}(OrZero|OrNull)?|toLowCardinality|toNullable|assumeNotNull")
_HOLDS_ANY = re.compile(rf"'(\w+\()*{_WIDE}\)*'")


def holders_of(pipeline: Pipeline, names: Collection[str]) -> Holders:
    """Return the tables that have a column of one of `names`, take it from a table above, or give it to one below.

    A table that has such a column is not searched for another: that might be about someone else.
    """
    found = {name: own_holders(table, names) for name, table in pipeline.tables.items()}
    views = [
        v for v in pipeline.views.values() if {v.source, v.destination} <= found.keys() and not stores_seen_keys(v.name)
    ]

    def more() -> Iterator[tuple[Name, Expr]]:
        for view in views:
            columns = pipeline.tables[view.destination].columns
            for name, expr in view.select.outputs.items():
                if _unwrapped(expr) in found[view.source] and _has_one_value(columns.get(name)):
                    yield view.destination, Ref(name)
        for view in (view for view in views if not found[view.source]):
            for each in found[view.destination]:
                if value := _above(pipeline, view, each):
                    yield view.source, value

    while new := next(((name, expr) for name, expr in more() if expr not in found[name]), None):
        found[new[0]].append(new[1])
    return {name: each for name, each in found.items() if each}


def own_holders(table: Table, names: Collection[str]) -> list[Expr]:
    return [Ref(name) for name in names if _has_one_value(table.columns.get(name))]


def kept_apart(pipeline: Pipeline, holders: Holders, tops: Collection[Name]) -> set[Name]:
    """Return `tops`, and the tables below in which each value has rows of its own, so that removing those is exact."""
    found = set(tops)
    feeding = {name: [view.source for view in pipeline.views_into(name)] for name in holders}
    for name in (name for name in TopologicalSorter(feeding).static_order() if name in holders):
        table = pipeline.tables[name]
        read = table.inputs(column for each in holders[name] for column in columns_of(each))
        if all(table.merges.get(column) in (Merge.NEVER, Merge.KEY) for column in read) and all(
            view.source in found and {_above(pipeline, view, each) for each in holders[name]} == {*holders[view.source]}
            for view in pipeline.views_into(name)
        ):
            found.add(name)
    return found


def _above(pipeline: Pipeline, view: View, holder: Expr) -> Expr | None:
    """Return a holder of the view's destination as an expression over a row of its source."""
    outputs = view.select.outputs
    expanded = pipeline.tables[view.destination].expanded(holder, outputs.keys())
    value = _unwrapped(substitute(expanded, outputs))
    is_known = (
        columns_of(expanded) <= outputs.keys() and columns_of(value) <= pipeline.tables[view.source].columns.keys()
    )
    return value if is_known and columns_of(value) and is_of_one_row(value) else None


def _unwrapped(expr: Expr) -> Expr:
    """Return `expr` without the conversions around it that keep different values apart."""
    match expr:
        case Call("CAST" | "_CAST", (value, type)) if _HOLDS_ANY.fullmatch(type.sql):
            return _unwrapped(value)
        case Call(name, (value,)) if _KEEPS_VALUE.fullmatch(name):
            return _unwrapped(value)
    return expr


def _has_one_value(column: Column | None) -> bool:
    several = ("AggregateFunction", "Array", "Map", "Tuple", "Nested", "JSON")
    return column is not None and column.kind != "EPHEMERAL" and column.type.bare.name not in several
