"""Rules about what a destination's engine does with a view's rows when it merges them."""

from rollhouse.check.rule import ERROR, WARNING, Fault, Faults, Link, listed
from rollhouse.model.aggregates import (
    adds_up_by_key,
    combines,
    is_additive,
    may_be_empty,
    merges_by,
    merging_function,
    traits_of,
)
from rollhouse.model.merges import arbitrary_columns, declares_dependent_columns
from rollhouse.model.pipeline import Merge
from rollhouse.model.signed import count_column
from rollhouse.sql.columns import Column
from rollhouse.sql.expr import Call, Expr, Ref, aggregates_of, columns_of, is_volatile, show, subexpressions
from rollhouse.sql.select import Feature

_SIMPLE = {"sum", "min", "max", "groupBitOr", "groupBitAnd", "groupBitXor", "sumMap", "minMap", "maxMap"}
_SIMPLE |= {"groupArrayArray", "groupUniqArrayArray"}
"""The functions that a SimpleAggregateFunction can have."""


def key_misses_group(link: Link) -> Faults:
    """Find GROUP BY columns that the destination's ORDER BY lacks or rounds, so merges fold groups together. It is a
    warning if the table has `allow_dimensions_outside_sorting_key = 1`, which says that they follow from the key.
    """
    if not link.has_group_by or link.table.keeps_every_row or not link.table.has_parts:
        return
    loose = [
        (column.name, merge)
        for column, merge, expr in link.outputs(aggregated=False)
        if not (merge is Merge.FUNCTION or column.name in link.summed_maps or is_volatile(expr))
        if not (link.key_decides(expr) or (merge is Merge.SUM and is_additive(expr)))
    ]
    if not loose:
        return
    names = [name for name, _ in loose]
    fix = f"ORDER BY ({', '.join([*map(show, link.table.order_by), *names])})"
    if declares_dependent_columns(link.table) and all(merge is Merge.ANY for _, merge in loose):
        yield Fault(
            WARNING,
            f"the view groups by {listed(names)}, which the key of {link.name} lacks, "
            "so a merge folds different groups into one row if a key ever has two values there",
            fix,
        )
    else:
        yield Fault(
            ERROR,
            f"the view groups by {listed(names)}, but the key of {link.name} does not tell "
            f"{'their' if names[1:] else 'its'} values apart, so a merge folds different groups into one row",
            fix,
        )


def dimension_summed(link: Link) -> Faults:
    """Find a number that is not an amount, outside the key of a Summing table."""
    summed = (each for each in link.outputs(aggregated=False) if link.has_group_by and each[1] is Merge.SUM)
    if names := [column.name for column, _, expr in summed if link.key_decides(expr) and not is_additive(expr)]:
        amounts = [column.name for column, merge, _ in link.outputs(aggregated=True) if merge is Merge.SUM]
        what, them = ("are not amounts", "them") if names[1:] else ("is not an amount", "it")
        yield Fault(
            ERROR,
            f"{listed(names)} {what}, but {link.name} adds {them} up once for every insert",
            f"ENGINE = SummingMergeTree(({', '.join(amounts)}))" if amounts else None,
        )


def aggregate_in_key(link: Link) -> Faults:
    """Find an aggregate in the destination's ORDER BY, so the rows of a group never merge."""
    for column, merge, expr in link.outputs(aggregated=True):
        if merge is Merge.KEY:
            yield Fault(
                WARNING,
                f"{column.name} is {show(expr)} of one insert and is part of the key of {link.name}, "
                "so the rows of a group never merge",
            )


def not_additive(link: Link) -> Faults:
    """Find an average, distinct count, maximum, ratio or rounded sum in a column or a Nested `...Map` that is added up,
    and a sum of two sums of which one may be NULL. A divided Decimal sum is a warning.
    """
    for column, _, expr in link.outputs(aggregated=True):
        summed = link.summed_maps.get(column.name)
        if summed and column in summed.values and not adds_up_by_key(expr, link.type_of):
            sums = (traits_of(call).merged_by or "" for call in aggregates_of(expr))
            yield Fault(
                WARNING if all(each.startswith(("sum", "groupArray")) for each in sums) else ERROR,
                f"{link.name} adds up {column.name} for each {summed.keys[0].name}, but the sum of {show(expr)} "
                "over each insert is not its value over all rows",
                "store the whole map in a SimpleAggregateFunction or AggregateFunction column",
            )
        elif link.adds_up(column) and not is_additive(expr, link.type_of):
            # The division of a Decimal drops digits only if it does not come out even.
            may_be_exact = is_additive(expr) and any(
                isinstance(p, Call) and p.name == "divide" for p in subexpressions(expr)
            )
            yield Fault(
                WARNING if may_be_exact else ERROR,
                f"{link.name} adds up {column.name}, but the sum of {show(expr)} over each insert is not "
                "its value over all rows",
                _as_state(link, column.name, expr),
            )


