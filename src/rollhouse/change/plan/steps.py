"""Write a change's DDL, the steps that `plan` shows for it, and the data that it would lose.

The swap first drops each view that changes or whose tables do, and then the objects that no file declares. Then it
creates, alters, exchanges or replaces each object after those that it depends on, which also puts those views back.
"""

import textwrap
from collections.abc import Sequence

from rollhouse.change import pause, replaced_tables
from rollhouse.change.plan.change import Change
from rollhouse.change.plan.coverage_starts import starts_at
from rollhouse.change.plan.differences import materializations_after
from rollhouse.change.plan.fills import Fill
from rollhouse.change.plan.history import History
from rollhouse.errors import ChangeRefusedError
from rollhouse.model.coverage import expired_by
from rollhouse.model.pipeline import Table, creation_order, stores_seen_keys
from rollhouse.project.unique import seen_view
from rollhouse.reports import Step
from rollhouse.sql.engine import Engine
from rollhouse.sql.parsed import Kind
from rollhouse.sql.places import Places
from rollhouse.sql.quoting import Name, quote
from rollhouse.sql.statement import Statement
from rollhouse.state.journal import Journal
from rollhouse.targets.ddl import Ddl
from rollhouse.verify.cutoffs import ttls_so_far

UNCHECKED = "SETTINGS check_table_dependencies = 0"


