"""Rules about values that do not fit the columns that they are stored in."""

import re

from rollhouse.check.rule import ERROR, WARNING, Fault, Faults, Link
from rollhouse.sql.expr import Const, aggregates_of
from rollhouse.sql.types import Type


def narrowing_type(link: Link) -> Faults:
    given = {column.name: column.type for column in link.view.definition.columns}
    for column, _, expr in link.outputs():
        if column.name in given and not isinstance(expr, Const) and (loss := _loss(given[column.name], column.type)):
            is_certain = link.adds_up(column) and "cut" in loss
            yield Fault(
                ERROR if is_certain else WARNING,
                f"{column.name} is computed as {given[column.name].bare.sql} "
                f"and stored as {column.type.bare.sql}, so {loss}",
                f"{column.name} {given[column.name].sql}",
            )


def sum_overflows(link: Link) -> Faults:
    given = {column.name: column.type for column in link.view.definition.columns}
    for column, _, expr in link.outputs():
        type, computed = column.type.bare, given.get(column.name, column.type)
        type = computed.bare if aggregates_of(expr) and computed.is_integer and computed.bits < 32 else type
        is_small = (type.is_integer and type.bits <= 32) or (type.is_decimal and type.whole_digits < 10)
        if link.adds_up(column) and (is_small or type.name == "Float32"):
            wide = f"Decimal(38, {type.parameters[1]})" if type.is_decimal else re.sub(r"\d+", "64", type.name)
            fate = "loses precision" if type.is_float else "overflows"
            yield Fault(
                WARNING,
                f"{link.name} adds up {column.name} as {type.sql}, which {fate} without an error",
                f"{column.name} {wide}",
            )


def null_into_required(link: Link) -> Faults:
    given = {column.name: column.type for column in link.view.definition.columns}
    filtered = link.view.select.where is not None and re.search(
        r"isNotNull|notEquals|greater", link.view.select.where.sql
    )
    for column, _, expr in link.outputs():
        if column.name in given and given[column.name].nullable and not column.type.nullable and not filtered:
            value = column.name if not aggregates_of(expr) else "..."
            yield Fault(
                WARNING,
                f"{column.name} may be NULL, which {link.name} cannot store, so such an event fails the view",
                f"ifNull({value}, {'0' if column.type.is_number else repr('')}) AS {column.name}",
            )


def _loss(given: Type, stored: Type) -> str | None:
    a, b = given.bare, stored.bare
    if a.name == b.name == "Array":
        return _loss(a.inner[0], b.inner[0])
    if a.is_float and (b.is_decimal or b.is_integer):
        return "each value is cut, not rounded"
    if a.is_decimal and (b.is_integer or (b.is_decimal and b.scale < a.scale)):
        return "the last digits of each value are cut"
    if (a.is_decimal and b.is_float) or (a.is_number and b.name == "Float32" != a.name and a.bits > 16):
        return "it is no longer exact"
    if a.is_integer and b.is_integer and a.name.startswith("Int") and b.name.startswith("UInt"):
        return "a negative value wraps around"
    if a.is_integer and b.is_integer and b.bits < a.bits:
        return "a large value wraps around"
    if a.name in ("DateTime64", "Date32") and b.name in ("DateTime", "Date"):
        return "fractions of a second, or dates outside the type's range, are lost"
    if a.name == "DateTime" and b.name in ("Date", "Date32"):
        return "the time of day is lost"
    return None
