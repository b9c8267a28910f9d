"""Rebuilding the tables that a source feeds, by reading its log again."""

import uuid
from collections.abc import Iterable

from rollhouse.change.apply import applier
from rollhouse.change.plan.change import Change
from rollhouse.change.plan.planner import plan_change
from rollhouse.errors import ChangeRefusedError, InputError
from rollhouse.ingest.plugin import IngestPlugin
from rollhouse.ingest.sources.source import Log, Source
from rollhouse.ingest.writer import Writer
from rollhouse.project.schema import Schema
from rollhouse.project.settings import Settings
from rollhouse.reports import Plan, Progress
from rollhouse.sql.quoting import Name, literal
from rollhouse.targets import database_engines
from rollhouse.targets.ddl import Ddl
from rollhouse.targets.target import Target
from rollhouse.verify.stale import stale_tables


def log_of(
    target: Target,
    settings: Settings,
    sources: Iterable[Source],
    plugin: IngestPlugin,
    table: Name,
    *,
    allow_drop: bool,
) -> Log:
    """Return what a replay of `table` reads, or raise if it cannot be replayed."""
    if target.spans_nodes(target.pipeline.tables):
        raise ChangeRefusedError("a source cannot be replayed on a cluster")
    logs = (each.log(allow_drop=allow_drop) for each in sources if each.table == table)
    if log := plugin.log(settings, table, allow_drop=allow_drop) or next(filter(None, logs), None):
        return log
    raise InputError(f"{table} has no log: it is neither a Kafka table nor an aggregate")


def replay(
    writer: Writer,
    target: Target,
    settings: Settings,
    schema: Schema,
    source: Name,
    log: Log,
    progress: Progress,
    *,
    allow_drop: bool,
) -> Plan:
    """Fill shadow tables from `log`, and swap them in. An interrupted replay starts over.

    Intake goes on meanwhile, unless the source's own table is rebuilt.
    """
    journal = target.journal
    if plan_change(target, settings, schema.pipeline).steps or journal.paused_views.all():
        raise ChangeRefusedError("the warehouse differs from the files, or a view is paused; apply or resume first")
    below = schema.pipeline.below([source])
    rebuilt = below if log.rebuilds_table else below[1:]
    if not allow_drop:
        _refuse_other_rows(target, source, below, below[1:] if log.rebuilds_table else below)
    change = plan_change(
        target, settings, schema.pipeline, dict.fromkeys(rebuilt, f"{source} is replayed"), is_replay=True
    )
    change.marks += map(journal.former_ttls.remove, rebuilt)
    change.marks += journal.without_files(source)
    change.fingerprint = uuid.uuid4().hex
    if not change.fills:
        raise ChangeRefusedError(f"no view reads {source}, so there is nothing to rebuild")
    database_engines.refuse_unsupported(target.engine, change.swap)
    try:
        _rebuild(writer, target, change, source, below, log, progress)
    finally:
        journal.commit([journal.replaying.remove(source)])
    return change.plan


def _rebuild(
    writer: Writer, target: Target, change: Change, source: Name, below: list[Name], log: Log, progress: Progress
) -> None:
    copy, label = target.places.shadow(source), literal(str(source))

    def begin() -> None:
        log.mark_end()
        target.journal.commit([target.journal.replaying.set(source, log.rebuilds_table or None)])
        # The replay makes the dead letters of the log's events anew, so they take the place of the old ones.
        newest = target.engine.value(f"SELECT max(id) FROM {target.places.dead_letter_log.sql}")
        for command in (
            f"DELETE WHERE source = {label} AND id <= {newest} AND ({log.dead_letters})",
            f"UPDATE source = {label} WHERE source = {literal(str(copy))}",
        ):
            change.swap.append(
                Ddl(
                    target.places.dead_letter_log,
                    f"ALTER TABLE {target.places.dead_letter_log.sql} {command} SETTINGS mutations_sync = 1",
                )
            )

    def fill_all() -> None:
        _connect_shadow_tables(target, change, source, below)
        log.read_again(writer, copy, progress)

    with target.dead_letter_lock:
        try:
            applier.fill_and_swap(target, change, fill_all, allow_drop=True, at_first_fence=begin)
        finally:
            if not target.journal.pending_ddl.get():
                applier.abandon(target)


def _refuse_other_rows(target: Target, source: Name, below: list[Name], only_fed: list[Name]) -> None:
    """Refuse if a table in `only_fed` has rows that did not come through `source`'s log, and so would be lost."""
    pipeline, direct = target.deployed(), target.journal.written_directly.all()
    direct |= {name for name, staleness in stale_tables(target.journal, pipeline).items() if staleness.has_own_rows}
    for name in only_fed:
        others = [view.name for view in pipeline.views_into(name) if view.source not in below]
        if others or name in direct:
            origin = others[0] if others else "a file, HTTP, an INSERT or the engine's reader"
            raise ChangeRefusedError(
                f"{name} also has rows from {origin}, which are not in the log of {source}; --allow-drop accepts that"
            )


def _connect_shadow_tables(target: Target, change: Change, source: Name, below: list[Name]) -> None:
    """Copy the Null tables and the views below `source`, so that rows in its copy reach every shadow table."""
    pipeline = change.differences.new
    with target.between_batches(changes_schema=True):
        for name in below:
            if pipeline.tables[name].is_null:
                target.engine.execute(pipeline.tables[name].definition.named(target.places.shadow(name)).sql)
        for view in (view for name in below for view in pipeline.views_from(name)):
            name, stand_ins = (
                Name(target.places.change, f"replay {view.name}"),
                {view.source: target.places.shadow(view.source)},
            )
            target.engine.execute(
                view.definition.view_copy(name, target.places.shadow(view.destination), stand_ins).sql
            )
