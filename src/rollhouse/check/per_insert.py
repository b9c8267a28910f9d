"""Rules about SQL that needs all rows, in a view that sees one insert at a time."""

import re
from collections.abc import Mapping

from rollhouse.check.rule import ERROR, WARNING, Fault, Faults, Link
from rollhouse.check.without_final import reading_of
from rollhouse.model.aggregates import aggregate, is_additive
from rollhouse.model.pipeline import Merge
from rollhouse.model.regrouping import can_reaggregate
from rollhouse.sql.expr import (
    Call,
    Const,
    Expr,
    aggregates_of,
    columns_of,
    is_volatile,
    show,
    subexpressions,
    substitute,
)
from rollhouse.sql.parsed import Kind
from rollhouse.sql.select import Feature


def having_per_insert(link: Link) -> Faults:
    """Find HAVING in a view, where it tests one insert's part of a group."""
    if not all(drops_only_zeros(link, each) for each in link.view.select.having):
        message = "HAVING tests one insert's part of a group, so a group that passes only across inserts is lost"
        yield Fault(ERROR, message, "move HAVING into the query that reads the table")


def drops_only_zeros(link: Link, condition: Expr, parts: Mapping[str, Expr] = {}) -> bool:
    """Tell whether `condition` is that an unsigned sum is not zero, and the view adds up nothing but that sum.

    `parts` gives the aggregate in each column of the source that holds partial results.
    """
    match condition:
        case Call("greater" | "notEquals", (amount, Const("0"))) | Call("greaterOrEquals", (amount, Const("1"))):
            type = link.type_of(amount)
            measures = [(c, expr) for c, _, expr in link.outputs() if aggregates_of(substitute(expr, parts))]
            return bool(type and type.is_unsigned and is_additive(substitute(amount, parts))) and all(
                link.adds_up(column) and expr in (amount, aggregate("sum", amount)) for column, expr in measures
            )
    return False


def limit_per_insert(link: Link) -> Faults:
    """Find LIMIT in a view, where it applies to each insert."""
    if Feature.LIMIT in link.view.select.features:
        message = "LIMIT applies to each insert, so which rows are kept depends on how events were batched"
        yield Fault(
            WARNING if link.table.is_replacing else ERROR, message, "move LIMIT into the query that reads the table"
        )


def distinct_per_insert(link: Link) -> Faults:
    """Find DISTINCT in a view, where it removes repeats within one insert only."""
    if Feature.DISTINCT in link.view.select.features and _repeats_count(link):
        message = "DISTINCT removes repeats within one insert only, so a row that comes again later is kept again"
        yield Fault(ERROR, message, f"ENGINE = ReplacingMergeTree ORDER BY ({', '.join(link.view.select.outputs)})")


def window_per_insert(link: Link) -> Faults:
    """Find a window function in a view, where it starts again with each insert."""
    calls = (
        part.name
        for expr in link.view.select.outputs.values()
        for part in subexpressions(expr)
        if isinstance(part, Call)
    )
    if Feature.WINDOW in link.view.select.features or any(
        re.match("rowNumber|running|neighbor", each) for each in calls
    ):
        yield Fault(ERROR, "a window function starts anew in every insert, and never sees the rows before it")


def aggregate_of_aggregate(link: Link) -> Faults:
    """Find an outer aggregate that takes a subquery's groups as whole, though they span inserts."""
    select = link.view.select
    if Feature.REGROUPING in select.features and _repeats_count(link):
        message = (
            "the outer GROUP BY drops inner groups that have equal results, which depends on how events were batched"
        )
        yield Fault(ERROR, message, "leave the outer GROUP BY out, or aggregate in it")
        return
    if Feature.NESTED_AGGREGATE not in select.features:
        return
    outer = [found[0] for expr in select.outputs.values() if (found := aggregates_of(expr))]
    by_inner = [expr for expr in [*(select.group_by or ()), *filter(None, [select.where])] if aggregates_of(expr)]
    if wrong := [*by_inner, *(call for call in outer if not can_reaggregate(call, link.type_of))]:
        message = f"the inner GROUP BY sees one insert, so {show(wrong[0])} takes a group that spans inserts as several"
        yield Fault(ERROR, message)


