"""Find the stored rows from which a destination can be recomputed, and write the query that does it.

A view that reads a MergeTree table is recomputed from that table. A Null table stores nothing, so its archive is read
instead, or else the tables above it, through the views in between.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from rollhouse.model.pipeline import Pipeline, Table, View, stores_seen_keys
from rollhouse.model.signed import result_over
from rollhouse.model.stored_rows import as_stored
from rollhouse.sql.expr import Expr, Opaque, Ref, columns_of, is_volatile, substitute
from rollhouse.sql.quoting import Name, quote
from rollhouse.verify.retyping import retyped


class NoStoredRowsError(Exception):
    """A table cannot be recomputed. The message says why, such as that its views' input is stored nowhere."""


@dataclass(frozen=True)
class ViewChain:
    """A stored table, and the views that lead from it to a destination. Only Null tables lie between them."""

    table: Table
    columns: Mapping[str, str]
    """For each column of the first view's source, the column of `table` that holds it."""
    views: tuple[View, ...]
    is_shadow: bool = False
    """`table` is a shadow table: one that a change is building beside the live one."""
    source: Table | None = None
    """The first view's source. Its computed columns that `table` lacks are computed from the others."""
    where: str = "1"
    """The condition on the rows of `table` that a backfill reads."""

    def then(self, *views: View) -> "ViewChain":
        return replace(self, views=(*self.views, *views))

    @property
    def stored_columns_read(self) -> list[str]:
        """The columns of `table` that the first view needs."""
        read = self.views[0].select.columns
        read = frozenset(self.source.inputs(read, self.columns.keys())) if self.source else read
        return [self.columns[name] for name in read if name in self.columns]

    @cached_property
    def lineage(self) -> dict[str, Expr]:
        """Each column that the last view fills, as an expression over the columns of `table` that are not computed."""
        lineage = {name: self.table.expanded(Ref(stored)) for name, stored in self.columns.items()}
        for name in self.views[0].select.columns - lineage.keys() if self.source else ():
            if self.source and columns_of(value := self.source.expanded(Ref(name))) <= self.columns.keys():
                lineage[name] = substitute(value, lineage)
        for view in self.views:
            unknown = {name: Opaque(quote(name)) for name in view.select.columns}
            lineage = {name: substitute(expr, unknown | lineage) for name, expr in view.select.outputs.items()}
        return lineage

    @property
    def aggregates(self) -> bool:
        return any(view.select.group_by is not None for view in self.views)

    @property
    def is_final(self) -> bool:
        """Whether `table` replaces rows, so that it must be read with FINAL."""
        return not (self.table.keeps_every_row or self.table.is_rollup)

    @property
    def has_volatile_filter(self) -> bool:
        """Whether a view's WHERE uses a function such as `now()` or `rand()`, so that it cannot be repeated."""
        return any(view.select.where and is_volatile(view.select.where) for view in self.views)


def chains_into(pipeline: Pipeline, table: Name) -> list[ViewChain]:
    """Return the chains that together recompute `table`. Raise NoStoredRowsError if any input is stored nowhere."""
    return [chain for view in pipeline.views_into(table) for chain in _chains_of(pipeline, view, table)]


def stored_chains(pipeline: Pipeline, table: Name) -> list[ViewChain]:
    """Like `chains_into`, but return no chains if `table` cannot be recomputed."""
    try:
        return chains_into(pipeline, table)
    except NoStoredRowsError:
        return []


def computed_from(pipeline: Pipeline, table: Name) -> set[Name]:
    """Return the stored tables that are recomputed from `table`: those next below, or beside it if it is an archive."""
    found = set(_next_stored(pipeline, table))
    for view in pipeline.views_into(table) if not stored_chains(pipeline, table) else ():
        siblings = _next_stored(pipeline, view.source)
        found |= {name for name in siblings if any(each.table.name == table for each in stored_chains(pipeline, name))}
    return found


def _next_stored(pipeline: Pipeline, table: Name) -> Iterator[Name]:
    for below in (pipeline.tables.get(view.destination) for view in pipeline.views_from(table)):
        if below and not stores_seen_keys(below.name):
            yield from _next_stored(pipeline, below.name) if below.is_null else [below.name]


def _chains_of(pipeline: Pipeline, view: View, recomputed: Name) -> Iterator[ViewChain]:
    """Yield the chains that end in `view`. The table that is being `recomputed` cannot be its own archive."""
    source = pipeline.tables.get(view.source)
    if source is None or not (source.has_parts or source.is_null):
        raise NoStoredRowsError(f"{view.name} reads {view.source}, which is not a MergeTree or Null table")
    if source.has_parts:
        readable = {name: name for name, column in source.columns.items() if column.kind != "EPHEMERAL"}
        yield ViewChain(source, readable, (view,))
        return
    archives = [archive for archive in pipeline.archives(source.name) if archive.table.name != recomputed]
    if whole := [
        each for each in archives if source.inputs(view.select.columns, each.columns.keys()) <= each.columns.keys()
    ]:
        yield ViewChain(whole[0].table, whole[0].columns, (view,), source=source)
    elif upper := pipeline.views_into(source.name):
        for above in upper:
            yield from (chain.then(view) for chain in _chains_of(pipeline, above, recomputed))
    elif archives:
        lacking = ", ".join(sorted(view.select.columns - archives[0].columns.keys()))
        raise NoStoredRowsError(
            f"{source.name} stores no rows, and its archive {archives[0].table.name} lacks {lacking}"
        )
    else:
        raise NoStoredRowsError(f"{source.name} stores no rows, and no other table keeps a full copy of them")


def chain_query(pipeline: Pipeline, chain: ViewChain, rows: str) -> str:
    """Return the chain's views as one nested SELECT over `rows`, a table expression that stands for its table."""
    source = pipeline.tables[chain.views[0].source].columns
    values = (
        retyped(quote(stored), chain.table.columns[stored].type, source[name].type) if name in source else quote(stored)
        for name, stored in chain.columns.items()
    )
    selected = ", ".join(f"{value} AS __{n}" for n, value in enumerate(values)) or "1"
    query, given = f"SELECT {selected} FROM {rows}", list(chain.columns)
    for position, view in enumerate(chain.views):
        query = as_stored(pipeline.tables[view.source], given, query, numbered=position == 0)
        given = list(view.select.outputs)
        if view.is_final:
            query = result_over(view, pipeline.tables[view.destination], query)
        else:
            query = view.definition.select_over(view.source, query)
    return query