class StepWriter:
    """Adds the statements, steps, losses and marks to a change whose fills have been decided."""

    def __init__(self, engine: Engine, journal: Journal, database: str, history: History, change: Change) -> None:
        self._engine, self._journal, self._database, self._history = engine, journal, database, history
        self._change, self._diff, self._places = change, change.differences, change.places
        self._old, self._new = self._diff.old, self._diff.new

    def write(self) -> None:
        change, diff, old, new, journal = self._change, self._diff, self._old, self._new, self._journal
        dropped_views = self._drop_views()
        for name in diff.dropped:
            self._add_step("drop", name, "no file declares it", self._remove(name), losses=self._all_rows(name))
            change.marks.append(journal.managed.remove(name))
        self._record_leftover_rows()
        self._record_former_ttls()
        databases = {name.database for name in old.definitions} | {"default"}
        looked_up = self._looked_up()
        for name in creation_order(new.definitions):
            definition, start = new.definitions[name], len(change.swap)
            if name.database not in databases:
                databases.add(name.database)
                create = Ddl(Name(name.database, ""), f"CREATE DATABASE IF NOT EXISTS {quote(name.database)}")
                self._add_step("create", create.subject, "new database", [create])
            if name in change.fills and change.fills[name].table.has_parts:
                self._swap_in(change.fills[name])
            elif name not in old.definitions:
                self._add_step("create", name, f"new {definition.kind.value}", self._create(definition))
            elif name in diff.in_place:
                self._alter(name, diff.in_place[name])
            elif name in diff.changed:
                self._replace(definition)
            elif name in dropped_views:
                change.swap.append(Ddl(name, definition.sql))
            if name in looked_up and name not in change.fills and name not in diff.in_place:
                change.prerequisites += change.swap[start:]
            if name not in diff.managed:
                change.marks.append(journal.managed.add(name))
        if change.prerequisites:  # They may be in a database that does not exist yet.
            change.prerequisites[:0] = [ddl for ddl in change.swap if not ddl.subject.table]

    def _drop_views(self) -> list[Name]:
        """Drop the views that are in the way, and return them. A view keeps its tables' columns from changing."""
        change, diff, old, journal = self._change, self._diff, self._old, self._journal
        gone = {*diff.dropped, *diff.changed}
        touched = (gone | change.fills.keys()) & old.tables.keys()
        dropped = [
            name
            for name, view in old.views.items()
            if not diff.is_foreign(view) and (name in gone or {view.source, view.destination} & touched)
        ]
        for name in dropped:
            change.swap += (
                pause.drop_buffer(self._places, name) if name in diff.paused else [drop(old.definitions[name])]
            )
            change.marks.append(journal.paused_views.remove(name))
        return dropped

    def _record_leftover_rows(self) -> None:
        """Record each table that loses a view, since it keeps the rows which that view wrote."""
        old, gone = self._old, {*self._diff.dropped, *self._diff.changed}
        for destination in (old.views[name].destination for name in gone if name in old.views):
            loses_view = len(self._new.views_into(destination)) < len(old.views_into(destination))
            if loses_view and destination not in self._diff.dropped:
                self._change.marks.append(self._journal.leftover_rows.add(destination))

    def _record_former_ttls(self) -> None:
        """Record how far each TTL that changes had got, since its rows stay gone. The records follow renames."""
        for name in self._diff.changed & self._old.tables.keys() & self._new.tables.keys():
            table, names = self._old.tables[name], {old: new for new, old in self._diff.renamed[name].items()}
            are_lifted = any(_ttls(table)) and _ttls(table) != _ttls(self._new.tables[name])
            if names or are_lifted:
                ttls = ttls_so_far(self._engine, self._journal, table, self._history.now, names, are_lifted=are_lifted)
                self._change.marks.append(self._journal.former_ttls.set(name, ttls or None))

    def _looked_up(self) -> set[Name]:
        """Return the dictionaries, joined tables and so on that the fills' views read, and all that those read."""
        queue = [name for fill in self._change.fills.values() for view in fill.views for name in view.lookups]
        found = set()
        while queue:
            if (name := queue.pop()) not in found and name in self._new.definitions:
                found.add(name)
                queue += self._new.definitions[name].reads
        return found

    def _create(self, definition: Statement) -> list[Ddl]:
        """Return the DDL for an object that starts empty.

        Above tables that have counted events, it lacks those events. If there are none, a source forgets the keys that
        `unique` has seen, so that the events can be sent again.
        """
        name, old, new = definition.name, self._old, self._new
        ddl = [Ddl(name, definition.sql)]
        below = (old.tables.get(each) for each in new.below([name])[1:] if not stores_seen_keys(each))
        counting = [table.name for table in below if table and table.has_parts and not table.is_replacing]
        if name in new.tables and any(map(self._history.rows, counting)):
            if new.tables[name].has_parts:
                self._change.marks.append(starts_at(self._journal, name, self._history.now))
        elif (view := seen_view(new, name)) and view.destination in old.tables and name not in old.tables:
            ddl.append(Ddl(view.destination, f"TRUNCATE TABLE {view.destination.sql} SETTINGS alter_sync = 1"))
        return ddl

    def _swap_in(self, fill: Fill) -> None:
        """Add the step that puts a shadow table in its place."""
        name, shadow, tables = fill.table.name, self._places.shadow(fill.table.name), self._old.tables
        old = tables.get(name)
        if fill.is_copy:
            self._history.add_losses_of_copy(fill)
        else:
            self._forget_old_rows(name)
        if old:
            ddl = [
                Ddl(name, f"EXCHANGE TABLES {name.sql} AND {shadow.sql} {UNCHECKED}"),
                *_set_aside(self._places, shadow, name),
            ]
        else:
            ddl = self._remove(name) if name in self._old.definitions else []
            ddl.append(Ddl(name, f"RENAME TABLE {shadow.sql} TO {name.sql}"))
        read = {chain.table.name for chain in fill.chains} | ({name} if fill.carried else set())
        rows = sum(self._history.rows(each) for each in read if each in tables and tables[each].has_parts)
        origin = [f"filled from {', '.join(sorted(map(self._short, read)))}"] if read else []
        shown = [fill.table.definition.named(shadow).sql, *(each.sql for each in ddl)]
        reason = "; ".join([fill.reason, *origin, *fill.notes])
        losses = fill.losses if old and old.has_parts else []
        self._add_step("rebuild" if old else "backfill", name, reason, ddl, losses=losses, rows=rows, shown=shown)

    def _alter(self, name: Name, commands: list[str]) -> None:
        """Add the step that alters a table in place. If it may lose values, a clone of the table is kept."""
        table, diff = self._new.tables[name], self._diff
        materializations = materializations_after(commands, table)
        settings = "SETTINGS materialize_ttl_after_modify = 0, alter_sync = 1"
        ddl = [Ddl(name, f"ALTER TABLE {name.sql} {command} {settings}") for command in commands]
        dropped = diff.dropped_columns(name) if table.has_parts else []
        for view in self._old.views_from(name):
            if diff.is_foreign(view) and {*dropped, *diff.renamed[name].values()} & view.select.columns:
                raise ChangeRefusedError(
                    f"{view.name}, which Rollhouse does not manage, reads a column that {name} loses"
                )
        reason = "; ".join(textwrap.shorten(command, 100, placeholder=" ...") for command in commands)
        if "MATERIALIZE TTL" in materializations and table.ttl_rules:
            expired = " OR ".join(expired_by(rule, self._history.now).sql for rule in table.ttl_rules)
            old_names = diff.old_names(name)
            if all(old_names.get(column) == column for rule in table.ttl_rules for column in rule.columns):
                reason += f"; {self._history.rows(name, expired):,} rows expire now"
        if dropped or "MATERIALIZE TTL" in materializations:
            clone = replaced_tables.name_for(self._places, name)
            ddl[:0] = [_create_replaced(self._places), Ddl(clone, f"CREATE TABLE {clone.sql} CLONE AS {name.sql}")]
        mutations = [Ddl(name, f"ALTER TABLE {name.sql} {command}") for command in materializations]
        self._change.mutations += mutations
        losses = [diff.describe_dropped(name)] if dropped else []
        rows = self._history.rows(name) if mutations else 0
        shown = [each.sql for each in (*ddl, *mutations)]
        self._add_step("alter", name, reason, ddl, losses=losses, rows=rows, shown=shown)

    def _replace(self, definition: Statement) -> None:
        name, old = definition.name, self._old.definitions[definition.name]
        if old.kind is definition.kind and old.kind in (Kind.PLAIN_VIEW, Kind.DICTIONARY):
            ddl = [Ddl(name, definition.or_replace().sql)]
        else:
            ddl = [*self._remove(name), *self._create(definition)]
        self._add_step("replace", name, "its definition changed", ddl, losses=self._all_rows(name))

    def _remove(self, name: Name) -> list[Ddl]:
        """Return the DDL that removes an object. A table that stores rows is set aside, not dropped."""
        journal = self._journal
        if name in self._old.views:
            return []  # `_drop_views` has done it.
        if name not in self._old.tables or self._old.tables[name].is_null:
            return [drop(self._old.definitions[name])]
        self._forget_old_rows(name)
        self._change.marks += journal.without_files(name)
        self._change.marks += [journal.coverage_starts.remove(name), journal.former_ttls.remove(name)]
        return _set_aside(self._places, name, name)

    def _forget_old_rows(self, table: Name) -> None:
        journal = self._journal
        records = (journal.written_directly, journal.leftover_rows, journal.verdicts)
        self._change.marks += [each.remove(table) for each in records]

    def _all_rows(self, name: Name) -> list[str]:
        """Return what is lost if the object is removed."""
        table = self._old.tables.get(name)
        return ["all of its rows"] if table and (table.has_parts or table.engine.endswith("Log")) else []

    def _add_step(
        self,
        action: str,
        name: Name,
        reason: str,
        ddl: list[Ddl],
        *,
        losses: Sequence[str] = (),
        rows: int = 0,
        shown: Sequence[str] = (),
    ) -> None:
        """Add `ddl` to the swap. `losses` count only if the table has rows. `shown` replaces `ddl` in the plan."""
        change = self._change
        if losses and not stores_seen_keys(name):
            if self._history.rows(name):
                change.losses += [f"{self._short(name)} would lose {loss}" for loss in losses]
            else:
                change.must_be_empty.append(name)
        change.swap += ddl
        sql = tuple(shown or [each.sql for each in ddl])
        change.steps.append(Step(action=action, name=self._short(name), reason=reason, rows=rows, sql=sql))

    def _short(self, name: Name) -> str:
        return name.short(self._database) if name.table else name.database


def _ttls(table: Table) -> tuple[object, object]:
    return table.ttl_rules, [(column.name, column.ttl) for column in table.stored if column.ttl]


def _set_aside(places: Places, table: Name, former_name: Name) -> list[Ddl]:
    """Return the DDL that moves `table` to the replaced tables."""
    place = replaced_tables.name_for(places, former_name)
    return [_create_replaced(places), Ddl(table, f"RENAME TABLE {table.sql} TO {place.sql} {UNCHECKED}")]


def _create_replaced(places: Places) -> Ddl:
    return Ddl(Name(places.replaced, ""), f"CREATE DATABASE IF NOT EXISTS {places.replaced}")


def drop(definition: Statement) -> Ddl:
    word = "DICTIONARY" if definition.kind is Kind.DICTIONARY else "TABLE"
    return Ddl(definition.name, f"DROP {word} IF EXISTS {definition.name.sql} SYNC {UNCHECKED}")