def depends_on_clock(link: Link) -> Faults:
    """Find a filter or a rollup's key that comes from `now()`."""
    select = link.view.select
    if select.where and is_volatile(select.where):
        message = f"{show(select.where)} is decided at insert time, so late or replayed events are treated differently"
        yield Fault(WARNING, message, "filter when reading, or use a TTL")
    if link.table.is_rollup and any(is_volatile(key) for key in link.keys):
        yield Fault(WARNING, f"the key of {link.name} comes from the time of the insert, not from the event")


def alias_shadows_column(link: Link) -> Faults:
    """Find an alias that replaces a column elsewhere in the SELECT."""
    for name in sorted(link.view.select.shadowed):
        meaning = link.view.select.outputs.get(name)
        yield Fault(
            ERROR if isinstance(meaning, Const) else WARNING,
            f"elsewhere in the SELECT, "
            f"{name} means the alias{f' for {show(meaning)}' if meaning else ''}, not the column",
            f"{link.source.name.table}.{name}",
        )


def union_in_view(link: Link) -> Faults:
    """Find a UNION that is a view's outermost query, of which only the first branch runs, and one in FROM or WITH that
    has a branch which does not read the view's source.
    """
    select, source = link.whole.select, link.source.name
    others = [each.source.table if each.source else "no table" for each in select.branches if each.source != source]
    apart = f"one CREATE MATERIALIZED VIEW ... TO {link.name} for each branch"
    if Feature.EXCEPT in select.features:
        yield Fault(ERROR, "EXCEPT or INTERSECT compares the rows of one insert only")
    elif select.is_union:
        message = "only the first branch of a UNION follows inserts; the rows of the others are lost or repeated"
        yield Fault(ERROR, message, apart if others else "SELECT * FROM (... UNION ALL ...)")
    elif others:
        message = f"a branch of the UNION reads {others[0]}, so each insert into {source.table} adds all its rows again"
        yield Fault(ERROR, message, apart)


def reads_own_source(link: Link) -> Faults:
    """Find a join or subquery on the view's source, which sees only one insert."""
    if any(name == link.source.name for name, _ in link.view.select.other_reads):
        yield Fault(
            ERROR, f"a join or subquery on {link.source.name.table} sees only the current insert, not the table"
        )


def join_per_insert(link: Link) -> Faults:
    """Find a join or subquery on another table, whose later rows the view never sees."""
    select = link.view.select
    exprs = filter(None, [select.where, *select.outputs.values()])
    sets = {name for expr in exprs for name in link.view.lookups if str(name) in columns_of(expr)}  # As in `IN table`.
    for name in sorted({*dict(select.other_reads), *sets} - {link.source.name}):
        yield Fault(
            WARNING,
            f"{name.table} is read as it is at each insert, and its own inserts trigger nothing: an event that "
            "comes before its match there is lost or gets defaults, for good",
            "join in the query that reads the table",
        )


def join_unmerged(link: Link) -> Faults:
    """Find a merging table that is joined without FINAL, also through a plain view."""
    for name, is_settled in link.view.select.other_reads:
        table = link.pipeline.tables.get(name)
        if table and table.has_parts and not table.keeps_every_row and not is_settled and name != link.source.name:
            message = f"{name.table} is joined without FINAL, so each unmerged row of a key multiplies the events"
            yield Fault(ERROR, message, f"JOIN {name.table} FINAL")
        elif not is_settled and (shown := link.pipeline.definitions.get(name)) and shown.kind is Kind.PLAIN_VIEW:
            for rows in (each for each in reading_of(link.pipeline, name).left if not each.is_newest):
                message = (
                    f"{name.table} shows each unmerged row of {rows.table.name.table}, which multiplies the events"
                )
                yield Fault(WARNING, message, f"FROM {rows.table.name.table} FINAL")


def _repeats_count(link: Link) -> bool:
    """Whether the destination changes if the view takes a row a second time."""
    if (link.table.keeps_every_row or link.table.is_null) and not any(link.outputs(aggregated=True)):
        return True
    return any(link.counted_results()) or any(merge is Merge.SUM for _, merge, _ in link.outputs())
