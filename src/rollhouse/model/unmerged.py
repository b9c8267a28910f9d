"""Follow a table's unmerged rows through a query that reads it without FINAL, and collect the mistakes."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from rollhouse.model.pipeline import Pipeline, Table
from rollhouse.model.row_versions import Misreading, SelectStep, UnmergedRows, apply_select
from rollhouse.sql.expr import Expr, Opaque, Ref, columns_of, substitute
from rollhouse.sql.parsed import Kind
from rollhouse.sql.query import STAR, Input, Query, Union
from rollhouse.sql.quoting import Name, quote
from rollhouse.sql.statement import Statement


@dataclass
class UnmergedRead:
    """What a query does with unmerged rows."""

    misreadings: list[Misreading] = field(default_factory=list)
    inherited: list[Misreading] = field(default_factory=list)
    """The mistakes of the plain views that the query reads."""
    left: list[UnmergedRows] = field(default_factory=list)
    """The unmerged rows that are still in the query's result."""

    @property
    def depends_on_merges(self) -> bool:
        return bool(self.misreadings or self.inherited or self.left)


@dataclass(frozen=True)
class _Relation:
    """The result of a query or of an item of FROM."""

    names: tuple[str, ...] = ()
    unmerged: tuple[tuple[UnmergedRows, Mapping[str, Expr]], ...] = ()
    """Each table's unmerged rows, with this relation's columns as expressions over that table's columns."""

    def renamed(self, names: tuple[str, ...]) -> "_Relation":
        if len(names) != len(self.names):
            return self
        pairs = list(zip(names, self.names, strict=True))
        moved = ((rows, {new: found[old] for new, old in pairs if old in found}) for rows, found in self.unmerged)
        return _Relation(names, tuple(moved))


def read_without_final(
    pipeline: Pipeline, definition: Statement, has_one_version: Callable[[Table], bool]
) -> UnmergedRead:
    """Analyse the query of a view or a dictionary, or a read of a Merge table.

    `has_one_version` tells which Replacing tables never get a second row for a key, and so need no FINAL.
    """
    reading = UnmergedRead()
    reader = _Reader(pipeline, has_one_version, reading.misreadings, reading.inherited)
    found = reader.named(definition.name) if definition.kind is Kind.TABLE else reader.union(definition.query)
    reading.left = [rows for rows, _ in found.unmerged]
    return reading


@dataclass(frozen=True)
class _Reader:
    pipeline: Pipeline
    has_one_version: Callable[[Table], bool]
    found: list[Misreading]
    inherited: list[Misreading]

    def union(self, branches: Union) -> _Relation:
        relations = [_Relation() if each.is_final else self._query(each) for each in branches]
        names = next((each.names for each in relations if each.names), ())
        return _Relation(names, tuple(rows for each in relations for rows in each.renamed(names).unmerged))

    def named(self, name: Name, *, is_final: bool = False) -> _Relation:
        """Read a table or a plain view. FINAL has no effect on a plain view."""
        definition, names = self.pipeline.definitions.get(name), tuple(self.pipeline.starred(name))
        if definition and definition.kind is Kind.PLAIN_VIEW:
            inner = replace(self, found=self.inherited).union(definition.query).renamed(names)
            return replace(inner, names=names)
        tables = (table for table in self._tables(name) if self._merges(table)) if not is_final else ()
        starred = tuple(each for each, is_starred in self.pipeline.starred(name).items() if is_starred)
        return _Relation(starred, tuple((UnmergedRows(table), _own_columns(table)) for table in tables))

    def _tables(self, name: Name) -> Iterator[Table]:
        table, definition = self.pipeline.tables.get(name), self.pipeline.definitions.get(name)
        if table and table.engine in ("Merge", "Distributed"):
            yield from (each for each in self.pipeline.tables.values() if _is_behind(each.name, table))
        elif table:
            yield table
        elif definition and definition.appends and definition.destination is None:
            yield Table.of(definition.split_off_table(name, keeps_columns=True)[0])

    def _merges(self, table: Table) -> bool:
        if not table.has_parts or table.keeps_every_row or self.has_one_version(table):
            return False
        # A refresh that groups its rows and replaces the table leaves nothing to merge.
        writers = [each for each in self.pipeline.definitions.values() if each.destination == table.name]
        is_replaced = len(writers) == 1 and writers[0].kind is Kind.REFRESHABLE and not writers[0].appends
        return not (is_replaced and [each.group_by is not None for each in writers[0].query] == [True])

    def _input(self, input: Input) -> _Relation:
        return (
            self.named(input.rows, is_final=input.is_final) if isinstance(input.rows, Name) else self.union(input.rows)
        )

    def _query(self, query: Query) -> _Relation:
        for subquery in query.subqueries:
            for rows, columns in self.union(subquery).unmerged:
                self.found.extend(rows.used_as_a_set(columns.values()))
        inputs = [(each, self._input(each)) for each in query.inputs]
        every: list[str] = []
        for input, relation in inputs:
            every += [f"{input.qualifiers[0]}.{name}" if name in every else name for name in relation.names]
        outputs = [
            pair
            for name, expr in query.outputs
            for pair in ([(each, Ref(each)) for each in every] if name == STAR else [(name or expr.sql, expr)])
        ]
        unmerged = []
        for n, (input, relation) in enumerate(inputs):
            hidden = {name for _, other in inputs[:n] for name in other.names}
            for rows, columns in relation.unmerged:
                known = {name: expr for name, expr in columns.items() if name not in hidden}
                known |= {f"{each}.{name}": expr for each in input.qualifiers for name, expr in columns.items()}
                step = _step(query, dict(outputs), known, matches_once=input.matches_once)
                left, misreading = apply_select(rows, step)
                self.found.extend([misreading] if misreading else [])
                unmerged += [(left, step.outputs)] if left else []
        return _Relation(tuple(name for name, _ in outputs), tuple(unmerged))


def _own_columns(table: Table) -> dict[str, Expr]:
    found: dict[str, Expr] = {name: Ref(name) for name in table.columns}
    for _ in (aliases := {c.name: c.default for c in table.columns.values() if c.kind == "ALIAS" and c.default}):
        found = {name: substitute(expr, aliases) for name, expr in found.items()}
    return found


def _is_behind(name: Name, front: Table) -> bool:
    words = front.definition.engine_words
    if front.engine == "Distributed":
        return list(name) == words[1:3]
    try:
        return len(words) == 2 and name.database == words[0] and bool(re.search(words[1], name.table))
    except re.error:
        return False


def _step(query: Query, outputs: Mapping[str, Expr], known: Mapping[str, Expr], *, matches_once: bool) -> SelectStep:
    """Rewrite `query` over one table's columns. The columns of other tables become Opaque."""

    def column(name: str) -> Expr:
        whole = name
        while whole and whole not in known:  # A part of a column, such as `point.x`, varies with it.
            whole = whole.rpartition(".")[0]
        return known[whole] if whole else Opaque(quote(name))

    def lift(*exprs: Expr) -> tuple[Expr, ...]:
        return tuple(substitute(expr, {name: column(name) for name in columns_of(expr)}) for expr in exprs)

    lifted = replace(
        query,
        where=lift(*query.where),
        group_by=None if query.group_by is None else lift(*query.group_by),
        having=lift(*query.having),
        order_by=lift(*query.order_by),
        descending=lift(*query.descending),
        first_by=None if query.first_by is None else lift(*query.first_by),
    )
    return SelectStep(lifted, dict(zip(outputs, lift(*outputs.values()), strict=True)), matches_once)
