"""Rules about a single table or view: its key, TTL, deduplication and refreshes."""

from rollhouse.check.rule import ERROR, WARNING, Fault, Faults, Link, listed
from rollhouse.check.types import overflow
from rollhouse.model.aggregates import TypeOf, aggregate, is_additive, merges_by, traits_of
from rollhouse.model.keys import is_decided_by
from rollhouse.model.merges import arbitrary_columns, declares_dependent_columns, merging_functions
from rollhouse.model.pipeline import Merge, Pipeline, Table
from rollhouse.model.regrouping import survives_ttl_group_by
from rollhouse.sql.expr import Ref, aggregates_of, columns_of, is_volatile, show, substitute
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name
from rollhouse.sql.statement import Statement

_WINDOW = "non_replicated_deduplication_window"


def version_in_key(table: Table) -> Faults:
    """Find a version, deletion mark or sign in ORDER BY, where it keeps the rows of one key apart."""
    if table.is_replacing or table.engine == "CollapsingMergeTree":
        for each in table.definition.engine_arguments:
            rest = [key for key in table.order_by if not columns_of(key) & columns_of(each)]
            if len(rest) < len(table.order_by):
                # With the time of an event as both, the table still drops an event that is sent twice.
                message = f"{show(each)} is part of ORDER BY, so a row with another {show(each)} replaces nothing"
                yield Fault(WARNING, message, f"ORDER BY ({', '.join(map(show, rest))})" if rest else None)


def versions_across_partitions(table: Table) -> Faults:
    """Find a Replacing or Collapsing table whose partition does not follow from its key."""
    if table.is_replacing or "Collapsing" in table.engine:
        for key in table.partition_by:
            if not is_decided_by(key, table.order_by, table):
                message = f"rows of one key with another {show(key)} land in different partitions, and never merge"
                yield Fault(WARNING, message, "PARTITION BY an expression of the ORDER BY columns")


def stale_computed_column(table: Table, type_of: TypeOf) -> Faults:
    """Find a MATERIALIZED or DEFAULT column over merged values, which a merge does not compute again."""
    merged = {name: aggregate(function, Ref(name)) for name, function in merging_functions(table).items()}
    for column in table.stored:
        if not (column.default and columns_of(column.default) & merged.keys()):
            continue
        own = merged.get(column.name)
        is_state = column.type.name == "AggregateFunction"
        if not (own and not is_state and merges_by(substitute(column.default, merged), own.name, type_of)):
            yield Fault(
                ERROR if column.kind == "MATERIALIZED" else WARNING,
                f"{column.name} is computed for each inserted row, and not again when rows merge",
                f"{column.name} {column.type.sql} ALIAS {show(column.default)}",
            )


def stale_projection(table: Table) -> Faults:
    """Find a projection that keeps replaced rows."""
    if not table.has_parts or table.keeps_every_row:
        return
    mode = table.definition.settings.get("deduplicate_merge_projection_mode")
    if mode == "ignore" and any(word == "PROJECTION" for word, _ in table.definition.outline.extras):
        message = "the projections keep the rows that merges replace, so queries that use them count those too"
        yield Fault(ERROR, message, "SETTINGS deduplicate_merge_projection_mode = 'rebuild'")


def not_additive(table: Table, type_of: TypeOf) -> Faults:
    """Find a `TTL ... SET` that goes wrong when it folds its own results again.

    A TTL folds rows whenever a merge finds expired ones, and so folds its own results with later rows.
    """
    for expiry in table.ttl_rules:
        folded = dict(expiry.assignments)
        for name, expr in expiry.assignments:
            for call in aggregates_of(expr):
                # Of a column that is not set, a folded row keeps one row's value.
                keys = [*expiry.group_by, *map(Ref, folded)]
                loose = not all(is_decided_by(arg, keys, table) for arg in call.args)
                own = traits_of(call)
                is_picked = call == expr and own.by_arrival and own.ignores_repeats
                if not is_picked and (loose or not survives_ttl_group_by(call, folded, type_of)):
                    yield Fault(
                        WARNING if own.is_list or (own.ignores_repeats and loose) else ERROR,
                        f"the TTL folds its own results again with rows that expire later, "
                        f"and {show(call)} over those is not its value over the first rows, so {name} goes wrong",
                        "SET each column to the sum, min or max of itself; count in a column with DEFAULT 1",
                    )
                    break


def sum_overflows(table: Table) -> Faults:
    """Find a sum of a `TTL ... SET` that is kept in too small a type."""
    for name, expr in (pair for expiry in table.ttl_rules for pair in expiry.assignments):
        if is_additive(expr) and name in table.columns:
            yield from overflow(f"the TTL of {table.name.table}", table.columns[name], table.columns[name].type.bare)


def ttl_omits_column(table: Table) -> Faults:
    """Find a measure that `TTL ... GROUP BY` does not SET."""
    for expiry in (each for each in table.ttl_rules if each.is_group_by):
        kept = {name for key in [*expiry.group_by, expiry.at] for name in columns_of(key)} | expiry.assigned
        for column in table.stored:
            if column.name not in kept and (column.type.is_number or column.type.merged_by):
                message = f"when TTL folds rows, {column.name} keeps the value of an arbitrary one"
                yield Fault(WARNING, message, f"SET {column.name} = sum({column.name})")


