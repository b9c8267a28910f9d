"""Work out from the views' SQL what each table contains of a dataset's rows.

To compare a table with the dataset's own, both are described over their base: the nearest table that feeds both, which
may be one of the two.
"""

import re
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

from rollhouse.model.aggregates import traits
from rollhouse.model.coverage import Span
from rollhouse.model.keys import key_decides
from rollhouse.model.pipeline import Merge, Pipeline, Table, View, cast, stores_seen_keys
from rollhouse.model.totals import Total, conjuncts
from rollhouse.project.unique import never_replaces
from rollhouse.query.dataset import type_of
from rollhouse.sql.columns import Column
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import (
    Call,
    Const,
    Expr,
    Opaque,
    Ref,
    aggregates_of,
    columns_of,
    is_repeatable,
    substitute,
)
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.types import Type

_WIDENING = re.compile(r"to(U?Int|Decimal)(64|128|256)|toFloat64|_?CAST")


class UnusableError(Exception):
    """A table cannot answer a query. The message says why."""


@dataclass(frozen=True)
class TableStates:
    """What the journal knows about the tables, and their definitions do not show."""

    paused: frozenset[Name] = frozenset()
    """The views that are paused."""
    written_directly: frozenset[Name] = frozenset()
    leftover: frozenset[Name] = frozenset()
    """Tables with rows from a view that has been dropped."""
    had_a_ttl: frozenset[Name] = frozenset()
    stale: frozenset[tuple[Name, str]] = frozenset()
    """The stale tables, each with the reason."""
    outliving: frozenset[Name] = frozenset()
    """Stale tables that may count events whose raw rows have expired."""
    gaps: frozenset[tuple[Name, tuple[Span, ...]]] = frozenset()
    """For each table, the spans in which a statement changed events that could not be recomputed."""
    unverified: frozenset[Name] = frozenset()
    """Tables that Rollhouse has neither filled nor verified, if those may not answer."""


@dataclass(frozen=True, eq=False)
class Contents:
    """What one table contains, as expressions over the columns of a base table."""

    table: Table
    values: Mapping[str, Expr]
    """The expression of each column that has the same value for all the base rows behind one stored row."""
    types: Mapping[Expr, Type]
    """The types of the base's columns."""
    totals: Mapping[str, Total] | None = None
    """The aggregate in each of the other columns. None if the table has a row for each base row."""
    where: frozenset[Expr] = frozenset()
    """The conditions that a base row has to meet to reach the table."""
    originals: Mapping[Expr, Expr] = field(default_factory=dict)
    """For each value that is stored in a wider type, the cast that restores it."""
    above: frozenset["Contents"] = frozenset()
    """The contents of the table that feeds this one."""
    is_signed: bool = False
    """Whether rows are taken back from it, so that it may hold groups whose count adds up to zero."""
    is_recomputed: bool = False
    """Whether a view with FINAL replaces its groups, so that it is read with FINAL too."""

    @property
    def base(self) -> Table:
        return next((each.base for each in self.above), self.table)

    @cached_property
    def readers(self) -> dict[Expr, Expr]:
        """For each expression over the base that the table stores, the expression that reads it from the table."""
        stored = {value: Ref(name) for name, value in self.values.items() if name in self._readable}
        return {**self.originals, **stored}

    @cached_property
    def may_drop_keys(self) -> bool:
        """Whether a Summing table, here or above, may have removed a key because its sums were all zero."""
        has_state = any(column.type.name == "AggregateFunction" for column in self.table.stored)
        is_counted = Total("count") in (self.totals or {}).values()
        drops = self.table.engine == "SummingMergeTree" and not (has_state or is_counted)
        return drops or any(each.may_drop_keys for each in self.above)

    @cached_property
    def _readable(self) -> Set[str]:
        return {name for name, column in self.table.columns.items() if column.kind != "EPHEMERAL"}


