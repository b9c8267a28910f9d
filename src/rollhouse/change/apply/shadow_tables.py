"""Create and remove the tables and views that exist only during a rebuild, all in one database of their own.

A rebuild holds intake twice, briefly, and counts each event once:

1. At the first fence, every table that a fill reads gets a snapshot. Copies of the new views start to write what
   arrives from then on into an arrivals table.
2. While events flow, each shadow table is filled from the snapshots.
3. At the second fence, the arrivals join the shadow table, after its older rows, and it is swapped with the live one.

A view with FINAL needs the earlier rows of its source. If that is rebuilt too, the view runs only at the second fence.
"""

from collections.abc import Iterator
from dataclasses import replace

from rollhouse.change.plan.change import Change
from rollhouse.change.plan.fills import CarriedRows, Fill
from rollhouse.model.pipeline import Table, View
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import Ref
from rollhouse.sql.places import Places
from rollhouse.sql.quoting import Name, literal, quote
from rollhouse.sql.statement import Statement
from rollhouse.state.journal import Journal
from rollhouse.targets.stage import Stage
from rollhouse.targets.target import Target
from rollhouse.verify.parts import snapshot
from rollhouse.verify.view_chains import chain_query

_MERGES_OFF = {"max_bytes_to_merge_at_max_space_in_pool": 0, "max_number_of_merges_with_ttl_in_pool": 0}


def tear_down(engine: Engine, journal: Journal) -> None:
    """Drop all that a change has built, and the dead letters that a replay has made. The caller holds the fence."""
    journal.commit(journal.without_change())
    for view in view_names(engine):  # First, so that a kill cannot leave one without its table.
        engine.execute(f"DROP TABLE IF EXISTS {view.sql} SYNC")
    replayed = f"startsWith(source, '{engine.places.change}.')"
    if engine.value(f"SELECT count() FROM {engine.places.dead_letter_log.sql} WHERE {replayed}"):
        engine.execute(
            f"ALTER TABLE {engine.places.dead_letter_log.sql} DELETE WHERE {replayed} SETTINGS mutations_sync = 1"
        )
    engine.execute(f"DROP DATABASE IF EXISTS {engine.places.change} SYNC")


def create_tables(engine: Engine, change: Change) -> None:
    """Create the shadow and arrivals tables. No event reaches them yet, so this needs no fence."""
    engine.execute(f"CREATE DATABASE {change.places.change}")
    for name, fill in change.fills.items():
        engine.execute(fill.table.definition.named(change.places.arrivals(name)).sql)
        if fill.table.has_parts:
            engine.execute(shadow_definition(change, fill.table).named(change.places.shadow(name)).sql)
    for name in _altered_sources(change):
        engine.execute(
            change.differences.new.tables[name].definition.as_null_table().named(change.places.arrivals(name)).sql
        )


def shadow_definition(change: Change, table: Table) -> Statement:
    """Return the definition that a new table has until `allow_merges` is called.

    Any merge applies the TTL, which would delete rows before the new tables below it have been filled from them.
    """
    return table.definition.with_settings(_MERGES_OFF) if _must_not_expire(change, table) else table.definition


def allow_merges(target: Target, change: Change, table: Table) -> None:
    """Give a new table the merge settings that were declared for it. Doing so twice does no harm."""
    if _must_not_expire(change, table):
        alter = f"ALTER TABLE {change.places.shadow(table.name).sql} {target.on_all_nodes()}"
        declared = table.definition.settings
        for name in _MERGES_OFF:
            if name in declared:
                target.engine.execute(f"{alter} MODIFY SETTING {name} = {literal(declared[name])}")
            else:
                target.engine.execute(f"{alter} RESET SETTING {name}")


def _must_not_expire(change: Change, table: Table) -> bool:
    read = (chain.table.name for fill in change.fills.values() for chain in fill.chains if chain.is_shadow)
    return table.name in read and bool(table.ttl_rules or any(column.ttl for column in table.stored))


def start_capturing(engine: Engine, change: Change) -> None:
    """Take the snapshots, and create the views that collect arrivals. The caller holds the fence."""
    old = change.differences.old
    read = {chain.table.name for fill in change.fills.values() for chain in fill.chains if not chain.is_shadow}
    for name in read | {name for name, fill in change.fills.items() if fill.carried}:
        snapshot(engine, old.tables[name], change.places.snapshot(name), old.storage_table(name))
    for sql in _views(engine, change):
        engine.execute(sql)


