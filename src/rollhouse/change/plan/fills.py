"""Decide which tables a change builds anew, and where the rows of each come from. Each such table is a `Fill`.

The tables are visited from the sources down, since a table whose values change makes those that read them change too. A
fill is one of two kinds:

- A recomputation runs the new views over the stored rows above. It is chosen when a table or its input is new, or its
  views would write other rows.
- A copy takes every row of the old table. It is chosen when only the engine, keys or types change, when a view is only
  added, or when the old rows hold all that a changed view reads.

If a recomputation would lose rows and a copy is possible, the copy is chosen.
"""

from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter

from rollhouse.change.plan.differences import Differences
from rollhouse.model.pipeline import Table, View
from rollhouse.model.stored_rows import as_stored
from rollhouse.sql.expr import Expr, Opaque, Ref, columns_of, subexpressions, substitute
from rollhouse.sql.quoting import Name, quote
from rollhouse.sql.types import Type
from rollhouse.verify.retyping import loses_value, retyped
from rollhouse.verify.view_chains import NoStoredRowsError, ViewChain


@dataclass(frozen=True)
class CarriedRows:
    """The rows that a rebuilt table takes over from the old one."""

    old: Table
    columns: Mapping[str, Expr]
    """Each new column's value, as an expression over the old columns. Any other column gets its default."""
    old_where: str = "1"
    """The condition that a row must meet, over its old columns."""
    where: str = "1"
    """The condition that it must meet, over its new columns."""

    def values(self, new: Table) -> dict[str, str]:
        """Return SQL for `columns`, in the types of `new`."""
        converted = {name: retyped(*each) for name, each in self._retyping(new).items()}
        return {name: converted.get(name, expr.sql) for name, expr in self.columns.items()}

    def lossy_values(self, new: Table) -> dict[str, str]:
        """Return, for each column whose type changes, the condition that this changes its value."""
        return {name: loses_value(*each) for name, each in self._retyping(new).items()}

    def query(self, new: Table, rows: str, types: Mapping[str, str] = {}) -> str:
        """Return a query for all the columns of `new`. `rows` is a table expression for the old table's rows."""
        values = ", ".join(f"{sql} AS __{n}" for n, sql in enumerate(self.values(new).values())) or "1"
        old_rows = f"SELECT {values} FROM {rows} WHERE {self.old_where}"
        return (
            f"SELECT * FROM ({as_stored(new, list(self.columns), old_rows, types, numbered=True)}) WHERE {self.where}"
        )

    def _retyping(self, new: Table) -> dict[str, tuple[str, Type, Type]]:
        copied = {name: self.old.columns[expr.name] for name, expr in self.columns.items() if isinstance(expr, Ref)}
        types = {name: (quote(before.name), before.type, new.columns[name].type) for name, before in copied.items()}
        return {name: each for name, each in types.items() if each[1] != each[2]}


@dataclass
class Fill:
    """A table that is built beside the live one, from the `carried` rows and from those that its `chains` compute."""

    table: Table
    reason: str
    views: list[View] = field(default_factory=list)
    """The views that bring it the events which arrive meanwhile."""
    chains: list[ViewChain] = field(default_factory=list)
    """The stored tables that it is computed from, each with the views that lead here."""
    where: str = "1"
    """The condition that selects which of the computed rows it takes."""
    carried: CarriedRows | None = None
    is_copy: bool = False
    """All of the old table's rows are carried over, so those that arrive meanwhile are copied too."""
    carried_until: int = 0
    """The latest cutoff of its inputs, as a second. They have every row from then on."""
    recomputed_from: int = 0
    """The second at which the last bucket that is carried over ends."""
    carried_rows: int = 0
    """How many old rows a recomputation carries over."""
    outlives_deleted_rows: bool = False
    """It carries over buckets whose raw rows were removed by something other than a TTL."""
    lacks_earlier_events: bool = False
    """The events that a view would have seen before now are stored nowhere."""
    input_is_complete: bool = False
    """The old table shows that none of its input has expired."""
    losses: list[str] = field(default_factory=list)
    """What would be lost, if the old table has rows."""
    notes: list[str] = field(default_factory=list)

    def columns_changed_by_copy(self) -> set[str] | None:
        """Return the columns that a copy computes anew, or None if it also gains or loses rows."""
        assert self.carried
        computed = {name for name, expr in self.carried.columns.items() if not isinstance(expr, Ref)}
        return None if self.views or self.carried.old_where != "1" else computed


