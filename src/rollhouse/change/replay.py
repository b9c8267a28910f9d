"""Rebuilding what a Kafka source feeds from its log, while the live reader goes on."""

import uuid

from rollhouse.change import apply
from rollhouse.change.plan import WORKSHOP, Change, deployed, filled_name, plan_change
from rollhouse.errors import ChangeRefusedError
from rollhouse.ingest import dead_letters, kafka_log
from rollhouse.ingest.letters import LOG
from rollhouse.ingest.script import Ddl
from rollhouse.ingest.writer import Writer
from rollhouse.project.pipeline import Pipeline
from rollhouse.project.topics import KafkaSource
from rollhouse.reports import Plan, Progress
from rollhouse.sql.text import Name, literal


def replay(writer: Writer, wanted: Pipeline, source: KafkaSource, progress: Progress) -> Plan:
    """A replay that was interrupted starts over."""
    if plan_change(writer, wanted).steps or writer.journal.all("paused view"):
        raise ChangeRefusedError("the warehouse differs from the files, or a view is paused; apply or resume first")
    below = wanted.below([source.table])
    _refuse_other_rows(writer, source.table, below)
    change = plan_change(writer, wanted, dict.fromkeys(below[1:], f"{source.table} is replayed"), is_replay=True)
    change.fingerprint = uuid.uuid4().hex
    if not change.fills:
        raise ChangeRefusedError(f"no view reads {source.table}, so there is nothing to rebuild")
    entry, read = filled_name(source.table), kafka_log.Read()
    label = literal(str(source.table))

    def at_first_fence() -> None:
        nonlocal read
        read = kafka_log.Read.stored(writer.journal, source.table)
        # The replay makes the dead letters of these events anew, so they take the place of the old ones.
        newest = writer.engine.value(f"SELECT max(id) FROM {LOG.sql}")
        for command in (
            f"DELETE WHERE source = {label} AND id <= {newest}",
            f"UPDATE source = {label} WHERE source = {literal(str(entry))}",
        ):
            change.swap.append(Ddl(LOG, f"ALTER TABLE {LOG.sql} {command} SETTINGS mutations_sync = 1"))

    def fill_all() -> None:
        _connect_new_tables(writer, change, source.table, below)
        writer.stand_ins[entry] = source.table
        kafka_log.read_again(writer, source, read, entry, progress)

    with dead_letters.changing:
        try:
            apply.make(writer, change, fill_all, allow_drop=True, at_first_fence=at_first_fence)
        finally:
            writer.stand_ins.pop(entry, None)
            if not writer.journal.get("script", "statements"):
                apply.abandon(writer)
    return change.plan


def _refuse_other_rows(writer: Writer, source: Name, below: list[Name]) -> None:
    pipeline, direct = deployed(writer), writer.journal.all("written directly")
    for name in below:
        others = [view.name for view in pipeline.views_into(name) if view.source not in below]
        if others or str(name) in direct:
            origin = others[0] if others else "a file, HTTP or an INSERT"
            raise ChangeRefusedError(f"{name} also has rows from {origin}, which the log of {source} does not hold")


def _connect_new_tables(writer: Writer, change: Change, source: Name, below: list[Name]) -> None:
    pipeline = change.differences.new
    with writer.fence(changes_schema=True):
        for name in below:
            if pipeline.tables[name].is_null:
                writer.engine.execute(pipeline.tables[name].definition.named(filled_name(name)).sql)
        for view in (view for name in below for view in pipeline.views_from(name)):
            name, stand_ins = Name(WORKSHOP, f"replay {view.name}"), {view.source: filled_name(view.source)}
            writer.engine.execute(view.definition.view_copy(name, filled_name(view.destination), stand_ins).sql)
