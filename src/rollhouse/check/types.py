"""Rules about values that do not fit the columns that they are stored in."""

import re

from rollhouse.check.rule import ERROR, WARNING, Fault, Faults, Link
from rollhouse.ingest.convert import families
from rollhouse.model.aggregates import PICKS, fraction_digits, is_additive, traits_of
from rollhouse.model.casts import Loss, LossKind, losses
from rollhouse.model.pipeline import Pipeline
from rollhouse.model.totals import conjuncts
from rollhouse.sql.columns import Column
from rollhouse.sql.expr import Call, Const, Expr, Ref, aggregates_of, columns_of, subexpressions
from rollhouse.sql.statement import Statement
from rollhouse.sql.types import Type

_TESTS = re.compile(
    r"(not)?(equals|in|i?like|empty)|(less|greater)(orequals)?|and|or|xor|not|is(not)?null|has\w*|match"
)
_REJECTS_NULL = re.compile(r"isNotNull|(not)?([eE]quals|[eE]mpty|I?[lL]ike)|in|(less|greater)(OrEquals)?|not")
_ARITHMETIC = re.compile(r"plus|minus|negate|abs|if|multiIf|ifNull|coalesce|least|greatest|toU?Int64|assumeNotNull")


def narrowing_type(link: Link) -> Faults:
    """Find a result stored in a type that wraps, cuts, rounds, pads or parses it, at any depth. It is an error if a sum
    is cut, an Enum lacks or renames a value, or a Tuple's element has another name.
    """
    for column, _, expr in link.outputs():
        given = link.result_types.get(column.name, column.type)
        found = _losses(link, column, expr)
        certain = [
            loss
            for loss in found
            if (loss.kind is LossKind.CUT and link.adds_up(column))
            or (loss.kind is LossKind.WRONG and _takes_any_value(link, expr, given))
        ]
        for loss in (certain or found)[:1]:
            yield Fault(
                ERROR if certain else WARNING,
                f"{column.name} is computed as {given.bare.sql} and stored as {column.type.bare.sql}, so {loss.text}",
                f"{column.name} {given.sql}",
            )


def _losses(link: Link, column: Column, expr: Expr) -> list[Loss]:
    given = link.result_types.get(column.name, column.type)
    return [loss for loss in losses(given, column.type) if _can_happen(link, expr, given, column.type, loss)]


def _can_happen(link: Link, expr: Expr, given: Type, stored: Type, loss: Loss) -> bool:
    """Whether `expr` can give a value that suffers the loss. Its type may have such values though it never does."""
    if isinstance(expr, Const):
        if expr.sql.lstrip("-").isdecimal() and stored.is_integer:
            room = 2 ** (stored.bits - (not stored.is_unsigned))
            return not (0 if stored.is_unsigned else -room) <= int(expr.sql) < room
        decimals = expr.sql.partition(".")[2].rstrip("0")
        return loss.kind is LossKind.CUT and decimals.isdecimal() and len(decimals) > stored.scale
    if loss.kind is LossKind.CUT and (stored.is_decimal or stored.bare.name == "Int64"):
        return fraction_digits(expr, link.type_of) != 0
    if loss.kind is LossKind.RANGE and stored.bare.name in ("Int64", "Float64"):
        return not _is_small_integer(link, expr)
    while isinstance(expr, Call) and expr.aggregate and expr.aggregate.base in PICKS and expr.args:
        expr = expr.args[0]
    is_test = isinstance(expr, Call) and _TESTS.fullmatch(expr.name.lower())
    return not (is_test and given.bare.name == "UInt8")


def _is_small_integer(link: Link, expr: Expr) -> bool:
    """Whether an integer is made of counts and of 32-bit values, and so stays far below 2^53."""
    type = link.type_of(expr)
    if isinstance(expr, Const) or (type and (type.bare.name == "Bool" or (type.is_integer and type.bits <= 32))):
        return True
    if not isinstance(expr, Call):
        return False
    if expr.aggregate and expr.aggregate.base not in ("sum", *PICKS):
        return traits_of(expr).has_zero and not expr.aggregate.base.startswith("sum")
    keeps_size = expr.aggregate or _ARITHMETIC.fullmatch(expr.name)
    parts = expr.args[:1] if expr.aggregate else expr.args
    return expr.name == "length" or (bool(keeps_size) and all(_is_small_integer(link, part) for part in parts))


