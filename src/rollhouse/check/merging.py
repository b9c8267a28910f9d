"""Rules about what the destination's engine does with a view's rows: keys, and aggregates."""

from rollhouse.check.rule import ERROR, WARNING, Fault, Faults, Link
from rollhouse.model.aggregates import combines, is_additive, merges_by
from rollhouse.model.pipeline import Merge
from rollhouse.sql.expr import Call, Const, Expr, Ref, aggregates_of, columns_of, is_volatile, show
from rollhouse.sql.select import Feature
from rollhouse.sql.types import Type


def key_misses_group(link: Link) -> Faults:
    if not link.groups or link.table.keeps_every_row or not link.table.has_parts:
        return
    for column, merge, expr in link.outputs(aggregated=False):
        if merge is not Merge.FUNCTION and not is_volatile(expr) and not link.key_decides(expr):
            order = [*map(show, link.table.order_by), column.name]
            yield Fault(
                ERROR,
                f"the view groups by {column.name}, but the key of {link.name} does not tell its values apart, "
                "so a merge folds different groups into one row",
                f"ORDER BY ({', '.join(order)})",
            )


def dimension_summed(link: Link) -> Faults:
    for column, merge, expr in link.outputs(aggregated=False) if link.groups else ():
        if merge is Merge.SUM and link.key_decides(expr) and expr not in (Const("0"), Const("0.0")):
            amounts = [c.name for c, m, _ in link.outputs(aggregated=True) if m is Merge.SUM]
            yield Fault(
                ERROR,
                f"{column.name} is not an amount, but {link.name} adds it up once for every insert",
                f"ENGINE = SummingMergeTree(({', '.join(amounts)}))" if amounts else None,
            )


def aggregate_in_key(link: Link) -> Faults:
    for column, merge, expr in link.outputs(aggregated=True):
        if merge is Merge.KEY:
            yield Fault(
                WARNING,
                f"{column.name} is {show(expr)} of one insert and is part of the key of {link.name}, "
                "so the rows of a group never merge",
            )


def not_additive(link: Link) -> Faults:
    given = {column.name: column.type for column in link.view.definition.columns}
    for column, _, expr in link.outputs(aggregated=True):
        match expr, given.get(column.name):
            case Call("round", (amount, Const(digits))), Type(is_decimal=True, scale=scale) if digits == str(scale):
                expr = amount  # There is nothing to round.
        if link.adds_up(column) and not is_additive(expr):
            yield Fault(
                ERROR,
                f"{link.name} adds up {column.name}, but the sum of {show(expr)} over each insert is not "
                "its value over all rows",
                _as_state(link, column.name, expr),
            )


def merged_another_way(link: Link) -> Faults:
    for column, merge, expr in link.outputs(aggregated=True):
        function = column.type.merged_by
        if merge is not Merge.FUNCTION or function is None or link.adds_up(column):
            continue
        is_state = column.type.name == "AggregateFunction"
        if not (combines(expr) if is_state else merges_by(expr, function.name)):
            yield Fault(
                WARNING if is_state else ERROR,
                f"{link.name} merges {column.name} with {function.name}, which over each insert's {show(expr)} "
                "does not give its value over all rows",
                _as_state(link, column.name, expr),
            )


def aggregate_not_merged(link: Link) -> Faults:
    for column, merge, expr in link.outputs(aggregated=True):
        is_summed_map = "Map." in column.name and link.table.engine == "SummingMergeTree"
        if merge is Merge.ANY and not merges_by(expr, "any") and not is_summed_map:
            simple = next(
                (f for f in ("sum", "min", "max", "sumMap", "groupUniqArrayArray") if merges_by(expr, f)), None
            )
            yield Fault(
                ERROR,
                f"{link.name} does not combine {column.name}: "
                f"a merge keeps one insert's {show(expr)} and drops the rest",
                f"{column.name} SimpleAggregateFunction({simple}, {column.type.sql})"
                if simple
                else _as_state(link, column.name, expr),
            )


