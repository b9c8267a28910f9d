"""Turning the objects that the files leave into the CREATE statements that are deployed, one for each."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rollhouse.errors import Problem, SettingsError
from rollhouse.model.pipeline import FEEDER_PREFIX
from rollhouse.project import overrides, unique
from rollhouse.project.kafka_tables import Subscription, as_null_table, declared_settings, overridden
from rollhouse.project.migrations import Declared, Migrations, Removal
from rollhouse.project.plugin import GeneratedSource
from rollhouse.project.settings import FILE, Settings
from rollhouse.project.sql_files import GENERATED, Place
from rollhouse.sql.engine import Engine
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.references import first_matching
from rollhouse.sql.statement import Statement


class Orphan(NamedTuple):
    """A view or a dictionary that is left out, since a migration took away an object that it needs."""

    statement: Statement
    needed: Name
    removal: Removal


@dataclass
class SchemaFiles:
    """The objects of the files, as they will run on one node. They have been parsed, and not yet tried."""

    statements: dict[Name, Statement] = field(default_factory=dict)
    places: dict[Name, Place] = field(default_factory=dict)
    subscriptions: dict[Name, Subscription] = field(default_factory=dict)
    written: dict[Name, Statement] = field(default_factory=dict)
    """Each statement as it was written, with its ON CLUSTER and its Replicated engine."""
    orphans: list[Orphan] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def leave_out(self, names: Iterable[Name]) -> list[Name]:
        """Remove the objects and all that need them, and return those that were here."""
        gone = set(names)
        while more := {name for name, each in self.statements.items() if needs(each) & gone} - gone:
            gone |= more
        found = [name for name in self.statements if name in gone]
        for name in found:
            del self.statements[name]
            self.subscriptions.pop(name, None)
        return found


def needs(statement: Statement) -> frozenset[Name]:
    return statement.reads | {statement.destination} if statement.destination else statement.reads


def as_deployed(
    engine: Engine, migrations: Migrations, settings: Settings, generated: Sequence[GeneratedSource]
) -> SchemaFiles:
    """Return what the migrations leave and what the settings declare, in the form for `engine`."""
    found, broken = SchemaFiles(problems=list(migrations.problems)), set(migrations.broken)
    for each in generated:
        add_generated(engine, found, each.statements)
        if each.subscription:
            found.subscriptions[each.table] = each.subscription
    for table in map(settings.name, settings.sources):
        if all(each.table != table for each in generated) and (key := settings.source(table).unique):
            add_generated(engine, found, unique.statements(table, key))
    for name, declared in sorted(migrations.objects.items(), key=lambda each: each[1].place.number):
        try:
            statement = _with_implied_tables(migrations.inlined(declared), declared, migrations.objects)
            _declare(engine, found, declared.place, statement, settings)
        except ValueError as error:
            found.problems.append(declared.place.problem(str(error)))
            broken |= {name} - found.statements.keys()
    found.leave_out(broken)
    _leave_out_orphans(found, migrations)
    if not engine.supports("Distributed"):
        _bypass_fronts(found)
    _guard_final_views(found)
    for name in (name for name, source in found.subscriptions.items() if source.is_for_engine):
        _keep_broken_messages(found, name, settings)
    return found


def add_generated(engine: Engine, found: SchemaFiles, texts: Iterable[str]) -> None:
    """Add CREATE statements that come from the settings."""
    for statement in (Statement.parse(engine.parser, text, "") for text in texts):
        if statement.name in found.statements:
            raise SettingsError(f"{FILE}: two entries declare {statement.name}")
        found.statements[statement.name], found.places[statement.name] = statement, GENERATED


def _with_implied_tables(statement: Statement, declared: Declared, objects: Mapping[Name, Declared]) -> Statement:
    """Name the table that a dictionary loads, or whose columns a table takes, where the statement only implies it."""
    if statement.kind is Kind.DICTIONARY:
        # ClickHouse looks in the dictionary's own database. If the table is not there, it is in the current one.
        own = {name for name in statement.reads if name.database == statement.name.database and name not in objects}
        other = {name: each for name in own if (each := Name(declared.database, name.table)) in objects}
        return statement.renamed(lambda name: other.get(name, name)) if other else statement
    if statement.kind is not Kind.TABLE or statement.column_names or statement.infers_columns:
        return statement
    shown = statement.local_table or statement.table_behind
    if not shown and statement.engine.lower() == "merge" and len(words := statement.engine_words) == 2:
        shown = first_matching(words[1], (n for n in objects if n != statement.name and n.database == words[0]))
    return statement.as_copy_of(shown) if shown in objects and shown else statement


def _declare(engine: Engine, found: SchemaFiles, place: Place, statement: Statement, settings: Settings) -> None:
    name, is_kafka = statement.name, statement.engine.lower() == "kafka"
    if first := found.places.get(name):
        raise ValueError(f"{name} is declared twice; the first is at {first.file}:{first.line}")
    deployed = own = statement.for_one_node() if engine.is_configured else statement.for_one_node().unconfigured()
    declared = [deployed.without_column_list() if deployed.is_starred else deployed]
    if is_kafka:
        declared = [as_null_table(deployed)]
    elif deployed.kind is Kind.VIEW and deployed.destination is None:
        declared = [*deployed.split_off_table(Name(name.database, FEEDER_PREFIX + name.table))]
    elif (local := deployed.local_table) and not engine.supports("Distributed"):
        declared = [deployed.with_engine(f"Merge({literal(local.database)}, {literal(f'^{re.escape(local.table)}$')})")]
    found.written[name] = as_null_table(statement) if is_kafka else statement
    for each in declared:
        found.statements[each.name], found.places[each.name] = each, place
    if is_kafka:
        is_for_engine = engine.supports("Kafka") and settings.source(name).reader == "engine"
        written = declared_settings(own)
        own = overridden(own, overrides.kafka_overrides(settings, name, written))
        subscription = Subscription.for_engine(own) if is_for_engine else Subscription.of(own)
        found.subscriptions[name] = replace(subscription, notes=overrides.notes_on_rivals(settings, name, written))


def _leave_out_orphans(found: SchemaFiles, migrations: Migrations) -> None:
    """ClickHouse keeps a view whose table is dropped or renamed, and knows that table only by its name."""
    gone = {name: removal for name, removal in migrations.removed.items() if name not in migrations.objects}
    causes: dict[Name, tuple[Name, Removal]] = {}
    while orphans := [
        Orphan(each, *causes.get(needed, (needed, gone[needed])))
        for name, each in found.statements.items()
        if each.kind is not Kind.TABLE and found.places[name] is not GENERATED
        for needed in sorted(needs(each) & gone.keys())[:1]
    ]:
        found.orphans += orphans
        for each in orphans:
            gone[each.statement.name], causes[each.statement.name] = each.removal, (each.needed, each.removal)
            del found.statements[each.statement.name]


def _bypass_fronts(found: SchemaFiles) -> None:
    """Point each view that reads or writes a Distributed or a Buffer table at the table behind it."""
    fronts = (name for name, each in found.written.items() if each.engine.lower() in ("distributed", "buffer"))
    behind = {name: found.statements[name].table_behind for name in fronts if name in found.statements}

    def stored(name: Name) -> Name:
        for _ in behind:
            name = each if (each := behind.get(name)) and each in found.statements else name
        return name

    for name, view in found.statements.items():
        if view.kind is Kind.VIEW and view.destination and needs(view) & behind.keys():
            source = view.select(lambda _: {}).source
            found.statements[name] = view.view_copy(
                name, stored(view.destination), {source: stored(source)} if source else {}
            )


def _guard_final_views(found: SchemaFiles) -> None:
    plain = {name: each for name, each in found.statements.items() if each.kind is Kind.PLAIN_VIEW}
    views = {name: each for name, each in found.statements.items() if each.kind is Kind.VIEW}
    found.statements |= {name: each.as_deployed(plain.get) for name, each in views.items()}


def _keep_broken_messages(found: SchemaFiles, name: Name, settings: Settings) -> None:
    """Let the engine's reader pass on messages that it cannot parse, so that they become dead letters.

    The engine hands such a message to every view as an empty row, so each gets a filter that leaves it out.
    """
    source = found.subscriptions[name]
    assert source.engine_table
    if settings.source(name).unique:
        raise SettingsError(f"{FILE}: sources.{name.table}: `unique` needs Rollhouse's own reader")
    if settings.source(name).dead_letters:
        found.subscriptions[name] = replace(
            source, engine_table=source.engine_table.with_settings({"kafka_handle_error_mode": "stream"})
        )
        for view, each in found.statements.items():
            if each.kind is Kind.VIEW and name in each.reads:
                found.statements[view] = each.filtered(name, "_error = ''")