def _takes_any_value(link: Link, expr: Expr, given: Type) -> bool:
    """Whether the view has no filter that might keep out the Enum values that the destination lacks."""
    if not any(leaf.name.startswith("Enum") for leaf in given.leaves()):
        return True
    where = link.view.select.where
    is_whole = isinstance(expr, Ref) or (
        isinstance(expr, Call) and expr.aggregate is not None and "If" not in expr.aggregate.combinators
    )
    return is_whole and not (where and columns_of(where) & columns_of(expr))


def sum_overflows(link: Link) -> Faults:
    """Find a view's sum, also in a map, kept in 32 bits or fewer, or in a decimal with under 10 whole digits."""
    for column, _, expr in link.outputs():
        if link.has_group_by and link.adds_up(column) and not (aggregates_of(expr) and is_additive(expr)):
            continue  # That it is added up at all is another rule's finding.
        type, computed = column.type.bare, link.result_types.get(column.name, column.type)
        wraps = any("WithOverflow" in call.name for call in aggregates_of(expr))
        casts = (
            part for part in subexpressions(expr) if isinstance(part, Call) and re.match("toU?Int|_?CAST", part.name)
        )
        steps = [computed, *filter(None, (link.type_of(each) for each in casts if aggregates_of(each)))]
        type = next((t.bare for t in steps if aggregates_of(expr) and t.is_integer and t.bits < 32 + wraps), type)
        if (summed := link.summed_maps.get(column.name)) and column in summed.values:
            type = type.inner[0].bare
        elif link.merged_by(column) == "sumMap":
            type = type.leaves()[-1]
        elif not link.adds_up(column):
            continue
        is_narrowed = type == column.type.bare and any(
            loss.kind is not LossKind.CUT for loss in _losses(link, column, expr)
        )
        yield from () if is_narrowed else overflow(link.name, column, type)


def overflow(adder: str, column: Column, type: Type) -> Faults:
    """Warn about `column` if `type`, in which `adder` adds up its values, is too small for sums."""
    is_small = (type.is_integer and type.bits <= 32) or (type.is_decimal and type.whole_digits < 10)
    if is_small or type.name in ("Float32", "BFloat16"):
        wide = f"Decimal(38, {type.scale})" if type.is_decimal else re.sub(r"\d+", "64", type.name.lstrip("B"))
        effect = "loses precision" if type.is_float else "overflows"
        yield Fault(
            WARNING,
            f"{adder} adds up {column.name} as {type.sql}, which {effect} without an error",
            f"{column.name} {wide if column.type.is_number else column.type.sql.replace(type.sql, wide)}",
        )


def null_into_required(link: Link) -> Faults:
    """Find a Nullable result in a column that is not Nullable."""
    given = link.result_types
    tests = (each for each in conjuncts(link.view.select.where) if isinstance(each, Call))
    # A comparison with NULL lets no row through.
    filtered = {name for each in tests if _REJECTS_NULL.fullmatch(each.name) for name in columns_of(each)}
    for column, _, expr in link.outputs():
        if link.view.is_final and link.adds_up(column):
            continue
        maybe = {
            name for name in columns_of(expr) if name in link.source.columns and link.source.columns[name].type.nullable
        }
        is_filtered = maybe <= filtered if maybe else bool(columns_of(expr) & filtered)
        if column.name in given and given[column.name].nullable and not column.type.nullable and not is_filtered:
            value = column.name if not aggregates_of(expr) else "..."
            yield Fault(
                WARNING,
                f"{column.name} may be NULL, which {link.name} cannot store, so such an event fails the view",
                f"ifNull({value}, {'0' if column.type.is_number else repr('')}) AS {column.name}",
            )


def unreadable_type(pipeline: Pipeline, definition: Statement) -> Faults:
    """Find an `AggregateFunction` column, which events cannot fill, in a table that no view fills. For a rollup it is a
    warning, since `INSERT ... SELECT` may fill it.
    """
    table = pipeline.tables.get(definition.name)
    if table is None or not (table.has_parts or table.is_null) or pipeline.views_into(table.name):
        return
    if any(each.destination == table.name for each in pipeline.definitions.values()):
        return  # A refreshable view fills it.
    for column in table.insertable:
        if column.default is None and (refusal := families.refusal(column.type)):
            fix = "send plain values, and let a view or a MATERIALIZED expression compute the column"
            yield Fault(WARNING if table.is_rollup else ERROR, f"{column.name} cannot be filled; {refusal}", fix)