def aggregate_replaced(link: Link) -> Faults:
    """The greatest version, and what goes with it, are the only aggregates that survive being replaced."""
    version = link.table.version
    winner = link.view.select.outputs.get(version.name) if isinstance(version, Ref) else None
    order = winner.args[0] if isinstance(winner, Call) and winner.name == "max" else None
    for column, merge, expr in link.outputs(aggregated=True):
        goes_with_it = (
            call == winner if call.name == "max" else call.name == "argMax" and call.args[1] == order
            for call in aggregates_of(expr)
        )
        if merge is Merge.LATEST and link.table.is_replacing and not all(goes_with_it) and not merges_by(expr, "any"):
            yield Fault(
                ERROR,
                f"{link.name} replaces rows, so {column.name} ends up as {show(expr)} of one insert alone",
                "ENGINE = SummingMergeTree" if is_additive(expr) else _as_state(link, column.name, expr),
            )


def partial_rows(link: Link) -> Faults:
    for column, _, expr in link.outputs(aggregated=True) if link.table.keeps_every_row else ():
        if not combines(expr):
            message = f"{link.name} gets {show(expr)} for each insert, and no query can put those together"
            yield Fault(ERROR, message, _as_state(link, column.name, expr))
        elif is_additive(expr):
            message = f"{link.name} never merges, so {column.name} is right only when a query sums it again"
            yield Fault(WARNING, message, "ENGINE = SummingMergeTree")


def arbitrary_value(link: Link) -> Faults:
    if link.groups or not link.table.is_rollup or Feature.JOIN in link.view.select.features:
        return
    for column, merge, expr in link.outputs():
        if merge is Merge.ANY and "Map." not in column.name and not link.key_decides(expr):
            yield Fault(WARNING, f"a merge in {link.name} keeps {column.name} from an arbitrary one of a key's rows")


def empty_aggregate_default(link: Link) -> Faults:
    for column, merge, expr in link.outputs(aggregated=True):
        function = expr.aggregate if isinstance(expr, Call) else None
        if (
            not (isinstance(expr, Call) and function)
            or merge is not Merge.FUNCTION
            or column.type.name == "AggregateFunction"
        ):
            continue
        argument = link.source.columns.get(expr.args[0].name) if expr.args and isinstance(expr.args[0], Ref) else None
        gives_null = "OrNull" in function.combinators or (argument is not None and argument.type.nullable)
        zero_can_win = function.base != "max" or column.type.bare.name.startswith(("Int", "Float", "Decimal"))
        if (
            "If" in function.combinators
            and function.base in ("min", "max", "any", "anyLast")
            and zero_can_win
            and not gives_null
        ):
            yield Fault(
                WARNING if function.base == "max" else ERROR,
                f"an insert with no row for {show(expr)} gives a zero value, which can win when {column.name} merges",
                f"{function.base}IfOrNull(...) into "
                f"SimpleAggregateFunction({function.base}, Nullable({column.type.bare.sql}))",
            )


def zero_rows_vanish(link: Link) -> Faults:
    sums = [(column, expr) for column, merge, expr in link.outputs() if merge is Merge.SUM]
    if not sums or Merge.FUNCTION in link.table.merges.values():
        return
    if all(column.type.bare.name.startswith(("Int", "Float", "Decimal")) and columns_of(expr) for column, expr in sums):
        yield Fault(
            WARNING,
            f"{link.name} deletes a key when {', '.join(column.name for column, _ in sums)} adds up to zero",
            "count() AS rows" if link.groups else "toUInt64(1) AS rows",
        )


def unfilled_column(link: Link) -> Faults:
    table = link.table
    expiring = {name for expiry in table.expiries for name in columns_of(expiry.at)}
    deciding = {name for expr in [*table.key, *table.definition.engine_arguments[:1]] for name in columns_of(expr)}
    is_shared = len(link.pipeline.views_into(table.name)) > 1
    for column in table.stored:
        if column.name in link.view.select.outputs or column.default:
            continue
        if column.name in expiring and not column.type.nullable:
            yield Fault(
                ERROR,
                f"the view does not fill {column.name}, so it is 1970 and the TTL of {link.name} deletes every row",
            )
        elif column.name in deciding or not is_shared:
            yield Fault(WARNING, f"the view does not fill {column.name}, so in {link.name} it is always zero or empty")


def _as_state(link: Link, name: str, expr: Expr) -> str:
    """The SQL that keeps an aggregate unfinished until it is read."""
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