def merged_another_way(link: Link) -> Faults:
    """Find a `SimpleAggregateFunction` that does not match what the view computes."""
    for column, merge, expr in link.outputs(aggregated=True):
        function = column.type.merged_by
        if merge is not Merge.FUNCTION or function is None or link.adds_up(column):
            continue
        is_state = column.type.name == "AggregateFunction"
        if not (combines(expr) if is_state else _is_merged_by(link, column, expr, function.name)):
            yield Fault(
                WARNING if is_state else ERROR,
                f"{link.name} merges {column.name} with {function.name}, which over each insert's {show(expr)} "
                "does not give its value over all rows",
                _as_state(link, column.name, expr),
            )


def aggregate_not_merged(link: Link) -> Faults:
    """Find an aggregate in a column of which a merge keeps one value."""
    for column, merge, expr in link.outputs(aggregated=True):
        if merge is Merge.ANY and not merges_by(expr, "any") and column.name not in link.summed_maps:
            simple = merging_function(expr, link.type_of)
            yield Fault(
                ERROR,
                f"{link.name} does not combine {column.name}: "
                f"a merge keeps one insert's {show(expr)} and drops the rest",
                f"{column.name} SimpleAggregateFunction({simple}, {column.type.sql})"
                if simple in _SIMPLE
                else _as_state(link, column.name, expr),
            )


def aggregate_replaced(link: Link) -> Faults:
    """Find an aggregate in a Replacing table, other than the greatest version and its `argMax`. An `argMax` that passes
    over NULLs is a warning.
    """
    version = link.table.version
    winner = link.view.select.outputs.get(version.name) if isinstance(version, Ref) else None
    order = winner.args[0] if isinstance(winner, Call) and winner.name == "max" else None
    lost: dict[str, Expr] = {}
    for column, merge, expr in link.outputs(aggregated=True):
        goes_with_it = (
            call == winner if call.name == "max" else call.name in ("argMax", "max_by") and call.args[1] == order
            for call in aggregates_of(expr)
        )
        if merge is Merge.LATEST and link.table.is_replacing and not all(goes_with_it) and not merges_by(expr, "any"):
            lost[column.name] = expr
        elif merge is Merge.LATEST and link.table.is_replacing:
            picked = (call for call in aggregates_of(expr) if traits_of(call).picks_by)
            for call in [each for each in picked if (type := link.type_of(each.args[0])) and type.nullable][:1]:
                yield Fault(
                    WARNING,
                    f"{show(call)} passes over a NULL within one insert but not across two, "
                    f"so {column.name} depends on how events were batched",
                    f"{call.name}(tuple({show(call.args[0])}), {show(call.args[1])}).1",
                )
    if lost:
        fixes = (_as_state(link, name, expr) for name, expr in lost.items())
        yield Fault(
            ERROR,
            f"{link.name} replaces rows, so {listed(lost)} {'end' if len(lost) > 1 else 'ends'} up as "
            f"{listed(map(show, lost.values()))} of one insert alone",
            "ENGINE = SummingMergeTree" if all(map(is_additive, lost.values())) else "; ".join(fixes),
        )


def partial_rows(link: Link) -> Faults:
    """Find aggregates in a plain MergeTree. It is an error if no query can combine them."""
    sums = []
    for column, _, expr in link.outputs(aggregated=True) if link.table.keeps_every_row else ():
        if not combines(expr, link.type_of):
            message = f"{link.name} gets {show(expr)} for each insert, and no query can put those together"
            yield Fault(ERROR, message, _as_state(link, column.name, expr))
        elif is_additive(expr):
            sums.append(column.name)
    if sums:
        verb, them = ("are", "them") if sums[1:] else ("is", "it")
        message = f"{link.name} never merges, so {listed(sums)} {verb} right only when a query sums {them} again"
        yield Fault(WARNING, message, "ENGINE = SummingMergeTree")


