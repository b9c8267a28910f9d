"""Tell whether rows that share a key must also agree on another expression."""

import re
from collections.abc import Collection, Iterator, Mapping

from rollhouse.model.buckets import bucket_of
from rollhouse.model.pipeline import Pipeline, Table, View, cast
from rollhouse.sql.expr import Call, Const, Expr, Ref, columns_of, is_volatile, substitute
from rollhouse.sql.select import Select
from rollhouse.sql.types import Type

# Functions whose result identifies their arguments. A 32-bit hash does not: among 100,000 values, two probably collide.
_ONE_TO_ONE = re.compile(r"\w*[hH]ash\w*(64|128)|halfMD5|MD5|SHA\d+|toString|negate|tuple|toLowCardinality|hex")


def is_decided_by(expr: Expr, keys: Collection[Expr], table: Table) -> bool:
    """Tell whether rows of `table` that agree on `keys` also agree on `expr`."""
    return _is_decided(expr, keys, table) or _is_decided(table.expanded(expr), [*map(table.expanded, keys)], table)


def key_decides(pipeline: Pipeline, view: View, expr: Expr) -> bool:
    """Tell whether source rows that `view` puts under one key of its destination agree on `expr`, as it is stored."""
    table, source = pipeline.tables[view.destination], pipeline.tables[view.source]
    given = {column.name: column.type for column in view.definition.columns}
    stored = {
        name: cast(value, table.columns[name].type) if may_change(given.get(name), table.columns[name].type) else value
        for name, value in view.select.outputs.items()
        if name in table.columns
    }
    keys = [substitute(table.expanded(key, filled=stored.keys()), stored) for key in table.key]
    forms = [stored[name] for name in stored if view.select.outputs[name] == expr] or [expr]
    return all(is_decided_by(each, keys, source) for each in forms)


def key_decides_across_branches(pipeline: Pipeline, view: View, branch: Select, column: str) -> bool:
    """Tell whether the rows that other branches of a UNION put under the keys of `branch` agree with it on `column`."""
    keys = [key.name for key in pipeline.tables[view.destination].key if isinstance(key, Ref)]

    def agrees(other: Select) -> bool:
        pairs = ((branch.outputs[key], other.outputs[key]) for key in keys if key in branch.outputs)
        is_apart = any(a != b and not (columns_of(a) | columns_of(b)) for a, b in pairs)
        value = branch.outputs[column]
        return other is branch or is_apart or (value == other.outputs[column] and not columns_of(value))

    return all(map(agrees, view.select.branches)) or key_decides(pipeline, view, view.select.outputs[column])


def replacing_tables(pipeline: Pipeline, source: Table) -> Iterator[tuple[Table, Mapping[str, Expr]]]:
    """Yield `source` if it replaces rows, and each such table that its views copy rows to, with its columns' values."""
    if source.is_replacing:
        yield source, {}
    for view in pipeline.views_from(source.name):
        table = pipeline.tables.get(view.destination)
        if table and table.is_replacing and not view.is_final and view.select.group_by is None:
            yield table, view.select.outputs


def replacing_keys(pipeline: Pipeline, source: Table) -> set[str]:
    """Return the columns of `source` by which its rows replace each other, in it or in the tables that it fills."""
    keys = (
        source.expanded(substitute(table.expanded(key), values))
        for table, values in replacing_tables(pipeline, source)
        for key in table.order_by
    )
    return {column.name for column in source.insertable} & set().union(*map(columns_of, keys))


def may_change(given: Type | None, stored: Type) -> bool:
    """Tell whether storing a value may round it, or move it to another time zone."""
    if given is None or given.bare == stored.bare:
        return False
    return (given.is_time and stored.is_time) or (given.is_number and not stored.bare.holds_every(given.bare))


def _lies_in_floored(key: Expr, expr: Expr) -> bool:
    """Tell whether both are like `floor(x / n) * n`, and the `n` of `expr` is a multiple of that of `key`."""
    fine, coarse = _floored(key), _floored(expr)
    return fine is not None and coarse is not None and fine[0] == coarse[0] and coarse[1] % fine[1] == 0


def _floored(expr: Expr) -> tuple[Expr, int] | None:
    match expr:
        case Call("floor", (Call("divide", (number, Const(size))),)) if size.isdecimal() and int(size):
            return number, int(size)
        case Call("multiply", (inner, Const(factor))) if factor.isdecimal() and int(factor):
            return _floored(inner)
        case Call("toInt64" | "toUInt64", (inner,)) | Call("_CAST", (inner, Const("'Int64'" | "'UInt64'"))):
            return _floored(inner)
    return None


def _is_decided(expr: Expr, keys: Collection[Expr], table: Table) -> bool:
    if isinstance(expr, Const) or expr in keys:
        return True
    bucket = bucket_of(expr, table)
    for key in keys:
        if bucket_of(key, table).decides(bucket) or _lies_in_floored(key, expr):
            return True
        if isinstance(key, Call) and _ONE_TO_ONE.fullmatch(key.name) and _is_decided(expr, key.args, table):
            return True
    if not isinstance(expr, Call) or expr.aggregate or expr.name == "arrayJoin" or is_volatile(expr):
        return False
    return all(_is_decided(arg, keys, table) for arg in expr.args)
