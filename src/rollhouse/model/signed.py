"""Signed rollups: those from which a view with FINAL takes replaced rows back, by inserting their negatives."""

from rollhouse.model.aggregates import traits
from rollhouse.model.pipeline import Merge, Pipeline, Table, View
from rollhouse.model.totals import Total
from rollhouse.sql.columns import Column
from rollhouse.sql.expr import Call, Const, Expr, Ref, columns_of
from rollhouse.sql.quoting import Name, literal, quote
from rollhouse.sql.types import Type

_STATES = ("sum", "count", "avg")
_CASTS = ("toInt32", "toInt64", "toInt128", "CAST")


def signed_columns(pipeline: Pipeline, table: Name) -> frozenset[str]:
    """Return the columns of `table` that get negative partial results, from a view with FINAL or a table above."""
    found: set[str] = set()
    for view in pipeline.views_into(table):
        if view.is_final:
            found |= negated_by(view, pipeline.tables[table]) if table in pipeline.tables else set()
        elif view.source != table and (above := signed_columns(pipeline, view.source)):
            found |= {name for name, expr in view.select.outputs.items() if columns_of(expr) & above}
    return frozenset(found)


def negated_by(view: View, table: Table) -> set[str]:
    """Return the columns whose values a view with FINAL negates. There are none if its `table` is no rollup."""
    given = (column for column in table.stored if column.name in view.select.outputs or column.default)
    return {column.name for column in given if table.is_rollup and adds_up(table, column)}


def result_over(view: View, table: Table, rows: str) -> str:
    """Return the SELECT of a view with FINAL over the query `rows`. Where `table` takes no NULL, a sum of none is 0."""
    query, names = view.definition.select_over(view.source, rows), negated_by(view, table)
    nullable = (each.name for each in view.definition.columns if each.name in names and each.type.nullable)
    zeroed = [f"ifNull({quote(n)}, 0) AS {quote(n)}" for n in nullable if not table.columns[n].type.nullable]
    return f"SELECT * REPLACE ({', '.join(zeroed)}) FROM ({query})" if zeroed else query


def adds_up(table: Table, column: Column) -> bool:
    """Tell whether a merge adds up the column's numbers, or its states of a sum, a count or an average."""
    function, merge = column.type.merged_by, table.merges[column.name]
    if merge is not Merge.FUNCTION or function is None:
        return merge is Merge.SUM
    return (
        bool(state_of(column)) if column.type.name == "AggregateFunction" else traits(function.name).merged_by == "sum"
    )


def state_of(column: Column) -> str:
    """Return `sum`, `count` or `avg` if the column holds states of that function or of its -If form."""
    function = column.type.merged_by.name.removesuffix("If") if column.type.merged_by else ""
    return function if column.type.name == "AggregateFunction" and function in _STATES else ""


def count_column(pipeline: Pipeline, table: Name) -> str | None:
    """Return a signed column that counts each group's rows. A group for which it adds up to zero is gone."""
    signed = signed_columns(pipeline, table)
    by_view = [
        {name for name, expr in view.select.outputs.items() if _counts(pipeline, view, expr)}
        for view in pipeline.views_into(table)
    ]
    return min(signed.intersection(*by_view), default=None)


def _counts(pipeline: Pipeline, view: View, expr: Expr) -> bool:
    if isinstance(expr, Call) and expr.name in _CASTS:
        return _counts(pipeline, view, expr.args[0])
    is_call = isinstance(expr, Call) and expr.aggregate
    total = Total.of(expr) if isinstance(expr, Call) and is_call else Total("sum", (expr,))
    if total.conditions or (not is_call and view.select.group_by is not None):
        return False
    if view.is_final or not signed_columns(pipeline, view.source):
        return total in (Total("count"), Total("sum", (Const("1"),)))
    return total.args == (Ref(count_column(pipeline, view.source) or ""),)


def summed_type(column: Column) -> Type:
    """Return the type of the number that is added up: the column's own, or that of the sum in its state."""
    if not state_of(column):
        return column.type.bare
    value = Type("Int64") if state_of(column) == "count" else column.type.inner[1].bare
    if value.is_decimal:
        return Type("Int256" if value.whole_digits + value.scale > 38 else "Int128")
    return Type("Float64" if value.is_float else f"Int{max(64, value.bits) if value.is_integer else 64}")


def summed(column: Column) -> str:
    """Return SQL for the number that is added up: the column's value, or the sum in a state of `sum` or `avg`."""
    if not state_of(column):
        return quote(column.name)
    type = summed_type(column)
    return f"reinterpretAs{type.name}(substring({_bytes(column)}, 1 + {_flag(column)}, {type.bits // 8}))"


def negated(column: Column) -> str:
    """Return SQL for the value that cancels the column's when the two are merged.

    A state is edited as the bytes that a part stores. It is a sum, a count as a varint, or both for `avg`. A flag comes
    first if its argument is Nullable, and stands alone, as 0, if there was no value. Counts wrap around at 64 bits.
    """
    function, data, type = state_of(column), _bytes(column), summed_type(column)
    if not function:
        return f"_CAST(negate({quote(column.name)}), {literal(column.type.sql)})"
    pieces, size = [f"left({data}, {_flag(column)})"], 0 if function == "count" else type.bits // 8
    if size:
        pieces.append(f"reinterpretAsFixedString(to{type.name}(negate({summed(column)})))")
    if function != "sum":
        rest = f"if({data} = char(0), {data}, substring({data}, 1 + {_flag(column)} + {size}))"
        count = f"toUInt64(negate(finalizeAggregation(CAST({rest}, 'AggregateFunction(count)'))))"
        varint = ", ".join(f"bitOr(bitShiftRight(__n, {shift}), 128)" for shift in range(0, 63, 7))
        pieces.append(f"arrayMap(__n -> char({varint}, bitShiftRight(__n, 63)), [{count}])[1]")
    return f"CAST(if({data} = char(0), {data}, concat({', '.join(pieces)})), {literal(column.type.sql)})"


def _bytes(column: Column) -> str:
    return f"CAST({quote(column.name)}, 'String')"


def _flag(column: Column) -> str:
    """Return SQL for the number of bytes, 0 or 1, before the numbers in a state."""
    if state_of(column) == "count":
        return f"toUInt8(length({_bytes(column)}) > 1 AND startsWith({_bytes(column)}, char(1)))"
    return f"toUInt8(length(CAST(defaultValueOfTypeName({literal(column.type.sql)}), 'String')) = 1)"