def ttl_ignores_key(table: Table) -> Faults:
    """Find a rollup's TTL on a column outside its key."""
    for expiry in table.ttl_rules if table.is_rollup else ():
        if loose := [name for name in sorted(expiry.columns) if table.merges.get(name) in (Merge.ANY, Merge.SUM)]:
            yield Fault(
                WARNING, f"the TTL reads {loose[0]}, which is not in the key, so what expires depends on merges"
            )


def deduplication_differs(link: Link) -> Faults:
    """Find a deduplication window on only one end of a view."""
    if not (link.source.has_parts and link.table.has_parts):
        return
    above, below = (table.definition.settings.get(_WINDOW) or 0 for table in (link.source, link.table))
    if above and not below:
        message = f"{link.source.name.table} drops a repeated INSERT, but {link.name} counts it again"
        yield Fault(WARNING, message, f"SETTINGS {_WINDOW} = {above} on {link.name}")
    elif below and not above:
        message = f"two equal INSERTs are both kept in {link.source.name.table}, but count once in {link.name}"
        yield Fault(WARNING, message, f"SETTINGS {_WINDOW} = {below} on {link.source.name.table}")


def arbitrary_value(pipeline: Pipeline, definition: Statement) -> Faults:
    """Find such a column in an Aggregating table that no view fills, unless the table has
    `allow_dimensions_outside_sorting_key = 1`.
    """
    table = pipeline.tables.get(definition.name)
    if table and (names := undeclared_dimensions(pipeline, table)):
        message = f"a merge in {table.name.table} keeps {listed(names)} from an arbitrary one of a key's rows"
        yield Fault(WARNING, message, f"ORDER BY ({', '.join([*map(show, table.order_by), *names])})")


def undeclared_dimensions(pipeline: Pipeline, table: Table) -> list[str]:
    """Return the columns for which `arbitrary_value` warns about the table."""
    if table.engine != "AggregatingMergeTree" or pipeline.views_into(table.name) or declares_dependent_columns(table):
        return []
    if any(each.destination == table.name for each in pipeline.definitions.values()):
        return []  # A refreshable view fills it.
    defaults = {name: table.columns[name].default for name in arbitrary_columns(table)}
    return [name for name, default in defaults.items() if not (default and is_decided_by(Ref(name), table.key, table))]


def never_fires(pipeline: Pipeline, definition: Statement) -> Faults:
    """Find a view that reads a view, a dictionary, a Merge table, or a table that a refresh without APPEND replaces."""
    view = pipeline.views.get(definition.name)
    source = pipeline.definitions.get(view.source) if view else None
    if view and source and source.kind is not Kind.TABLE:
        instead = source.destination or min(source.reads, default=None)
        message = f"{view.source.table} is a {source.kind.value}, which takes no inserts, so this view never runs"
        yield Fault(ERROR, message, f"FROM {instead.table}" if instead else None)
    elif view and source and pipeline.as_written.get(source.name, source).engine in ("Merge", "Dictionary"):
        message = f"{view.source.table} only shows rows that are stored elsewhere, so this view never runs"
        yield Fault(ERROR, message, "read the tables that take the inserts")
    elif view and (refreshes := _replacing_refreshes(pipeline, view.source)):
        yield Fault(
            WARNING if pipeline.views_into(view.source) else ERROR,
            f"each refresh of {refreshes[0].table} swaps in a new {view.source.table} and inserts nothing into it, "
            "so this view never sees those rows",
            f"CREATE MATERIALIZED VIEW ... REFRESH EVERY ... DEPENDS ON {refreshes[0].table}",
        )
    elif definition.kind is Kind.VIEW and view is None:
        yield Fault(ERROR, "the SELECT starts from no table, so no insert ever runs this view")


def _replacing_refreshes(pipeline: Pipeline, table: Name) -> list[Name]:
    refreshable = (each for each in pipeline.definitions.values() if each.kind is Kind.REFRESHABLE)
    return [each.name for each in refreshable if each.destination == table and not each.appends]


def refresh_forgets_history(pipeline: Pipeline, definition: Statement) -> Faults:
    """Find a refreshable view over a table with a TTL, which loses what the TTL deletes."""
    if definition.kind is not Kind.REFRESHABLE or definition.appends:
        return
    for name in sorted(definition.reads):
        if name in pipeline.tables and pipeline.tables[name].ttl_rules:
            message = f"each refresh replaces the table, so it reaches back no further than the TTL of {name.table}"
            yield Fault(WARNING, message, "drop REFRESH, so that the view follows inserts")


def refresh_appends_again(pipeline: Pipeline, definition: Statement) -> Faults:
    """Find an unfiltered `REFRESH ... APPEND` into a rollup, or above one."""
    if not definition.appends or definition.select(lambda _: {}).where is not None:
        return
    target = definition.destination or definition.name
    for name in pipeline.below([target]):
        # A view below it that keys its rows by the refresh's time keeps a history, as is meant.
        is_dated = name != target and any(map(is_volatile, definition.select(pipeline.starred).outputs.values()))
        if name in pipeline.tables and pipeline.tables[name].is_rollup and not is_dated:
            yield Fault(
                WARNING, f"each refresh adds all rows to {name.table} again", "drop APPEND" if name == target else None
            )