def stage_arrivals(stage: Stage, change: Change) -> None:
    """Stage the arrivals for their shadow tables, from the sources down. The caller holds the fence."""
    views = [view for fill in change.fills.values() for view in fill.views if view.is_final]
    for name in (name for name, fill in change.fills.items() if fill.table.has_parts):
        stage.take_parts(change.places.shadow(name), change.places.arrivals(name))
        stage.take_staged_parts(change.places.shadow(name), change.places.arrivals(name))
        waiting = [
            replace(view, destination=change.places.arrivals(view.destination)) for view in views if view.source == name
        ]
        stage.follow(change.places.shadow(name), waiting)


def view_names(engine: Engine) -> list[Name]:
    query = f"SELECT name FROM system.tables WHERE database = '{engine.places.change}' AND engine = 'MaterializedView'"
    return [Name(engine.places.change, name) for (name,) in engine.rows(query)]


def copies_materialized(change: Change) -> bool:
    """Tell whether a view that collects arrivals may have to fill a MATERIALIZED column."""
    copied = _altered_sources(change) | {name for name, fill in change.fills.items() if fill.is_copy and fill.carried}
    return any(each.kind == "MATERIALIZED" for name in copied for each in change.differences.new.tables[name].stored)


def _altered_sources(change: Change) -> set[Name]:
    """Return the sources that the swap will alter. Until then, the new views read a Null table of the new shape."""
    sources = {view.source for fill in change.fills.values() for view in fill.views}
    return sources & change.differences.changed - change.fills.keys()


def _views(engine: Engine, change: Change) -> Iterator[str]:
    """Yield the CREATE statement of each view that writes to an arrivals table."""
    diff, altered = change.differences, _altered_sources(change)
    for name in altered:
        new, old = diff.new.tables[name].columns, diff.old.tables[name].columns
        old_names = diff.old_names(name).items()
        carried = CarriedRows(
            diff.old.tables[name], {a: Ref(b) for a, b in old_names if new[a].stored and old[b].stored}
        )
        yield _copying_view(change.places, name, carried.values(diff.new.tables[name]), "1")
    for name, fill in change.fills.items():
        if fill.is_copy and fill.carried:
            yield _copying_view(change.places, name, fill.carried.values(fill.table), _where_with_type_checks(fill))
        for view in fill.views:
            copy, is_changing = (
                Name(change.places.change, f"view {view.name}"),
                view.source in {*altered, *change.fills},
            )
            if not (view.is_final and is_changing):
                stand_ins = {view.source: change.places.arrivals(view.source)} if is_changing else {}
                yield view.definition.view_copy(copy, change.places.arrivals(name), stand_ins).sql
            elif view.source in altered:
                yield _over_old_columns(engine, change, fill, view, copy).sql


def _over_old_columns(engine: Engine, change: Change, fill: Fill, view: View, name: Name) -> Statement:
    """Return a copy of a view with FINAL that reads the live source, and gives its rows the shape that it will have."""
    chain = next(each for each in fill.chains if each.views == (view,))
    query = chain_query(change.differences.new, chain, f"{view.source.sql} FINAL")
    text = f"CREATE MATERIALIZED VIEW {name.sql} TO {change.places.arrivals(fill.table.name).sql} AS {query}"
    return Statement.parse(engine.parser, text, view.name.database).as_deployed()


def _where_with_type_checks(fill: Fill) -> str:
    """Return a copy's WHERE. It makes a dead letter of an event that the new types cannot hold, as the change will."""
    assert fill.carried
    checks = fill.carried.lossy_values(fill.table).values()
    guards = (
        f"NOT throwIf({check}, 'the value does not fit the type that its column is changing to')" for check in checks
    )
    return " AND ".join([fill.carried.old_where, *guards])


def _copying_view(places: Places, table: Name, columns: dict[str, str], where: str) -> str:
    """Return a view that copies each row which is inserted into `table` to its arrivals table, in the new shape."""
    values = ", ".join(f"{sql} AS __{n}" for n, sql in enumerate(columns.values()))
    named = ", ".join(f"__{n} AS {quote(name)}" for n, name in enumerate(columns))
    return (
        f"CREATE MATERIALIZED VIEW {Name(places.change, f'mirror {table}').sql} TO {places.arrivals(table).sql} "
        f"AS SELECT {named} FROM (SELECT {values} FROM {table.sql} WHERE {where})"
    )
