"""The server target: one ClickHouse server, which several workers and other clients share."""

import time
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import replace
from typing import TypeVar

from rollhouse.errors import ChangeRefusedError, EngineError, RollhouseError, SettingsError
from rollhouse.model.pipeline import FEEDER_PREFIX, Pipeline
from rollhouse.project.catalog import build_pipeline, read_catalog, read_definitions
from rollhouse.project.kafka_tables import as_null_table
from rollhouse.project.settings import Settings
from rollhouse.retry import retry
from rollhouse.sql.faults import is_transient
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.statement import Statement
from rollhouse.state import dead_letters
from rollhouse.state.records import Mark
from rollhouse.targets.ddl import Ddl
from rollhouse.targets.server.commit import ServerCommitter
from rollhouse.targets.server.engine import REFUSALS, Server
from rollhouse.targets.server.journal import ServerJournal
from rollhouse.targets.server.lease import LeaseLostError
from rollhouse.targets.server.sharding import collapse, local_name
from rollhouse.targets.target import Fence, Target

ATOMIC_POPULATE = (26, 8)
VIEWS_FILL_MATERIALIZED = (25, 8)

_T = TypeVar("_T")
_ATTEMPT_SECONDS = 900
_REPLICATED = ("Replicated", "Shared")
_FOR_DICTIONARIES = ("CREATE DICTIONARY", "DROP DICTIONARY", "dictGet", "SYSTEM RELOAD DICTIONARY")


