"""Rules about views that read their source with FINAL, and the views below them."""

from collections.abc import Iterator

from rollhouse.check.rule import ERROR, WARNING, Fault, Faults, Link
from rollhouse.model import signed
from rollhouse.model.aggregates import is_additive, is_state, traits
from rollhouse.model.keys import may_change
from rollhouse.model.pipeline import Merge, Table
from rollhouse.sql.columns import Column
from rollhouse.sql.expr import Expr, Ref, aggregates_of, columns_of, is_repeatable, is_volatile, show
from rollhouse.sql.parsed import Kind
from rollhouse.sql.select import Feature

_REFRESH = "give the view REFRESH EVERY"
_ROW_BY_ROW = {Feature.ARRAY_JOIN}
_GROUP_BY_GROUP = {Feature.DISTINCT, Feature.HAVING, Feature.NESTED_AGGREGATE, Feature.REGROUPING}
_BY_PARTITION = "do_not_merge_across_partitions_select_final"
_CLEAN_UPS = (
    "allow_experimental_replacing_merge_with_cleanup",
    "enable_replacing_merge_with_cleanup_for_min_age_to_force_merge",
    "clean_deleted_rows",
)


def cannot_follow(link: Link) -> Faults:
    """Find a view with FINAL whose source, clauses or destination do not let it be kept equal to its query. It cannot
    be silenced.
    """
    source, table, features = link.source, link.table, link.view.select.features
    refreshed = {each.destination for each in link.pipeline.definitions.values() if each.kind is Kind.REFRESHABLE}
    if not source.is_replacing:
        message = (
            f"only a ReplacingMergeTree table can be read with FINAL here, and {source.name.table} is {source.engine}"
        )
        yield Fault(ERROR, message, f"leave FINAL out, or {_REFRESH}")
    elif above := sorted(name for name in refreshed if name and source.name in link.pipeline.below([name])):
        yield Fault(ERROR, f"a refreshable view writes to {above[0].table}, and Rollhouse does not see it", _REFRESH)
    elif beyond := sorted(each.value for each in features - _ROW_BY_ROW - _GROUP_BY_GROUP):
        message = f"with {beyond[0]}, a changed row may change results that it is no part of"
        yield Fault(ERROR, message, f"move it into the query that reads {link.name}, or {_REFRESH}")
    elif virtual := sorted(each for each in _inputs(link) if each.startswith("_") and each not in source.columns):
        yield Fault(ERROR, f"{virtual[0]} is not stored with the row, so it cannot be taken back", _REFRESH)
    elif _BY_PARTITION in link.view.definition.sql:
        yield Fault(ERROR, "Rollhouse follows the newest version across all partitions", f"remove {_BY_PARTITION}")
    elif table.is_replacing:
        yield from (
            Fault(ERROR, message, _as_replacing(link) if table.deleted is None else _REFRESH)
            for message in _unfit_for_groups(link)
        )
    elif not table.is_rollup:
        fix = f"ENGINE = SummingMergeTree for sums and counts; otherwise {_as_replacing(link)}"
        yield Fault(ERROR, f"{link.name} is {table.engine}, from which no row can be taken back", fix)
    elif whole := sorted(each.value for each in features & _GROUP_BY_GROUP):
        yield Fault(
            ERROR, f"{whole[0]} needs whole groups, and {link.name} gets only their changes", _as_replacing(link)
        )