@dataclass(frozen=True, eq=False)
class Candidate:
    """A table that might answer queries of a dataset."""

    contents: Contents
    wanted: Contents
    """The contents of the dataset's own table, over the same base."""


class Candidates:
    """Every table that views connect with a dataset's `table`: as a candidate, or with the reason why it is not."""

    def __init__(
        self, engine: Engine, pipeline: Pipeline, states: TableStates, table: Table, derived: Set[str]
    ) -> None:
        """Every stored row of `table` has its DEFAULT in the `derived` columns."""
        self._engine, self._pipeline, self._states = engine, pipeline, states
        self._table, self.derived = table, derived
        self.usable: dict[Name, Candidate] = {}
        self.tables, self.gaps, self.outliving = pipeline.tables, dict(states.gaps), states.outliving
        self.refused: dict[Name, str] = {}
        self._seen: set[Name] = set()
        self._refreshed = {each.destination for each in pipeline.definitions.values() if each.kind is Kind.REFRESHABLE}
        # While the keys of a `unique` source had a TTL, a repeated event could get in.
        lapsed = (
            view.source for name in states.had_a_ttl if stores_seen_keys(name) for view in pipeline.views_into(name)
        )
        self._with_repeats = set(pipeline.below(lapsed))
        self.own = self._itself(table)
        """The contents of the dataset's table, with itself as the base."""
        is_plain = self._keeps_rows(table) and table.name not in self._refreshed
        self.own_by_base: list[Contents] = []
        for base, wanted in self._bases(table):
            self.own_by_base.append(wanted)
            self._descend(
                base, wanted, "" if is_plain else f"it counts rows that {table.name.table} replaces or merges"
            )
        if not table.is_null:
            self.refused.pop(table.name, None)
            self.usable[table.name] = Candidate(self.own, self.own)

    def _keeps_rows(self, table: Table) -> bool:
        return keeps_rows(self._pipeline, table) and not (table.is_replacing and table.name in self._with_repeats)

    def _bases(self, table: Table) -> Iterator[tuple[Contents, Contents]]:
        path: list[View] = []
        while True:
            base = wanted = self._itself(table)
            for view in path:
                wanted = self._through(wanted, view)
            yield base, wanted
            views = self._pipeline.views_into(table.name)
            if self.derived or not views or self._obstacle(views[0]):
                return
            if views[0].is_final or views[0].select.group_by is not None:
                return
            table, path = self._pipeline.tables[views[0].source], [views[0], *path]
            if not self._keeps_rows(table):
                return

    def _descend(self, contents: Contents, wanted: Contents, refusal: str) -> None:
        name = contents.table.name
        self._seen.add(name)
        if not contents.table.is_null:
            if refusal:
                self.refused[name] = refusal
            else:
                self.usable[name] = Candidate(contents, wanted)
        for view in self._pipeline.views_from(name):
            table = self._pipeline.tables.get(view.destination)
            if table is None or table.name in self._seen or stores_seen_keys(table.name):
                continue
            try:
                if reason := self._misreading(contents, view, refusal) or self._obstacle(view):
                    raise UnusableError(reason)
                if not (table.is_rollup or view.is_final or self._keeps_rows(table)):
                    raise UnusableError(f"{table.name.table} replaces rows")
                self._descend(self._through(contents, view), wanted, "")
            except UnusableError as error:
                self._descend(replace(contents, table=table), wanted, str(error))

    def _misreading(self, source: Contents, view: View, refusal: str) -> str:
        """Return why `view` sees other rows of `source` than the dataset does. `refusal` is that of its other views."""
        name = source.table.name.table
        if not view.is_final:
            return refusal or (f"it counts rows that {name} replaces" if source.is_recomputed else "")
        if source.table is self.own.table:
            return ""
        return refusal or ("" if source.is_recomputed else f"it leaves out rows that {name} replaces")

    def _obstacle(self, view: View) -> str:
        """Return why the destination's rows are not just what `view` makes of its source's, or '' if they are."""
        name, states = view.destination, self._states
        if view.name in states.paused:
            return f"{view.name.table} is paused"
        if reason := dict(states.stale).get(name):
            return f"{name.table} is stale: {reason}"
        if name in states.unverified:
            return f"{name.table} was not filled by Rollhouse; `rollhouse apply` and `rollhouse verify` let it answer"
        if len(self._pipeline.views_into(name)) > 1 or name in self._refreshed:
            return f"several views write to {name.table}"
        if name in states.written_directly | states.leftover:
            return f"{name.table} has rows that {view.name.table} did not write"
        if view.select.features or view.source not in self._pipeline.tables:
            return (
                f"{view.name.table} uses {', '.join(sorted(each.value for each in view.select.features)) or 'a view'}"
            )
        return ""

    def _itself(self, table: Table) -> Contents:
        given = {name: Ref(name) for name, column in table.columns.items() if not _is_computed(column)}
        given = {name: each for name, each in given.items() if not (table is self._table and name in self.derived)}
        types = column_types(table)
        return Contents(table, self._with_computed(table, given, table.columns.keys() - given.keys()), types)

    def _with_computed(self, table: Table, values: Mapping[str, Expr], computed: Set[str]) -> dict[str, Expr]:
        """Return `values`, with those of the `computed` columns whose expressions need no other columns."""
        found = dict(values)
        for _ in computed:
            for column in (table.columns[name] for name in computed - found.keys()):
                if column.default and columns_of(column.default) <= found.keys():
                    given = type_of(self._engine, table, column.default)
                    found[column.name] = _stored(table, column, substitute(column.default, found), given)
        return found

    def _through(self, source: Contents, view: View) -> Contents:
        """Return the contents of the view's destination, given those of its source."""
        table, select = self._pipeline.tables[view.destination], view.select
        if select.where and not columns_of(select.where) <= source.values.keys():
            raise UnusableError(f"{view.name.table} filters on totals")
        where = conjuncts(select.where and substitute(select.where, source.values))
        given = {column.name: column.type for column in view.definition.columns}
        is_recomputed = view.is_final and table.is_replacing
        is_signed = source.is_signed or (view.is_final and not is_recomputed)
        values: dict[str, Expr] = {}
        totals: dict[str, Total] = {}
        originals: dict[Expr, Expr] = {}
        for name, expr in select.outputs.items():
            column, merge = table.columns.get(name), table.merges.get(name)
            if column is None or merge is None:
                continue
            merge = Merge.NEVER if is_recomputed or self._keeps_rows(table) else merge
            is_value = not aggregates_of(expr) and columns_of(expr) <= source.values.keys()
            if is_value and (
                merge is Merge.NEVER or (merge in (Merge.KEY, Merge.ANY) and key_decides(self._pipeline, view, expr))
            ):
                value = substitute(expr, source.values)
                values[name] = _stored(table, column, value, given[name])
                if values[name] != value and is_repeatable(value) and column.type.holds_every(given[name]):
                    originals[value] = Call("CAST", (Ref(name), Const(literal(given[name].sql))))
            elif total := self._total(source, view, column, merge, expr, given[name]):
                # Once its last value is taken back, a sum is 0 where the rows would give NULL.
                is_nullable = any(each.nullable for each in (given[name], *given[name].inner[1:2]))
                if not (is_signed and total.function == "sum" and is_nullable):
                    totals[name] = total
        computed = {name for name, each in table.columns.items() if each.default and name not in select.outputs}
        computed -= {name for name in computed if table.merges.get(name) in (Merge.SUM, Merge.FUNCTION)}
        is_row_wise = source.totals is None and select.group_by is None and not table.is_rollup
        return Contents(
            table,
            self._with_computed(table, values, computed),
            source.types,
            None if is_row_wise else totals,
            source.where | {each if is_repeatable(each) else Opaque(f"the filter of {view.name}") for each in where},
            originals,
            frozenset([source]),
            is_signed,
            is_recomputed,
        )

    def _total(
        self, source: Contents, view: View, column: Column, merge: Merge, expr: Expr, given: Type
    ) -> Total | None:
        """Return the aggregate in `column`, if its `merge` combines it correctly and its type loses nothing."""
        function = column.type.merged_by
        combined = "sum" if merge is Merge.SUM else (traits(function.name).merged_by or "") if function else ""
        inner = expr.args[0] if isinstance(expr, Call) and _WIDENING.fullmatch(expr.name) else expr
        total = None
        if isinstance(inner, Call) and inner.aggregate:
            total = Total.of(inner).over(source.values, source.types)
            total = total if source.totals is None else _merged(source, Total.of(inner))
            if (
                total
                and inner is not expr
                and not _keeps_totals(given, type_of(self._engine, source.table, inner), total)
            ):
                return None
        elif view.select.group_by is None and source.totals is not None:
            total = source.totals.get(expr.name) if isinstance(expr, Ref) else None
        elif view.select.group_by is None and combined in ("sum", "min", "max"):
            total = Total(combined, (expr,)).over(source.values, source.types)
        if total is None or not is_repeatable(total.call()):
            return None
        if column.type.name == "AggregateFunction":
            return total if merge in (Merge.FUNCTION, Merge.NEVER) else None
        if total.is_additive:
            is_added = (combined == "sum" or merge is Merge.NEVER) and not (merge is Merge.SUM and given.nullable)
            return total if is_added and _keeps_totals(column.type, given, total) else None
        # Over no rows, a plain min or max is 0, which would then count as a value.
        may_be_empty = total.conditions or (view.select.group_by == () and view.select.where)
        is_kept = total.function in ("min", "max") and (combined == total.function or merge is Merge.NEVER)
        return total if is_kept and not may_be_empty and column.type.holds_every(given) else None