def arbitrary_value(link: Link) -> Faults:
    """Find a column of a rollup that is neither in the key nor merged."""
    if link.has_group_by or not link.table.is_rollup or Feature.JOIN in link.view.select.features:
        return
    kept = arbitrary_columns(link.table)
    if names := [
        column.name for column, _, expr in link.outputs() if column.name in kept and not link.key_decides(expr)
    ]:
        yield Fault(WARNING, f"a merge in {link.name} keeps {listed(names)} from an arbitrary one of a key's rows")


def empty_aggregate_default(link: Link) -> Faults:
    """Find `minIf`, `minArray`, `anyIf` and the like, whose zero for no rows can win a merge."""
    for column, merge, expr in link.outputs(aggregated=True):
        function = merging_function(expr, link.type_of)
        if (
            merge is Merge.KEY
            or function not in ("min", "max", "any", "anyLast")
            or column.type.name == "AggregateFunction"
        ):
            continue
        if merge is Merge.ANY and column.type.nullable and function.startswith("any"):
            message = f"an insert with no value for {show(expr)} gives NULL, which a merge can keep over a value"
            yield Fault(WARNING, message, f"{column.name} SimpleAggregateFunction({function}, {column.type.sql})")
            continue
        empty = (call for call in aggregates_of(expr) if may_be_empty(call, link.type_of))
        zero_can_win = function != "max" or column.type.bare.name.startswith(("Int", "Float", "Decimal"))
        if zero_can_win and (call := next(empty, None)):
            is_certain = function != "max" and merge is Merge.FUNCTION
            yield Fault(
                ERROR if is_certain and (call is expr or not column.type.nullable) else WARNING,
                f"an insert with no row for {show(call)} gives a zero value, which can win when {column.name} merges",
                f"{call.name.removesuffix('SimpleState')}OrNull(...) into "
                f"SimpleAggregateFunction({function}, Nullable({column.type.bare.sql}))",
            )


def zero_rows_vanish(link: Link) -> Faults:
    """Find a Summing table whose only sums are signed, so a key that reaches zero is deleted."""
    sums = [(column, expr) for column, merge, expr in link.outputs() if merge is Merge.SUM]
    if not sums or count_column(link.pipeline, link.table.name) or Merge.FUNCTION in link.table.merges.values():
        return
    if all(column.type.bare.name.startswith(("Int", "Float", "Decimal")) and columns_of(expr) for column, expr in sums):
        yield Fault(
            WARNING,
            f"{link.name} deletes a key when {', '.join(column.name for column, _ in sums)} adds up to zero",
            "count() AS rows" if link.has_group_by else "toUInt64(1) AS rows",
        )


def _is_merged_by(link: Link, column: Column, expr: Expr, function: str) -> bool:
    """Whether merging the column with `function` gives `expr` over all rows.

    A list that is cut short in each insert must be cut as short when it merges, and text sorts unlike numbers.
    """
    assert column.type.merged_by
    given = link.result_types.get(column.name, column.type).bare
    is_printed = column.type.bare.name == "String" and (given.is_number or given.name.startswith("Enum"))
    if not merges_by(expr, function, link.type_of) or (is_printed and function in ("min", "max")):
        return False
    merged = [str(each) for each in column.type.merged_by.parameters]
    lists = (call for call in aggregates_of(expr) if call.parameters and "Array" in call.name)
    return all(
        merged and call.parameters[0].sql.isdecimal() and int(call.parameters[0].sql) >= int(merged[0])
        for call in lists
    )


def _as_state(link: Link, name: str, expr: Expr) -> str:
    """Return the fix that stores an aggregate as a state, to be finished when it is read."""
    if not (isinstance(expr, Call) and expr.aggregate):
        parts = " and ".join(dict.fromkeys(map(show, aggregates_of(expr))))
        return f"store {parts} in columns of their own, and compute {name} when reading"
    function = "uniqExact" if expr.name == "countDistinct" else expr.name
    state = show(Call(f"{function}State", expr.args, expr.parameters))
    columns = link.source.columns
    types = [columns[arg.name].type.sql if isinstance(arg, Ref) and arg.name in columns else "..." for arg in expr.args]
    head = show(Call(function, expr.parameters)).removesuffix("()")
    type = types[0] if function.endswith("Merge") else f"AggregateFunction({', '.join([head, *types])})"
    return f"{state} AS {name}, into {name} {type} in an AggregatingMergeTree"
