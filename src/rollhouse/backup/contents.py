"""Decide which objects and rows a backup holds, and say what it leaves out."""

from dataclasses import dataclass

from rollhouse.backup.manifest import Rows
from rollhouse.backup.relocation import STAND_IN, Relocation
from rollhouse.change import pause
from rollhouse.errors import ChangeRefusedError
from rollhouse.model.pipeline import Table
from rollhouse.project.files import needs
from rollhouse.project.settings import Settings
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name
from rollhouse.sql.statement import Statement
from rollhouse.targets.target import Target

_WITHOUT_PARTS = ("Memory", "Log", "TinyLog", "StripeLog", "Join", "EmbeddedRocksDB")
"""The other table engines that keep rows in the warehouse, and give them back."""


def holds_rows(table: Table) -> bool:
    return table.has_parts or table.engine in _WITHOUT_PARTS


@dataclass(frozen=True)
class Contents:
    definitions: dict[Name, Statement]
    paused: set[Name]
    tables: dict[Table, Rows]
    """Each table whose rows are copied, with its entry in the manifest, which has no parts yet."""
    notes: list[str]

    @classmethod
    def of(cls, target: Target, settings: Settings) -> "Contents":
        """Raises ChangeRefusedError if a backup would not be whole."""
        _refuse_unless_whole(target)
        deployed, live, paused = target.deployed(), target.pipeline.tables, set(target.paused_views())
        names, moved = _chosen(target), Relocation(settings.database, STAND_IN)
        kept = (deployed.tables[name] for name in sorted(names & deployed.tables.keys()))
        entries = [("table", moved(table.name), table) for table in kept if holds_rows(table)]
        entries.append(("dead letters", Name("", ""), live[target.places.dead_letter_log]))
        buffers = {view: pause.buffer_of(target.places, view) for view in sorted(paused)}
        entries += [("paused view", moved(view), live[name]) for view, name in buffers.items() if name in live]
        tables = {
            table: Rows.model_validate(
                {"of": of, "name": name, "columns": [(each.name, each.type.sql) for each in table.stored]}
            )
            for of, name, table in entries
        }
        definitions = {name: deployed.definitions[name] for name in sorted(names)}
        return cls(definitions, paused, tables, _notes(target, settings, names))


def _refuse_unless_whole(target: Target) -> None:
    journal, managed = target.journal, target.managed()
    if journal.without_change() or journal.pending_mutations.all() or journal.replaying.all():
        raise ChangeRefusedError(
            "a change was interrupted; run its command again, or `rollhouse apply`, and then the backup"
        )
    for name, table in managed.tables.items():
        is_local = target.shards and table.has_parts and name not in target.pipeline.sharded
        if is_local or table.definition.local_table in managed.tables:
            raise ChangeRefusedError(
                f"{name} is in a project that is written for a cluster, and a backup would hold the rows of only one "
                "shard; use ClickHouse's BACKUP ... ON CLUSTER"
            )


def _chosen(target: Target) -> set[Name]:
    """Return the managed objects. Where nobody else has tables, add the other ones with rows, and what all need."""
    deployed = target.deployed()
    names = set(target.managed().definitions)
    if not target.is_shared:
        own = {name for name, each in deployed.definitions.items() if not _has_hidden_rows(each)}
        names |= {name for name, table in deployed.tables.items() if name in own and holds_rows(table)}
        while more := {other for name in names for other in needs(deployed.definitions[name])} & own - names:
            names |= more
    return names


def _has_hidden_rows(definition: Statement) -> bool:
    is_view = definition.kind in (Kind.VIEW, Kind.REFRESHABLE)
    return definition.name.table.startswith(".inner") or (is_view and not definition.destination)


def _notes(target: Target, settings: Settings, names: set[Name]) -> list[str]:
    deployed, databases, notes = target.deployed(), {name.database for name in names}, []
    for name, definition in deployed.definitions.items():
        table, short = deployed.tables.get(name), name.short(settings.database)
        if name not in names:
            if (name.database in databases or not target.is_shared) and not name.table.startswith(".inner"):
                notes.append(f"{short} is not in the backup, for Rollhouse does not manage it")
        elif table and not (holds_rows(table) or table.is_null):
            notes.append(f"{short} has the engine {table.engine}, so the backup has its definition and not its rows")
        elif _has_hidden_rows(definition):
            notes.append(f"{short} has no TO table, so the backup has its definition and not its rows")
    for name in sorted(target.written_by_others(settings) & names):
        notes.append(
            f"others write to {name.short(settings.database)} and were not paused, so the tables below it are stale "
            "after a restore"
        )
    return notes