def column_types(table: Table) -> dict[Expr, Type]:
    return {Ref(name): column.type for name, column in table.columns.items()}


def keeps_rows(pipeline: Pipeline, table: Table) -> bool:
    """Tell whether every row that the table's views see still counts: none is replaced or merged later."""
    return table.is_null or table.keeps_every_row or never_replaces(pipeline, table, for_good=True)


def _merged(source: Contents, outer: Total) -> Total | None:
    """Return the total over base rows that `outer` gives when it aggregates a column of totals."""
    assert source.totals is not None
    column = outer.args[0] if len(outer.args) == 1 else None
    inner = source.totals.get(column.name) if isinstance(column, Ref) else None
    if not (inner and isinstance(column, Ref)) or any(columns_of(c) - source.values.keys() for c in outer.conditions):
        return None
    is_state = source.table.columns[column.name].type.name == "AggregateFunction"
    if not (outer.function.endswith("Merge") if is_state else outer.function == inner.traits.merged_by):
        return None
    return replace(inner, conditions=inner.conditions | outer.over(source.values, {}).conditions)


def _is_computed(column: Column) -> bool:
    return column.kind in ("MATERIALIZED", "ALIAS") and bool(
        column.default and columns_of(column.default) and is_repeatable(column.default)
    )


def _stored(table: Table, column: Column, value: Expr, given: Type) -> Expr:
    if not is_repeatable(value):
        return Opaque(f"{table.name}.{column.name}", (value,))
    if (given.bare, given.nullable) == (column.type.bare, column.type.nullable):
        return value
    return cast(value, column.type)


def _keeps_totals(stored: Type, given: Type, total: Total) -> bool:
    """Tell whether the type `stored` holds each partial sum exactly, with room for the sum to grow."""
    if stored.is_integer:
        is_wide = stored.bits >= (32 if total.function == "count" else 64)
        return given.is_integer and is_wide and stored.is_unsigned <= given.is_unsigned
    if stored.is_decimal:
        return (
            stored.whole_digits + stored.scale > 9
            and (given.is_integer or given.is_decimal)
            and given.scale <= stored.scale
        )
    return given.is_float and stored.bare.name == "Float64"
