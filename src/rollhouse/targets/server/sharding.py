"""A Pipeline on a cluster: a Replicated local table under each Distributed one, and views between the local ones."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rollhouse.errors import ChangeRefusedError
from rollhouse.model.pipeline import Pipeline, Table
from rollhouse.sql.expr import (
    Expr,
    Opaque,
    Ref,
    aggregates_of,
    columns_of,
    is_volatile,
    show,
    subexpressions,
    substitute,
)
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.statement import Statement

_LOCAL = "_local"
_MARK = "rollhouse-format:1"
"""The comment of the Distributed tables that Rollhouse makes."""


def local_name(table: Name) -> Name:
    return Name(table.database, table.table + _LOCAL)


def collapse(definitions: Mapping[Name, Statement]) -> tuple[dict[Name, Statement], dict[Name, tuple[Expr, ...]]]:
    """Return a cluster's definitions as the files declare them, and what each table is sharded by."""
    ours = {
        name: each for name, each in definitions.items() if each.comment == _MARK and each.local_table in definitions
    }
    declared = {local_name(name): name for name in ours}
    logical = {
        declared.get(name, name): each.renamed(lambda other: declared.get(other, other)).without_table_aliases()
        if name in declared or each.reads & declared.keys()
        else each
        for name, each in definitions.items()
        if name not in ours
    }
    return logical, {name: _hashed(each) for name, each in ours.items()}


@dataclass(frozen=True)
class Sharding:
    """Writes the local and the Distributed form of a Pipeline's objects."""

    cluster: str
    pipeline: Pipeline
    sharded: Mapping[Name, tuple[Expr, ...]]
    """What the tables that exist are sharded by."""

    def local(self, definition: Statement, name: Name | None = None) -> Statement:
        """Return the statement to run on every node. A view's joins and subqueries read the Distributed tables."""
        if definition.kind is Kind.TABLE:
            return definition.named(name or local_name(definition.name)).on_cluster(self.cluster, replicated=True)
        if definition.kind is Kind.REFRESHABLE:
            raise ChangeRefusedError(f"{definition.name} would refresh on every node; write its DDL for the cluster")
        if view := self.pipeline.views.get(definition.name):
            source = {view.source: local_name(view.source)}
            definition = definition.view_copy(view.name, local_name(view.destination), source)
        return definition.on_cluster(self.cluster)

    def distributed(self, name: Name) -> str:
        key = ", ".join(each.sql for each in self.shard_by(self.pipeline.tables[name]))
        return (
            f"CREATE OR REPLACE TABLE {name.sql} ON CLUSTER {literal(self.cluster)} AS {local_name(name).sql} "
            f"ENGINE = Distributed({', '.join(map(literal, (self.cluster, *local_name(name))))}, "
            f"cityHash64(toString(tuple({key})))) COMMENT '{_MARK}'"
        )

    def shard_by(self, table: Table) -> tuple[Expr, ...]:
        """Return a sharding key on which rows that replace one another, here or below, agree; or refuse."""
        is_fed = bool(self.pipeline.views_into(table.name))
        keys = [] if is_fed else list(self._replacing_keys(table, {name: Ref(name) for name in table.columns}))
        plain = [
            Ref(each.name) for each in table.stored if not (each.type.merged_by or each.type.name.startswith("JSON"))
        ]
        own = [key for key in table.order_by if not is_volatile(key)] or plain
        allowed = [expr for expr in keys[0][1] if all(expr in other for _, other in keys)] if keys else own
        present = self.sharded.get(table.name)
        if present and all(columns_of(each) <= table.columns.keys() for each in present):
            if wrong := next((name for name, key in keys if not set(present) <= set(key)), None):
                by = ", ".join(map(show, present))
                raise ChangeRefusedError(
                    f"{table.name} is sharded by {by}, which would spread a key of {wrong} over shards"
                )
            return present
        if not allowed:
            names = " and ".join(str(name) for name, _ in keys)
            raise ChangeRefusedError(f"{table.name} has no expression that keeps each key of {names} on one shard")
        return tuple(allowed)

    def _replacing_keys(self, table: Table, lineage: Mapping[str, Expr]) -> Iterator[tuple[Name, list[Expr]]]:
        if table.has_parts and not (table.keeps_every_row or table.is_rollup):
            key = (substitute(each, lineage) for each in table.order_by)
            yield table.name, [each for each in key if _is_row_wise(each)]
        for view in self.pipeline.views_from(table.name):
            below = self.pipeline.tables[view.destination]
            outputs = {name: substitute(expr, lineage) for name, expr in view.select.outputs.items()}
            unknown = {name: Opaque(name) for name in below.columns}
            is_shared = any(other.source != view.source for other in self.pipeline.views_into(below.name))
            yield from self._replacing_keys(below, unknown if is_shared else unknown | outputs)


def _is_row_wise(expr: Expr) -> bool:
    varies = any(
        isinstance(part, Opaque) or part.sql.startswith(("arrayJoin(", "dictGet")) for part in subexpressions(expr)
    )
    return bool(columns_of(expr)) and not (varies or aggregates_of(expr) or is_volatile(expr))


def _hashed(distributed: Statement) -> tuple[Expr, ...]:
    found = distributed.engine_arguments[3]
    for _ in range(2):
        found = getattr(found, "args", [found])[0]
    return tuple(getattr(found, "args", [found]))
