"""Renaming tables in one commit, with their views, their records in the journal and their dead letters."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rollhouse.change.plan.coverage_starts import starts_at
from rollhouse.change.plan.renames import Renames
from rollhouse.change.plan.steps import UNCHECKED, drop
from rollhouse.errors import ChangeRefusedError
from rollhouse.model.coverage import Span
from rollhouse.model.pipeline import Pipeline, creation_order, declared_name, is_internal
from rollhouse.project.files import needs
from rollhouse.project.settings import Settings
from rollhouse.reports import Step
from rollhouse.sql.quoting import Name, literal, quote
from rollhouse.sql.secrets import hide_secrets
from rollhouse.state.records import Mark
from rollhouse.state.values import Staleness
from rollhouse.targets import database_engines, dictionaries
from rollhouse.targets.ddl import Ddl
from rollhouse.targets.target import Target


@dataclass(frozen=True)
class TableRenames:
    """The second part of a change, after `renames.interim` is deployed. Making one refuses what cannot be done."""

    target: Target
    settings: Settings
    wanted: Pipeline
    renames: Renames

    def __post_init__(self) -> None:
        if self.renames.former_names:
            self._refuse_inexact()
            database_engines.refuse_unsupported(self.target.engine, self._ddl())
            self.target.refuse_hidden_secrets(self._ddl())

    def steps(self) -> list[Step]:
        """The first has all of the SQL."""
        database, sql = self.settings.database, tuple(hide_secrets(each.sql) for each in self._ddl())
        moves = [(old, new) for old, new in self._new_names.items() if not is_internal(old)]
        return [
            Step(action="rename", name=old.short(database), reason=f"to {new.short(database)}", sql=() if n else sql)
            for n, (old, new) in enumerate(moves)
        ]

    def run(self) -> None:
        target, journal, names = self.target, self.target.journal, self._new_names
        if names:
            with target.between_batches(changes_schema=True):
                target.commit([*journal.renamed(names), self.renames.last_mark, *self._rebound_marks()], self._ddl())
                dictionaries.reload_loaded(target, self.wanted.definitions.keys())

    def _rebound_marks(self) -> Iterator[Mark]:
        """A rollup keeps what it has from its source's former table, as it does in ClickHouse."""
        journal = self.target.journal
        for view in self.renames.rebound:
            source = self.renames.former_names[view.source]
            if not self.wanted.tables[view.source].has_parts:
                continue
            if self.target.engine.value(f"SELECT count() FROM {source.sql}"):
                reason = f"another table took the name {view.source.table}"
                yield journal.stale.set(view.destination, Staleness(reason, Span()))
            else:
                yield starts_at(journal, view.source, int(time.time()))

    @property
    def _new_names(self) -> dict[Name, Name]:
        return {old: new for new, old in self.renames.former_names.items()}

    @property
    def _made_again(self) -> list[Name]:
        """The views and dictionaries that are renamed, or name an object that is, in their order of creation."""
        definitions, moved = self.wanted.definitions, self.renames.former_names.keys()
        others = (name for name in creation_order(definitions) if name not in self.wanted.tables)
        return [name for name in others if name in moved or needs(definitions[name]) & moved]

    def _ddl(self) -> list[Ddl]:
        former, interim, again = self.renames.former_names, self.renames.interim, self._made_again
        tables = {old: new for old, new in self._new_names.items() if new in self.wanted.tables}
        databases = {new.database for new in former} - {name.database for name in interim.definitions}
        return [
            *(Ddl(Name(each, ""), f"CREATE DATABASE IF NOT EXISTS {quote(each)}") for each in sorted(databases)),
            *(drop(interim.definitions[former.get(name, name)]) for name in reversed(again)),
            *_moves(tables),
            *(Ddl(name, self.wanted.definitions[name].sql) for name in again),
            *_dead_letter_updates(self.target.places.dead_letter_log, tables),
        ]

    def _refuse_inexact(self) -> None:
        target, wanted, old_names = self.target, self.wanted, self._new_names.keys()
        deployed, managed, first = target.deployed(), target.journal.managed.all(), min(old_names)
        again = [wanted.definitions[name] for name in self._made_again]
        fed = {
            *self.renames.former_names,
            *(wanted.views[each.name].source for each in again if each.name in wanted.views),
        }
        causes = [
            *(["it is replicated, or on a cluster"] if target.spans_nodes(old_names) else []),
            *(["it is the hidden table of a view"] if deployed.inner_tables.keys() & old_names else []),
            *(
                f"other writers reach {name}"
                for name in wanted.below(target.written_by_others(self.settings))
                if name in fed
            ),
            *(f"{declared_name(n)} is paused" for n, each in target.paused_views().items() if needs(each) & old_names),
            *(
                f"{name}, which Rollhouse does not manage, names it"
                for name, each in deployed.definitions.items()
                if name not in managed and name not in wanted.definitions and needs(each) & old_names
            ),
            *(f"{each.name} would lose its rows" for each in again if each.appends and not each.destination),
        ]
        if causes:
            raise ChangeRefusedError(f"{first} cannot be renamed, so nothing was changed: {causes[0]}")


def _moves(new_names: Mapping[Name, Name]) -> Iterator[Ddl]:
    left = dict(new_names)
    while left := {old: new for old, new in left.items() if old != new}:
        if free := next((old for old, new in left.items() if new not in left), None):
            yield Ddl(free, f"RENAME TABLE {free.sql} TO {left.pop(free).sql} {UNCHECKED}")
        else:
            old, new = next(iter(left.items()))
            yield Ddl(old, f"EXCHANGE TABLES {old.sql} AND {new.sql} {UNCHECKED}")
            left[old] = left.pop(new)


def _dead_letter_updates(log: Name, new_names: Mapping[Name, Name]) -> Iterator[Ddl]:
    """In two steps, each of which may run twice, even if two tables trade names."""
    olds, news = [str(name) for name in new_names], [str(name) for name in new_names.values()]
    moving = [f"{name} (moving)" for name in olds]
    for before, after in (map(literal, each) for each in ((olds, moving), (moving, news))):
        change = f"source = transform(toString(source), {before}, {after}) WHERE has({before}, source)"
        yield Ddl(log, f"ALTER TABLE {log.sql} UPDATE {change} SETTINGS mutations_sync = 1")