CarryOver = Callable[[Fill, Mapping[Name, Fill]], None]
"""Adds the old rows that a recomputation must keep. It gets the fill, and those that were decided before it."""


@dataclass(frozen=True)
class RowOrigins:
    """What is known about how the tables got their rows, beyond what their definitions say."""

    written_directly: Set[Name]
    """Tables with rows that none of the project's views wrote."""
    with_leftover_rows: Set[Name]
    """Tables with rows from a view that is no longer there. Filling from a new view could count them twice."""
    unfit_as_archive: Set[Name]
    """Tables that cannot stand for the rows of a Null table: a paused view feeds them, or they are stale."""


@dataclass(frozen=True)
class Edits:
    """What is particular to a change of rows, and not of definitions."""

    arriving: Mapping[Name, str] = field(default_factory=dict)
    """The tables whose rows are edited. They are copied, with the arrivals that meet their condition."""
    spared: Set[Name] = frozenset()
    """The tables that stay as they are, whatever happens above them."""


class FillPlanner:
    """Decides `fills` when it is made. Each table in `forced` is recomputed, for the reason given."""

    def __init__(
        self, diff: Differences, forced: Mapping[Name, str], origins: RowOrigins, carry_over: CarryOver, edits: Edits
    ) -> None:
        self._edits = edits
        self.fills: dict[Name, Fill] = {}
        self._diff, self._old, self._new = diff, diff.old, diff.new
        self._forced, self._origins, self._carry_over = forced, origins, carry_over
        self._changed_values: dict[Name, set[str] | None] = {}
        """For each fill, the columns in which the views below it will see other values. None means other rows."""
        new = self._new
        feeding = {name: [view.source for view in new.views_into(name)] for name in new.tables}
        for name in feeding.keys() - edits.arriving.keys():  # An archive that is edited comes before its siblings.
            nulls = (each for each in feeding[name] if each in new.tables and new.tables[each].is_null)
            feeding[name] += [a.table.name for n in nulls for a in new.archives(n) if a.table.name in edits.arriving]
        for name in TopologicalSorter(feeding).static_order():
            if name in new.tables and (fill := self._decide(new.tables[name])):
                self.fills[name] = fill

    def _decide(self, table: Table) -> Fill | None:
        """Return how `table` is built, or None if it can stay as it is, be altered, or be created empty."""
        name, diff = table.name, self._diff
        if name in self._edits.spared:
            return None
        if name in self._edits.arriving:
            return self._edited(table)
        old = self._old.tables.get(name)
        if old and (old.has_parts, old.is_null) != (table.has_parts, table.is_null):
            old = None
        views = [v for v in self._new.views_into(name) if v.source in self._old.tables or v.source in self.fills]
        added, removed = self._compare_views(name, views) if old else (views, [])
        above = [view.source for view in views if self._reads_changed_values(view)]
        is_reshaped = bool(old and old.has_parts and name in diff.changed and name not in diff.in_place)
        has_new_default = bool(old and name in diff.changed and diff.has_new_default(name))
        reason = self._forced.get(name) or (
            "it is new" if not old
            else f"it is below {above[0]}" if above
            else f"{removed[0].name} {'changed' if added else 'is gone'}" if removed
            else f"{added[0].name} is new" if added
            else "a DEFAULT that its view relies on changed" if has_new_default
            else "its engine, keys, types or fixed settings changed"
        )  # fmt: skip
        # An added view may be one that was here before. Adding its rows to those that it left would count them twice.
        is_restored = bool(added and name in self._origins.with_leftover_rows and not table.version)
        needs_recomputing = name in self._forced or bool(
            views and (above or removed or is_restored or has_new_default or not old)
        )
        if table.is_null:  # It stores nothing, but its fill tells the tables below that their input changes.
            return self._recomputed(table, reason, views) if needs_recomputing or added else None
        if not (needs_recomputing or added or is_reshaped) or not table.has_parts:
            return None
        if not old or above or name in self._forced:
            return self._recomputed(table, reason, views)

        # Only the table itself or its own views have changed, so its old rows may do.
        copy = self._copied(table, reason, added) if not needs_recomputing else None
        if needs_recomputing and not has_new_default and len(views) == len(added) == len(removed) == 1:
            copy = self._rewritten_row_by_row(table, reason, removed[0], added[0])
        # Rows that the old engine merged, or digits that an old type cut, can be had again only from above.
        copy_is_lossless = old.keeps_every_row and not (is_reshaped and diff.had_narrowed(name))
        if copy and (not views or copy_is_lossless or not (is_reshaped or needs_recomputing)):
            return self._choose_copy(copy)
        fill = self._recomputed(table, reason, views)
        # Keep the old rows rather than lose some of them, unless a new view has to be computed.
        if fill.losses and (copy or not added or (is_restored and not removed and not fill.chains)):
            del self._changed_values[name]
            return self._choose_copy(copy or self._copied(table, reason, [])) if copy or is_reshaped else None
        return fill

    def _compare_views(self, table: Name, views: list[View]) -> tuple[list[View], list[View]]:
        """Return the added and the removed views. One that writes other rows than before is in both lists."""
        added, removed = [], list(self._old.views_into(table))
        for view in views:
            if same := next((old for old in removed if self._diff.writes_the_same(old, view)), None):
                removed.remove(same)
            else:
                added.append(view)
        return added, removed

    def _reads_changed_values(self, view: View) -> bool:
        if view.is_final and view.source in self.fills:
            return True  # With another key or version, other rows are current.
        columns = self._changed_values.get(view.source, set())
        return columns is None or bool(columns & view.select.columns)

    def _recomputed(self, table: Table, reason: str, views: list[View]) -> Fill:
        fill = Fill(table, reason, views)
        self._changed_values[table.name] = None
        if table.has_parts:
            self._add_chains(fill, fill.losses if table.name in self._old.tables else fill.notes)
            if table.name in self._origins.written_directly and table.name in self._old.tables:
                fill.losses.append("the rows that were written to it directly, and not by a view")
            self._carry_over(fill, self.fills)
        return fill

    def _copied(self, table: Table, reason: str, added: list[View]) -> Fill:
        """Return a fill that has the old table's rows, and what the `added` views compute."""
        recomputed = self._diff.recomputed(table.name)
        old = self._old.tables[table.name].columns
        columns = {
            name: Ref(before)
            for name, before in self._diff.old_names(table.name).items()
            if table.columns[name].stored and old[before].kind != "EPHEMERAL"
            if name not in recomputed
        }
        fill = Fill(table, reason, added, carried=CarriedRows(self._old.tables[table.name], columns), is_copy=True)
        self._add_chains(fill, fill.notes)
        return fill

    def _edited(self, table: Table) -> Fill:
        fill = self._copied(table, self._forced[table.name], [])
        assert fill.carried
        fill.carried = replace(fill.carried, old_where=self._edits.arriving[table.name])
        self._changed_values[table.name] = None
        return fill

    def _choose_copy(self, fill: Fill) -> Fill:
        """Note what the tables below will see change, and return `fill`."""
        name, computed = fill.table.name, fill.columns_changed_by_copy()
        self._changed_values[name] = None if computed is None else computed | self._diff.rewritten(name)
        return fill

    def _rewritten_row_by_row(self, table: Table, reason: str, old: View, new: View) -> Fill | None:
        """Return a copy that applies the changed view to the table's own rows, or None if they lack what it reads.

        That needs views which make one row of each row, and an old view which left out no row that the new one takes.
        """
        diff = self._diff
        if old.source != new.source or any(
            v.is_final or v.select.features or v.select.group_by is not None for v in (old, new)
        ):
            return None
        source, old_table = self._new.tables[new.source], self._old.tables[table.name]
        old_where = old.select.where and diff.translate(old.source, old.select.where)
        if old_table.is_rollup or old_where not in (None, new.select.where):
            return None
        # Each column of the source whose value is known in an old row: it is new, or the old view copied it.
        inputs: dict[str, Expr] = {
            name: source.columns[name].default_or_zero
            for name in source.columns.keys() - diff.old_names(new.source).keys()
        }
        for name, expr in old.select.outputs.items():
            if isinstance(translated := diff.translate(old.source, expr), Ref) and name in old_table.columns:
                inputs[translated.name] = Ref(name)
        before = diff.old_outputs(old)
        redefined = {name: source.expanded(Ref(name)) for name in diff.redefined(new.source)}
        changed = {n: substitute(expr, redefined) for n, expr in new.select.outputs.items() if before.get(n) != expr}
        where = substitute(new.select.where, redefined) if new.select.where and old_where is None else None
        needed = [*changed.values(), *([where] if where else [])]
        if any(columns_of(expr) - inputs.keys() for expr in needed) or any(
            isinstance(part, Opaque) for expr in needed for part in subexpressions(expr)
        ):
            return None
        fill = self._copied(table, reason, [])
        assert fill.carried
        columns = {
            name: expr
            for name, expr in fill.carried.columns.items()
            if name in new.select.outputs or name not in before
        }
        columns |= {name: substitute(expr, inputs) for name, expr in changed.items()}
        fill.carried = CarriedRows(old_table, columns, old_where=substitute(where, inputs).sql if where else "1")
        return fill

    def _add_chains(self, fill: Fill, messages: list[str]) -> None:
        """Add the chains of the fill's views. Input that is stored nowhere is told in `messages`: losses, or notes."""
        preface = "" if messages is fill.losses else "it lacks "
        for view in fill.views:
            try:
                fill.chains += list(self._chains(view, fill.table.name))
            except NoStoredRowsError as reason:
                fill.lacks_earlier_events = True
                messages.append(f"{preface}the events that came before now: {reason}")

    def _chains(self, view: View, destination: Name) -> Iterator[ViewChain]:
        """Yield the chains that end in a new view. They start at shadow tables, or at live ones that stay."""
        name, old, source = view.source, self._old.tables.get(view.source), self._new.tables.get(view.source)
        if fill := self.fills.get(name):
            if fill.table.has_parts:
                columns = {column.name: column.name for column in fill.table.stored}
                yield ViewChain(fill.table, columns, (view,), is_shadow=True, source=source)
                return
            if name in self._origins.written_directly:
                raise NoStoredRowsError(f"events were written straight to {name}, which stores no rows")
            above = fill.views
        elif old is None:
            return
        else:
            old_names = self._diff.old_names(name) if source else {n: n for n in old.columns}
            valid = {a: b for a, b in old_names.items() if a not in self._diff.redefined(name)}
            if old.has_parts:
                yield ViewChain(old, {a: b for a, b in valid.items() if old.columns[b].stored}, (view,), source=source)
                return
            for archive in self._old.archives(name) if old.is_null else []:
                columns = {a: archive.columns[b] for a, b in valid.items() if b in archive.columns}
                needed = (source or old).inputs(view.select.columns, columns.keys()) & old_names.keys()
                if needed <= columns.keys() and archive.table.name not in {
                    destination,
                    *self._origins.unfit_as_archive,
                }:
                    is_edited = archive.table.name in self._edits.arriving
                    yield ViewChain(archive.table, columns, (view,), is_shadow=is_edited, source=source)
                    return
            above = [] if name in self._origins.written_directly else self._new.views_into(name)
        if not above:
            raise NoStoredRowsError(f"{name} stores no rows, and no table keeps all that {view.name} reads of them")
        for upper in above:
            yield from (chain.then(view) for chain in self._chains(upper, destination))
