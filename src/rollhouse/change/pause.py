"""Pause and resume a source or a view.

A paused view is dropped, and the journal keeps its SQL. The rows that it would have seen wait in a buffer table. To
resume, it is run over the buffer and created again, in one commit. A view with FINAL has no buffer, for its source
keeps all that it needs: `repair.resume` rebuilds its destination.
"""

from contextlib import closing

from rollhouse.errors import ChangeRefusedError, EngineError, InputError
from rollhouse.model.pipeline import FEEDER_PREFIX, View
from rollhouse.project.catalog import build_pipeline
from rollhouse.project.settings import Settings
from rollhouse.sql.faults import is_transient
from rollhouse.sql.places import Places
from rollhouse.sql.quoting import Name, literal, quote, quote_all
from rollhouse.sql.statement import Statement
from rollhouse.targets.ddl import Ddl
from rollhouse.targets.target import Target
from rollhouse.verify.view_chains import ViewChain, chain_query, stored_chains


def drop_buffer(places: Places, view: Name) -> list[Ddl]:
    """Return the DDL that drops a paused view's buffer, and the view that fills it."""
    return [
        Ddl(name, f"DROP TABLE IF EXISTS {name.sql} SYNC")
        for name in (_buffering_view(places, view), buffer_of(places, view))
    ]


def deployed_name(target: Target, name: Name) -> Name:
    """Return `name`, or for a view without TO that of the view which fills its table."""
    feeder = Name(name.database, FEEDER_PREFIX + name.table)
    return feeder if feeder in target.deployed().views else name


def switch(target: Target, settings: Settings, name: Name, *, on: bool) -> None:
    """Resume or pause a view or a source. If it is in that state already, nothing happens."""
    pipeline, paused = target.pipeline.without_internal(), target.paused_views()
    name = deployed_name(target, name)
    if name in paused:
        if on:
            _resume_view(target, paused[name])
    elif name in pipeline.views:
        if not target.journal.managed.has(name):
            raise InputError(f"{name} was not made by Rollhouse, which leaves it alone")
        if on:
            return
        if target.spans_nodes(pipeline.tables):
            raise ChangeRefusedError("a view cannot be paused on a cluster; pause its source")
        if pipeline.views[name].source in pipeline.below(target.written_by_others(settings)):
            raise ChangeRefusedError(f"others write to what {name} reads, so it cannot be switched without a gap")
        view = pipeline.views[name]
        rebuilt = (
            each for each in pipeline.below([view.destination]) if view.is_final and pipeline.tables[each].has_parts
        )
        if lost := [each for each in rebuilt if not stored_chains(pipeline, each)]:
            raise ChangeRefusedError(f"{name} could not be resumed, as {lost[0]} cannot be rebuilt; pause its source")
        _pause_view(target, view)
    else:
        with target.between_batches():
            target.journal.commit([target.journal.paused_sources.set(pipeline.table(name).name, None if on else True)])


def _pause_view(target: Target, view: View) -> None:
    target.refuse_hidden_secrets([Ddl(view.name, view.definition.sql)])
    source, buffer, feeder = (
        target.pipeline.table(view.source),
        buffer_of(target.places, view.name),
        _buffering_view(target.places, view.name),
    )
    read = source.inputs(view.select.columns)
    columns = [column for column in source.stored if column.name in read] or source.stored[:1]
    structure = ", ".join(f"{quote(column.name)} {column.type.sql}" for column in columns)
    names = quote_all(column.name for column in columns)
    ddl = [
        Ddl(Name(buffer.database, ""), f"CREATE DATABASE IF NOT EXISTS {buffer.database}"),
        Ddl(buffer, f"CREATE TABLE {buffer.sql} ({structure}) ENGINE = MergeTree ORDER BY tuple()"),
        Ddl(feeder, f"CREATE MATERIALIZED VIEW {feeder.sql} TO {buffer.sql} AS SELECT {names} FROM {source.name.sql}"),
        Ddl(view.name, f"DROP TABLE {view.name.sql} SYNC"),
    ]
    target.commit([target.journal.paused_views.set(view.name, view.definition.sql)], ddl[-1:] if view.is_final else ddl)


def _resume_view(target: Target, definition: Statement) -> None:
    """Run a view over its buffer while intake goes on, and at the fence over only the parts that arrived meanwhile."""
    engine, pipeline, buffer = target.engine, target.pipeline, buffer_of(target.places, definition.name)
    view = build_pipeline({**pipeline.definitions, definition.name: definition}, pipeline.destinations).views[
        definition.name
    ]
    table = pipeline.tables[buffer]
    chain = ViewChain(table, {name: name for name in table.columns}, (view,))
    columns, staged = quote_all(view.select.outputs), set[str]()

    def stage_new_parts() -> None:
        where = f"active AND database = '{buffer.database}' AND table = {literal(buffer.table)}"
        for (part,) in engine.rows(f"SELECT name FROM system.parts WHERE {where} ORDER BY min_block_number"):
            if part not in staged:
                rows = f"(SELECT * FROM {buffer.sql} WHERE _part = {literal(part)})"
                query = chain_query(pipeline, chain, rows)
                stage.insert(view.destination, columns, f"SELECT {columns} FROM ({query}) SETTINGS max_threads = 1")
                staged.add(part)

    # A merge would give rows that are staged already the name of a new part.
    engine.execute(f"SYSTEM STOP MERGES {buffer.sql}")
    try:
        with closing(target.new_stage()) as stage:
            while engine.value(f"SELECT count() FROM system.merges WHERE table = {literal(buffer.table)}"):
                engine.execute("SELECT sleep(0.05)")
            stage_new_parts()
            with target.between_batches(changes_schema=True):
                stage_new_parts()
                ddl = [*drop_buffer(target.places, view.name), Ddl(view.name, definition.sql)]
                target.commit([target.journal.paused_views.remove(view.name)], ddl, stage)
    except EngineError as error:
        if is_transient(error):
            raise
        raise ChangeRefusedError(
            f"{view.name} cannot catch up, and stays paused; fix it and `apply`: {error}"
        ) from None
    finally:
        if buffer in target.pipeline.tables:
            engine.execute(f"SYSTEM START MERGES {buffer.sql}")


def buffer_of(places: Places, view: Name) -> Name:
    """Return the table in which rows wait for a paused view."""
    return Name(places.paused, f"rows for {view}")


def _buffering_view(places: Places, view: Name) -> Name:
    return Name(places.paused, f"view for {view}")
