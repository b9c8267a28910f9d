"""The rule about keys that let one tenant's rows drop or replace another's."""

from collections.abc import Iterator
from typing import NamedTuple

from rollhouse.check.rule import WARNING, Fault
from rollhouse.model.keys import is_decided_by
from rollhouse.model.pipeline import Pipeline, Table
from rollhouse.model.totals import rewrite
from rollhouse.project.unique import seen_view
from rollhouse.sql.expr import Expr, Ref, aggregates_of, columns_of, show, substitute
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name


class Scope(NamedTuple):
    """One scope of a dataset: the expression that must equal a token's claim for the token to see a row."""

    dataset: str
    claim: str
    table: Name
    expr: Expr


def key_misses_scope(pipeline: Pipeline, scope: Scope) -> Iterator[tuple[Name, Fault]]:
    """Find a `unique` key, or a merging table's ORDER BY, that lacks a dataset's scope, so one tenant's id drops or
    replaces another's row. `plan` and `apply` show it too. Silence it at the table's CREATE.
    """
    for table, expr in _origins(pipeline, scope.table, scope.expr):
        whose = f"{show(expr)}, the {scope.claim} of the dataset {scope.dataset}"
        if seen := seen_view(pipeline, table.name):
            key = sorted(columns_of(seen.select.outputs["__key"]))
            if not _decides(table, [*map(Ref, key)], expr):
                message = (
                    f"the `unique` key of {table.name.table} lacks {whose}, "
                    f"so one {scope.claim}'s event is dropped as a repeat if another has used its {', '.join(key)}"
                )
                wider = ", ".join(f'"{name}"' for name in dict.fromkeys([*sorted(columns_of(expr)), *key]))
                yield table.name, Fault(WARNING, message, f"unique = {{ key = [{wider}] }} in rollhouse.toml")
        # FINAL goes by ORDER BY alone, also across partitions.
        if table.has_parts and not table.keeps_every_row and not _decides(table, [*table.order_by], expr):
            if table.is_rollup and is_decided_by(expr, table.key, table):
                continue
            verb = "is merged into" if table.is_rollup else "replaces"
            message = f"the key of {table.name.table} lacks {whose}, so one {scope.claim}'s row {verb} another's"
            yield table.name, Fault(WARNING, message, f"ORDER BY ({', '.join(map(show, (expr, *table.order_by)))})")


def _decides(table: Table, keys: list[Expr], expr: Expr) -> bool:
    computed = {c.name: c.default for c in table.columns.values() if c.default and not c.insertable}
    return any(
        is_decided_by(each, [*keys, *(substitute(key, computed) for key in keys)], table)
        for each in (expr, substitute(expr, computed))
    )


def _origins(pipeline: Pipeline, name: Name, expr: Expr) -> Iterator[tuple[Table, Expr]]:
    """Yield `name` and each table above it whose rows decide `expr`, with `expr` over that table's columns."""
    selects = [view.select for view in pipeline.views_into(name)]
    for each in pipeline.definitions.values():
        if each.kind in (Kind.PLAIN_VIEW, Kind.REFRESHABLE) and name in (each.name, each.destination):
            selects.append(each.select(pipeline.starred))
    if table := pipeline.tables.get(name):
        yield table, expr
    for select in (path for each in selects for path in each.paths):
        given: dict[Expr, Expr] = {Ref(n): value for n, value in select.outputs.items() if not aggregates_of(value)}
        computed = {c.name: c.default for c in table.columns.values() if c.default} if table else {}
        own = substitute(expr, {n: value for n, value in computed.items() if n not in select.outputs})
        above = rewrite(own, given.get)
        if above and select.source and select.source != name and rewrite(above, _column):
            yield from _origins(pipeline, select.source, above)


def _column(expr: Expr) -> Expr | None:
    return expr if isinstance(expr, Ref) else None