def cannot_take_back(link: Link) -> Faults:
    """Find a minimum, maximum, distinct count, quantile, ratio or unsigned column in a rollup that replaced rows are
    taken back from, or below one. It cannot be silenced.
    """
    table, above = link.table, signed.signed_columns(link.pipeline, link.source.name)
    if not (table.is_rollup if link.view.is_final else above):
        return
    for column, merge, expr in link.outputs():
        is_amount = signed.adds_up(table, column) or bool(columns_of(expr) & above)
        if not _can_be_taken_back(link, column, merge, expr, above):
            fix = _as_replacing(link) if link.view.is_final else "read the rows with FINAL in a view of its own"
            averages = any(call.name in ("avg", "avgIf") for call in aggregates_of(expr))
            yield Fault(
                ERROR,
                f"{column.name} is {show(expr)}, from which a row that is replaced or deleted cannot be taken back",
                "store avgState(...) in an AggregatingMergeTree; or " * averages + fix,
            )
        elif is_amount and (column.type.is_unsigned or column.type.bare.name == "Bool"):
            wide = f"Int{max(64, column.type.bits) if column.type.is_integer else 64}"
            yield Fault(
                ERROR,
                f"{column.name} is {column.type.bare.sql}, and cannot hold the negative that takes a row back",
                f"{column.name} {wide}, or in a view without TO, to{wide}({show(expr)})",
            )


def forgets_versions(link: Link) -> Faults:
    """Find a TTL or a clean-up on a table that a view reads with FINAL, and a TTL on a rollup that rows are taken back
    from.
    """
    source, table = link.source, link.table
    if _expires(table) and signed.signed_columns(link.pipeline, table.name):
        yield Fault(
            ERROR,
            f"once a group has expired from {link.name}, a change to one of its rows would leave a negative there",
            "drop the TTL" + f"; or {_as_replacing(link)}" * link.view.is_final,
        )
    if not link.view.is_final:
        return
    if _expires(source):
        yield Fault(
            ERROR,
            f"the TTL of {source.name.table} removes values that are never taken back from {link.name}",
            f"drop the TTL and send deletions, or {_REFRESH}",
        )
    for name in _CLEAN_UPS:
        if str(source.definition.settings.get(name, 0)).lower() not in ("0", "false", "never"):
            message = f"a clean-up of {source.name.table} forgets deletions, so a late version would bring its row back"
            yield Fault(ERROR, message, f"remove the setting {name}")


def not_repeatable(link: Link) -> Faults:
    """Find a dictionary, `now()` or the like in a view with FINAL, which would take back other values than it added."""
    select, source = link.view.select, link.source
    exprs = _expressions(link)
    changing = [show(each) for each in exprs if not is_repeatable(each)] or [str(each) for each in link.view.lookups]
    if changing and select.features <= _ROW_BY_ROW | _GROUP_BY_GROUP:
        yield Fault(
            ERROR,
            f"{changing[0]} may give another value when a row is replaced than it gave when the row came",
            f"store it in a MATERIALIZED column of {source.name.table}, or compute it when reading {link.name}",
        )


def leaves_a_residue(link: Link) -> Faults:
    """Find a sum of floats, a Nullable sum, or the lack of a count in a rollup that rows are taken back from."""
    if not (link.table.is_rollup and (names := signed.signed_columns(link.pipeline, link.table.name))):
        return
    for column in (
        column for column in link.table.stored if column.name in names and signed.adds_up(link.table, column)
    ):
        state = signed.state_of(column)
        if signed.summed_type(column).is_float:
            message = f"{column.name} adds up floats, so each row that is taken back leaves its rounding error behind"
            yield Fault(WARNING, message, "add up a Decimal")
        elif column.type.nullable or (state == "sum" and column.type.inner[1].nullable):
            yield Fault(
                WARNING, f"{column.name} is 0, and not NULL, once its last value is taken back", "ifNull(..., 0)"
            )
    if link.table.order_by and not signed.count_column(link.pipeline, link.table.name):
        message = f"{link.name} has no count, so a group whose rows are all gone looks like one that adds up to zero"
        yield Fault(WARNING, message, "count() AS rows, in an Int64 column" if link.view.is_final else "sum the count")


def _expires(table: Table) -> bool:
    return bool(table.ttl_rules) or any(column.ttl for column in table.stored)


