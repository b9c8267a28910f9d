"""Stop and start the Kafka tables that a server reads by itself, around a change.

While anything is changed, a Null table stands in the Kafka table's place, and the messages wait in the topic. The Kafka
table is created last, when all of its views are there, so that none of them misses a message.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace

from rollhouse.change.plan.planner import plan_change
from rollhouse.change.plan.renames import Renames
from rollhouse.errors import ChangeRefusedError, RollhouseError
from rollhouse.ingest.batch import Layout
from rollhouse.ingest.sources.kafka_batches import Checkpoint, offset_marks
from rollhouse.model.pipeline import OWN_PREFIX
from rollhouse.project.catalog import read_as_written
from rollhouse.project.kafka_tables import as_null_table
from rollhouse.project.schema import Schema
from rollhouse.project.settings import Settings
from rollhouse.reports import Plan, Step
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.secrets import HIDDEN, hide_secrets
from rollhouse.sql.statement import Statement
from rollhouse.state.journal import Journal
from rollhouse.state.records import Mark
from rollhouse.targets.ddl import Ddl
from rollhouse.targets.target import Target


def with_steps(target: Target, settings: Settings, schema: Schema, plan: Plan) -> Plan:
    """Return `plan` with the steps that stop and start Kafka tables."""
    return replace(
        plan, steps=(*plan.steps, *_steps(target, settings.database, _wanted(schema), _running(target, schema)))
    )


@contextmanager
def stopped(target: Target, settings: Settings, schema: Schema, renames: Renames) -> Iterator[list[Step]]:
    """Stop the Kafka tables while the caller applies `schema`, then start those that it declares. Yield their steps.

    If the change is refused, the tables that were running go on as they were.
    """
    wanted, running = _wanted(schema), _running(target, schema)
    steps = _steps(target, settings.database, wanted, running)
    if not (steps or (running and plan_change(target, renames.settings, renames.interim).steps)):
        yield []
        return
    if target.spans_nodes():
        raise ChangeRefusedError("the engine's own reader needs a target without `cluster`")
    starting = [ddl for each in wanted.values() for ddl in _start(target, each)]
    target.refuse_hidden_secrets(starting)
    target.commit([], [ddl for each in running.values() for ddl in _stop(each)])
    try:
        yield steps
    except ChangeRefusedError:
        with suppress(RollhouseError):
            before = (wanted.get(name, each) if HIDDEN in each.sql else each for name, each in running.items())
            target.commit([], [ddl for each in before if HIDDEN not in each.sql for ddl in _start(target, each)])
        raise
    target.commit([mark for name in wanted for mark in _hand_over_marks(target.journal, name)], starting)


def idle(target: Target, schema: Schema) -> list[Name]:
    """Return the tables that the engine should read from Kafka, and does not."""
    wanted = _wanted(schema)
    return sorted(wanted.keys() - _running(target, schema).keys()) if wanted else []


def _hand_over_marks(journal: Journal, table: Name) -> list[Mark]:
    """Return the marks that forget a table's offsets: only the consumer group will know them, so it has no replay."""
    offsets = dict.fromkeys(Checkpoint.stored(journal, table).next)
    return [*offset_marks(journal.offsets, table, offsets), journal.written_directly.add(table)]


def _wanted(schema: Schema) -> dict[Name, Statement]:
    return {name: source.engine_table for name, source in schema.subscriptions.items() if source.engine_table}


def _running(target: Target, schema: Schema) -> dict[Name, Statement]:
    if not target.engine.supports("Kafka"):
        return {}
    ours = {*target.journal.managed.all(), *schema.subscriptions}
    found = read_as_written(target.engine, {name.database for name in ours}, with_secrets=True) if ours else {}
    return {name: each for name, each in found.items() if each.engine == "Kafka" and name in ours}


def _steps(target: Target, database: str, wanted: dict[Name, Statement], running: dict[Name, Statement]) -> list[Step]:
    def step(action: str, name: Name, reason: str, statements: list[Ddl]) -> Step:
        sql = tuple(hide_secrets(ddl.sql) for ddl in statements)
        return Step(action=action, name=name.short(database), reason=reason, sql=sql)

    stopping = [name for name in running if name not in wanted]
    starting = [n for n in wanted if n not in running or _reader_settings(running[n]) != _reader_settings(wanted[n])]
    return [
        *(step("stop", name, "the engine no longer reads it", _stop(running[name])) for name in stopping),
        *(
            step("start", n, "the engine reads it from Kafka, at least once", _start(target, wanted[n]))
            for n in starting
        ),
    ]


def _reader_settings(table: Statement) -> object:
    """Return what is compared to tell whether a Kafka table changed. The server hides passwords, so they are not."""
    return table.engine_words, {name: value for name, value in table.settings.items() if "password" not in name}


def _dead_letter_view(table: Name) -> Name:
    return Name(table.database, f"{OWN_PREFIX}broken_{table.table}")


def _stop(table: Statement) -> list[Ddl]:
    name = table.name
    return [
        Ddl(name, f"DROP TABLE IF EXISTS {name.sql} SYNC"),
        Ddl(name, as_null_table(table).sql),
        Ddl(_dead_letter_view(name), f"DROP TABLE IF EXISTS {_dead_letter_view(name).sql} SYNC"),
    ]


def _start(target: Target, table: Statement) -> list[Ddl]:
    """Return the DDL that creates a Kafka table, after a view that keeps unparsable messages as dead letters."""
    name, statements = table.name, []
    if table.settings.get("kafka_handle_error_mode") == "stream":
        is_json = str(table.settings.get("kafka_format", "")).lower() == "jsoneachrow"
        layout = literal(json.dumps(asdict(Layout())) if is_json else "")
        sql = (
            f"CREATE MATERIALIZED VIEW {_dead_letter_view(name).sql} TO {target.places.dead_letter_log.sql} AS SELECT "
            "toUInt64(toUnixTimestamp64Micro(now64(6))) + rowNumberInAllBlocks() AS id, "
            f"{literal(str(name))} AS source, "
            "concat(_topic, '[', toString(_partition), ']@', toString(_offset)) AS origin, "
            "'the engine cannot parse the message' AS cause, concat(cause, ': ', left(_error, 500)) AS reason, "
            f"_raw_message AS payload, {layout} AS layout FROM {name.sql} WHERE _error != ''"
        )
        statements.append(Ddl(_dead_letter_view(name), sql))
    return [*statements, Ddl(name, f"DROP TABLE IF EXISTS {name.sql} SYNC"), Ddl(name, table.sql)]