class ServerTarget(Target):
    is_shared = True

    def __init__(self, engine: Server, journal: ServerJournal, *, fsync: bool) -> None:
        super().__init__(engine, journal, ServerCommitter(engine, journal, fsync=fsync), Fence(journal.exclusive))
        self.change_lock, self.dead_letter_lock = journal.change_lock, journal.dead_letter_lock
        self.has_atomic_populate = engine.version >= ATOMIC_POPULATE
        self.views_fill_materialized = engine.version >= VIEWS_FILL_MATERIALIZED
        self._server = engine
        self._retry_seconds = engine.retry_seconds
        self._schema_version: object = None

    def commit_batch(self, marks: Iterable[Mark], id: str) -> None:
        attempts, now = self.journal.attempts, time.time()
        old = (attempts.remove(other) for other, made in attempts.all().items() if made < now - _ATTEMPT_SECONDS)
        super().commit_batch([*marks, attempts.set(id, now), *old], id)

    def has_committed(self, id: str) -> bool:
        return self.journal.attempts.has(id)

    def retrying(self, work: Callable[[], _T]) -> _T:
        def may_pass(error: RollhouseError) -> bool:
            cause = error.__cause__ or error
            return isinstance(cause, LeaseLostError) or is_transient(cause)

        return retry(work, self._retry_seconds, may_pass)

    def refresh(self) -> None:
        if self._fence.thread_lock.acquire(blocking=False):  # Otherwise the thread that takes the fence does this.
            try:
                self._catch_up()
            finally:
                self._fence.thread_lock.release()

    def check_settings(self, settings: Settings) -> None:
        if "timezone" in settings.model_fields_set:
            super().check_settings(settings)
        if (first := self.journal.database.get()) not in (None, settings.database):
            raise SettingsError(
                f"this server belongs to the project with database = {first!r}; a server takes one project"
            )

    def may_write(self) -> bool:
        """Say no if Rollhouse has never written to the server, so that looking at one leaves nothing behind."""
        return self.journal.exists and not self._server.lacking_privileges()

    def written_by_others(self, settings: Settings, *, with_kafka_engine: bool = True) -> set[Name]:
        return {
            settings.name(text)
            for text, source in settings.sources.items()
            if source.other_writers or (with_kafka_engine and source.reader == "engine")
        }

    def watch_inserts(self, tables: Iterable[Name]) -> None:
        """Put a view on each table. Rollhouse's own batches go through a stage, so only other writers fire it."""
        self.stop_watching_inserts()
        database = self.places.tripwire
        seen = f"{database}.seen"
        self.engine.execute(
            f"CREATE DATABASE {database}; CREATE TABLE {seen} (name String) ENGINE = MergeTree ORDER BY name"
        )
        for name in sorted(tables):
            self.engine.execute(
                f"CREATE MATERIALIZED VIEW {Name(database, str(name)).sql} TO {seen} "
                f"AS SELECT {literal(str(name))} AS name FROM {self.pipeline.storage_table(name).sql} LIMIT 1"
            )

    def foreign_insert(self) -> str | None:
        return next(
            (name for (name,) in self.engine.rows(f"SELECT name FROM {self.places.tripwire}.seen LIMIT 1")), None
        )

    def stop_watching_inserts(self) -> None:
        self.engine.drop_scratch(self.places.tripwire)

    def own_dictionaries(self) -> Set[Name]:
        return self.journal.managed.all()

    def reload_dictionary(self, name: Name) -> None:
        """Reload a dictionary. If the server refuses its login, and that is not from a file, give it this one's."""
        try:
            self._reload(name)
        except EngineError as error:
            if error.kind not in REFUSALS or not self.journal.managed.has(name):
                raise
            definition = read_definitions(self.engine, [name.database]).get(name)
            if not (definition and definition.lacks_login) or self.engine.hides_secret_in(definition.sql):
                raise
            self.engine.execute(self._everywhere(definition.or_replace()).with_login(self.engine.login).sql)
            self._reload(name)

    def _reload(self, name: Name) -> None:
        super().reload_dictionary(name)

    def _everywhere(self, statement: Statement) -> Statement:
        return statement

    def refuse_unless_ready(self, wanted: Pipeline, ddl: Sequence[Ddl]) -> None:
        has_dictionaries = wanted.dictionaries or self.journal.managed.all().intersection(self.pipeline.dictionaries)
        if has_dictionaries and (lacking := self._server.lacking_privileges(_FOR_DICTIONARIES)):
            raise ChangeRefusedError(
                f"for dictionaries on {self._server.name}, the user needs {', '.join(lacking)} on *.*; "
                "nothing was changed"
            )

    def notes_on(self, wanted: Pipeline) -> list[str]:
        if wanted.as_written and not self.spans_nodes():
            return ["the target has no `cluster`, so new tables are not replicated and ON CLUSTER has no effect"]
        return []

    def spans_nodes(self, tables: Iterable[Name] = ()) -> bool:
        return any(table in self.pipeline.replicated for table in tables)

    def parts_table(self, table: Name) -> Name:
        return local_name(table) if table in self.pipeline.sharded else super().parts_table(table)

    def _read_pipeline(self) -> Pipeline:
        """Describe the server's objects as files would: local and Distributed tables as one, and every view with TO."""
        found, inner = read_catalog(self.engine)
        definitions, sharded = collapse(found)
        declared, homes = dict[Name, Statement](), dict[Name, Name]()
        for name, each in definitions.items():
            if each.kind is Kind.VIEW and inner.get(name) in definitions:
                homes[name] = inner[name]
                feeder = each.split_off_table(Name(name.database, FEEDER_PREFIX + name.table), keeps_columns=True)[1]
                declared |= {name: _as_declared(definitions[inner[name]].named(name)), feeder.name: feeder}
            elif not name.table.startswith(".inner"):
                declared[name] = _as_declared(each)
        stored = {name: definitions[homes.get(name, name)] for name in declared if name in definitions}
        replicated = frozenset(name for name, each in stored.items() if each.engine.startswith(_REPLICATED))
        return replace(
            build_pipeline(declared), inner_tables=homes, replicated=replicated.difference(sharded), sharded=sharded
        )

    def _catch_up(self) -> None:
        if (version := self.journal.refresh()) != self._schema_version:
            self.forget_schema()
            self._schema_version = version

    def _recover(self) -> None:
        self._catch_up()
        if self._batch_stage and self._batch_stage.is_too_old:
            self.forget_schema()

    def _create_own_tables(self) -> None:
        if self.places.dead_letters not in self.pipeline.definitions:
            dead_letters.create_tables(self.engine)
            self.forget_schema()


def _as_declared(definition: Statement) -> Statement:
    """Return the statement that reading a file with `definition` in it would give."""
    if definition.engine == "Kafka":
        return as_null_table(definition)
    return definition.for_one_node() if definition.engine.startswith(_REPLICATED) else definition