def _expressions(link: Link) -> list[Expr]:
    """Return all that the view computes, with the ALIAS columns that it reads at any depth."""
    select, columns = link.view.select, link.source.columns
    found = [*select.outputs.values(), *filter(None, [select.where]), *(select.group_by or ())]
    for expr in found:
        read = (columns[name] for name in sorted(columns_of(expr) & columns.keys()))
        found += [each.default for each in read if each.kind == "ALIAS" and each.default and each.default not in found]
    return found


def _inputs(link: Link) -> set[str]:
    return set().union(*map(columns_of, _expressions(link)))


def _can_be_taken_back(link: Link, column: Column, merge: Merge, expr: Expr, above: frozenset[str]) -> bool:
    """`above` are the signed columns of the source. How a view may use those is for `reads_partial_rows` to say."""
    calls, function = aggregates_of(expr), column.type.merged_by
    if column.name in link.summed_maps and link.view.is_final:
        return False
    if not (calls or columns_of(expr) & above):
        is_fixed = function is not None and traits(function.name).ignores_repeats and link.key_decides(expr)
        return merge is not Merge.FUNCTION or is_fixed or signed.adds_up(link.table, column)
    if link.view.is_final:
        is_sum = is_state(expr) if signed.state_of(column) else is_additive(expr, link.type_of)
        return is_sum and signed.adds_up(link.table, column)
    reads_amounts = all(call.args and columns_of(call.args[0]) & above for call in calls)
    return reads_amounts and (merge is Merge.NEVER or signed.adds_up(link.table, column))


def _unfit_for_groups(link: Link) -> Iterator[str]:
    """Yield why a Replacing table cannot hold groups that are computed anew."""
    table, select = link.table, link.view.select
    marks = [each.name for each in (table.version, table.deleted) if isinstance(each, Ref)]
    keys = [select.outputs.get(key.name) if isinstance(key, Ref) else None for key in table.order_by]
    placing = [*table.partition_by, *(Ref(name) for rule in table.ttl_rules for name in rule.columns)]
    groups = select.group_by
    if groups is None:
        groups = tuple(select.outputs.values()) if Feature.DISTINCT in select.features else link.source.order_by
    if table.deleted is None:
        yield f"{link.name} has no column that marks a deletion, so it would keep a group whose rows are all gone"
    elif filled := [name for name in marks if name in select.outputs or table.columns[name].default]:
        yield f"Rollhouse sets {filled[0]} in {link.name}, so the view must not fill it, and it takes no DEFAULT"
    elif not keys or any(key is None or aggregates_of(key) or is_volatile(key) for key in keys):
        yield f"the ORDER BY of {link.name} must list columns that the view fills without an aggregate"
    elif not all(Ref(name) in table.order_by for key in placing for name in columns_of(key)):
        yield f"the PARTITION BY and the TTL of {link.name} may use only the columns of its ORDER BY"
    elif narrowed := [
        c for c, merge, _ in link.outputs() if merge is Merge.KEY and may_change(link.result_types.get(c.name), c.type)
    ]:
        yield f"{narrowed[0].name} is stored in another type than it is grouped by, so one group could replace another"
    elif loose := [each for each in groups if not link.key_decides(each)]:
        yield f"the key of {link.name} does not tell {show(loose[0])} apart, so one result would replace another"
    elif Feature.ARRAY_JOIN in select.features:
        yield f"with ARRAY JOIN, it is not known which groups of {link.name} a row belongs to"
    elif len(link.pipeline.views_into(table.name)) > 1:
        yield f"several views write to {link.name}, and each would replace the others' groups"


def _as_replacing(link: Link) -> str:
    keys = ", ".join(column.name for column, _, _ in link.outputs(aggregated=False)) if link.has_group_by else "its key"
    return (
        f"give {link.name} the columns _version UInt8 and _deleted UInt8, and ENGINE = ReplacingMergeTree(_version, "
        f"_deleted) ORDER BY ({keys}), so that each changed group is computed anew; or {_REFRESH}"
    )
