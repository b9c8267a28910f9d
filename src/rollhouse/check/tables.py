"""Rules about one table or one object, and about TTL and deduplication."""

from rollhouse.check.rule import ERROR, WARNING, Fault, Faults, Link
from rollhouse.model.aggregates import is_linear
from rollhouse.model.keys import is_decided_by
from rollhouse.model.pipeline import Merge, Pipeline, Table
from rollhouse.sql.expr import Ref, columns_of, show
from rollhouse.sql.statement import Kind, Statement

_WINDOW = "non_replicated_deduplication_window"


def version_in_key(table: Table) -> Faults:
    """The version, the mark of deletion or the sign has to differ between rows of one key."""
    if table.is_replacing or table.engine == "CollapsingMergeTree":
        for each in table.definition.engine_arguments:
            rest = [key for key in table.order_by if not columns_of(key) & columns_of(each)]
            if len(rest) < len(table.order_by):
                # With the time of an event as both, the table still drops an event that is sent twice.
                message = f"{show(each)} is part of ORDER BY, so a row with another {show(each)} replaces nothing"
                yield Fault(WARNING, message, f"ORDER BY ({', '.join(map(show, rest))})" if rest else None)


def versions_across_partitions(table: Table) -> Faults:
    if table.is_replacing or "Collapsing" in table.engine:
        for key in table.partition_by:
            if not is_decided_by(key, table.order_by, table):
                message = f"rows of one key with another {show(key)} land in different partitions, and never merge"
                yield Fault(WARNING, message, "PARTITION BY an expression of the ORDER BY columns")


def stale_computed_column(table: Table) -> Faults:
    merged = {name for name, merge in table.merges.items() if merge in (Merge.SUM, Merge.FUNCTION)}
    for column in table.stored:
        if not (column.default and columns_of(column.default) & merged):
            continue
        adds_up = is_linear(
            column.default, lambda e: isinstance(e, Ref) and e.name in merged, lambda e: bool(columns_of(e) & merged)
        )
        if not (adds_up and table.merges[column.name] is Merge.SUM):
            yield Fault(
                ERROR if column.kind == "MATERIALIZED" else WARNING,
                f"{column.name} is computed for each inserted row, and not again when rows merge",
                f"{column.name} {column.type.sql} ALIAS {show(column.default)}",
            )


def stale_projection(table: Table) -> Faults:
    outline = table.definition.outline if table.has_parts and not table.keeps_every_row else None
    mode = outline.settings.get("deduplicate_merge_projection_mode") if outline else None
    if outline and mode == "ignore" and any(word == "PROJECTION" for word, _ in outline.extras):
        message = "the projections keep the rows that merges replace, so queries that use them count those too"
        yield Fault(ERROR, message, "SETTINGS deduplicate_merge_projection_mode = 'rebuild'")


def ttl_omits_column(table: Table) -> Faults:
    for expiry in (each for each in table.expiries if each.folds):
        kept = {name for key in [*expiry.group_by, expiry.at] for name in columns_of(key)} | expiry.assigned
        for column in table.stored:
            if column.name not in kept and (column.type.is_number or column.type.merged_by):
                message = f"when TTL folds rows, {column.name} keeps the value of an arbitrary one"
                yield Fault(WARNING, message, f"SET {column.name} = sum({column.name})")


def ttl_ignores_key(table: Table) -> Faults:
    for expiry in table.expiries if table.is_rollup else ():
        if loose := [name for name in sorted(expiry.columns) if table.merges.get(name) in (Merge.ANY, Merge.SUM)]:
            yield Fault(
                WARNING, f"the TTL reads {loose[0]}, which is not in the key, so what expires depends on merges"
            )


def deduplication_differs(link: Link) -> Faults:
    if not (link.source.has_parts and link.table.has_parts):
        return
    above, below = (table.definition.settings.get(_WINDOW) or 0 for table in (link.source, link.table))
    if above and not below:
        message = f"{link.source.name.table} drops a repeated INSERT, but {link.name} counts it again"
        yield Fault(WARNING, message, f"SETTINGS {_WINDOW} = {above} on {link.name}")
    elif below and not above:
        message = f"two equal INSERTs are both kept in {link.source.name.table}, but count once in {link.name}"
        yield Fault(WARNING, message, f"SETTINGS {_WINDOW} = {below} on {link.source.name.table}")


def never_fires(pipeline: Pipeline, definition: Statement) -> Faults:
    view = pipeline.views.get(definition.name)
    source = pipeline.definitions.get(view.source) if view else None
    if view and source and source.kind is not Kind.TABLE:
        instead = source.destination or min(source.reads, default=None)
        message = f"{view.source.table} is a {source.kind.value}, which takes no inserts, so this view never runs"
        yield Fault(ERROR, message, f"FROM {instead.table}" if instead else None)
    elif definition.kind is Kind.VIEW and view is None:
        yield Fault(ERROR, "the SELECT starts from no table, so no insert ever runs this view")


def refresh_forgets_history(pipeline: Pipeline, definition: Statement) -> Faults:
    if definition.kind is not Kind.REFRESHABLE or definition.appends:
        return
    for name in sorted(definition.reads):
        if name in pipeline.tables and pipeline.tables[name].expiries:
            message = f"each refresh replaces the table, so it reaches back no further than the TTL of {name.table}"
            yield Fault(WARNING, message, "drop REFRESH, so that the view follows inserts")


def refresh_appends_again(pipeline: Pipeline, definition: Statement) -> Faults:
    table = pipeline.tables.get(definition.destination or definition.name)
    if definition.appends and table and table.is_rollup and definition.select(lambda _: {}).where is None:
        yield Fault(WARNING, f"each refresh adds all rows to {table.name.table} again", "drop APPEND")
