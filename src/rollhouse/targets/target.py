"""`Target`: all that the rest of Rollhouse needs of a warehouse, whatever runs it."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from rollhouse.errors import ChangeRefusedError, EngineError, RollhouseError, SettingsError, WarehouseError
from rollhouse.model.pipeline import Pipeline, declared_name
from rollhouse.project.catalog import build_pipeline
from rollhouse.project.settings import FILE, Settings
from rollhouse.sql.engine import Engine
from rollhouse.sql.parser import ParseError
from rollhouse.sql.places import Places
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.secrets import HIDDEN
from rollhouse.sql.statement import Statement
from rollhouse.state.journal import Journal
from rollhouse.state.records import Mark
from rollhouse.state.values import DdlPosition
from rollhouse.targets import database_engines
from rollhouse.targets.ddl import Ddl, Dialect
from rollhouse.targets.stage import Committer, Stage

_T = TypeVar("_T")


class Lock(Protocol):
    def acquire(self, blocking: bool = True) -> bool: ...
    def release(self) -> None: ...
    def __enter__(self) -> bool: ...
    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> None: ...


class Fence:
    """The lock that holds intake between two batches. A thread that holds it may take it again."""

    def __init__(self, exclude_processes: Callable[..., AbstractContextManager[None]] | None = None) -> None:
        self.thread_lock = threading.RLock()
        """The part of the fence that keeps out this process's other threads."""
        self._exclude_processes = exclude_processes or (lambda changes_schema: nullcontext())
        self._depth = 0

    @contextmanager
    def held(self, *, changes_schema: bool = False) -> Iterator[bool]:
        """Yield whether the fence was newly taken. `changes_schema` makes other processes read the schema again."""
        with self.thread_lock, self._exclude_processes(changes_schema=changes_schema):
            self._depth += 1
            try:
                yield self._depth == 1
            finally:
                self._depth -= 1


class Shards(Protocol):
    """The nodes over which a target spreads its tables. Each shard computes from its own rows."""

    @property
    def numbers(self) -> list[int]: ...

    def fill(
        self, new: Name, definition: Statement, columns: str, inputs: Iterable[tuple[Name, Callable[[str], str]]]
    ) -> None:
        """Create `new` on each shard. Insert what each input's function selects from the local rows of its table."""


class Target(ABC):
    """A warehouse: its engine, journal and locks, and the commit. Safe to share between threads.

    The methods that are not abstract describe a single node that only this process uses.
    """

    is_shared = False
    """Whether other processes can write to it at the same time: Rollhouse's workers, or any other client."""
    has_atomic_populate = False
    """Whether CREATE MATERIALIZED VIEW ... POPULATE counts the inserts that run meanwhile exactly once."""
    views_fill_materialized = True
    """Whether a view can give the values of its destination's MATERIALIZED columns."""
    shards: Shards | None = None
    """Set if tables are spread over nodes. They then have no snapshots, so intake waits while they are read."""
    mutations_sync = 1
    """The value of this setting with which a mutation of a project's table is waited for wherever the table is."""
    change_lock: Lock
    """Held by whoever changes the pipeline."""
    dead_letter_lock: Lock
    """Held by whoever retries or removes dead letters."""

    def __init__(self, engine: Engine, journal: Journal, committer: Committer, fence: Fence) -> None:
        self.engine, self.journal = engine, journal
        self._committer, self._fence = committer, fence
        self._pipeline: Pipeline | None = None
        self._batch_stage: Stage | None = None
        self._restorer = threading.local()

    @property
    def places(self) -> Places:
        return self.engine.places

    # What is deployed

    @property
    def pipeline(self) -> Pipeline:
        """Every object in the warehouse, except other projects'. It is the same object until the schema may differ."""
        if (pipeline := self._pipeline) is None:
            self.refuse_if_restoring()
            with self._fence.thread_lock:
                pipeline = self._pipeline = self._pipeline or self._read_pipeline()
        return pipeline

    @property
    def cached_pipeline(self) -> Pipeline | None:
        """`pipeline`, if it is known without asking the engine."""
        return self._pipeline

    def deployed(self) -> Pipeline:
        """Return the users' objects, with the paused views among them."""
        live = self.pipeline.without_internal()
        if not (paused := self.paused_views()):
            return live
        whole = build_pipeline({**live.definitions, **paused}, live.destinations)
        return replace(live, definitions=whole.definitions, tables=whole.tables, views=whole.views)

    def managed(self) -> Pipeline:
        """Return the deployed objects that Rollhouse created or adopted."""
        pipeline, names = self.deployed(), self.journal.managed.all()
        return build_pipeline(
            {n: each for n, each in pipeline.definitions.items() if n in names}, pipeline.destinations
        )

    def paused_views(self) -> dict[Name, Statement]:
        views = (Statement.parse(self.engine.parser, sql, "") for sql in self.journal.paused_views.all().values())
        return {view.name: view for view in views}

    def forget_schema(self) -> None:
        """Drop all that was built from the pipeline, so that it is read again."""
        with self._fence.thread_lock:
            stage, self._batch_stage, self._pipeline = self._batch_stage, None, None
            self._committer.forget_tables()
            if stage:
                with suppress(RollhouseError):
                    stage.close()

    @abstractmethod
    def _read_pipeline(self) -> Pipeline: ...

    # Committing

    @contextmanager
    def between_batches(self, *, changes_schema: bool = False, to_repair: bool = False) -> Iterator[None]:
        """Take the fence, and finish what was interrupted. Inside, every committed batch is in all of its tables.

        DDL that is stuck half-way keeps everyone out, except a caller that comes `to_repair` it.
        """
        with self._fence.held(changes_schema=changes_schema) as is_newly_taken:
            try:
                if is_newly_taken:
                    self._recover()
                self._committer.settle()
                if not to_repair:
                    self._run_pending_ddl()
                if is_newly_taken:
                    self._create_own_tables()
                yield
            except OSError as error:
                self.forget_schema()
                raise WarehouseError(f"cannot write to the warehouse: {error}") from error
            finally:
                if changes_schema:
                    self.forget_schema()

    def new_stage(self) -> Stage:
        """Return a stage for the caller alone, who closes it."""
        return self._committer.stage(self.pipeline)

    def batch_stage(self) -> Stage:
        """Return the stage that batches share. The caller is `between_batches`, and leaves the stage empty."""
        self._batch_stage = self._batch_stage or self.new_stage()
        return self._batch_stage

    def warm_up(self, table: Name) -> None:  # noqa: B027
        """Do now what the first batch for `table` would have to, if that is cheap."""

    def commit_batch(self, marks: Iterable[Mark], id: str) -> None:
        """Commit the rows in the batch stage with `marks`. The caller is `between_batches`."""
        self.refuse_if_restoring()
        self._committer.commit(self.batch_stage(), marks)

    def has_committed(self, id: str) -> bool:
        """Tell whether a `commit_batch` that raised took place all the same."""
        return False

    def commit(self, marks: Iterable[Mark], ddl: Sequence[Ddl] = (), stage: Stage | None = None) -> None:
        """Commit the rows in `stage` with `marks`, and run `ddl` to its end before the next batch, even if killed."""
        self.refuse_hidden_secrets(ddl)
        pending = [self.journal.pending_ddl.set([(*each.subject, each.sql) for each in ddl])]
        with self.between_batches():
            if stage:
                stage.follow_changes()
            self._committer.commit(stage, [*marks, *([*pending, self.journal.ddl_position.remove()] if ddl else ())])
            self.settle()
        if stage:
            stage.clear()

    def settle(self) -> None:
        """Carry out what has been committed and is not done yet, if there is any."""
        if self._is_unsettled():
            with self.between_batches():
                pass

    def retrying(self, work: Callable[[], _T]) -> _T:
        """Call `work`, and again after a fault of the target that may pass. `work` has to go on where it was."""
        return work()

    def _is_unsettled(self) -> bool:
        return bool(self.journal.pending_ddl.get()) or not self._committer.is_settled

    @abstractmethod
    def _recover(self) -> None:
        """Deal with what has happened since this process last held the fence."""

    def _create_own_tables(self) -> None:  # noqa: B027
        """Create the table of dead letters, unless that was done when the target was opened."""

    # Staying up to date

    @abstractmethod
    def refresh(self) -> None:
        """Take up what other processes, or a failure, have left. Called before each command."""

    def maintain(self) -> None:
        """Do what has to be done every second or so while `run` runs."""
        self.refresh()
        self.settle()

    def check_settings(self, settings: Settings) -> None:
        """Raise SettingsError if the project's settings contradict the warehouse."""
        if settings.timezone != self.engine.timezone:
            raise SettingsError(
                f"{FILE}: timezone is {settings.timezone}, but this warehouse's days are in {self.engine.timezone}; "
                "set it back, or load the data into a new warehouse"
            )

    # Other projects

    def refuse_others_objects(self, wanted: Pipeline, functions: Collection[str] = ()) -> None:  # noqa: B027
        """Raise ChangeRefusedError if `wanted` declares, reads the inserts of, or writes what another project owns."""

    def notes_on_others(self, wanted: Pipeline) -> list[str]:
        """Return what a plan should say if `wanted` may be meant for another project's place, or its own."""
        return []

    def refuse_writes_to_others(self, tables: Collection[Name]) -> None:  # noqa: B027
        """Raise ChangeRefusedError if another project owns one of `tables`."""

    def claiming(self, wanted: Pipeline, functions: Collection[str]) -> AbstractContextManager[None]:
        """Do as `refuse_others_objects`, and keep other projects from the names while the caller deploys them."""
        return nullcontext()

    # Other writers

    def may_write(self) -> bool:
        """Tell whether a command that only looks may take the fence and record what it finds."""
        return True

    def written_by_others(self, settings: Settings, *, with_kafka_engine: bool = True) -> set[Name]:
        """Return the tables that get rows where the fence does not reach."""
        return set()

    def watch_inserts(self, tables: Iterable[Name]) -> None:  # noqa: B027
        """Start to notice inserts into `tables` that are not Rollhouse's."""

    def foreign_insert(self) -> str | None:
        """Return the name of a watched table that another client has inserted into."""
        return None

    def stop_watching_inserts(self) -> None:  # noqa: B027
        """Undo `watch_inserts`."""

    # Restoring

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Let this thread use a warehouse that is half restored."""
        self._restorer.is_here = True
        try:
            yield
        finally:
            self._restorer.is_here = False

    def refuse_if_restoring(self) -> None:
        if self.journal.restoring.get() and not getattr(self._restorer, "is_here", False):
            raise WarehouseError(
                "this warehouse is only partly restored; unless `rollhouse restore` is running, run it again"
            )

    # Dictionaries

    def own_dictionaries(self) -> Set[Name]:
        """Return the dictionaries that Rollhouse may reload, maybe among other names."""
        return set(self.pipeline.dictionaries)

    def reload_dictionary(self, name: Name) -> None:
        self.engine.execute(f"SYSTEM RELOAD DICTIONARY {name.sql}")

    # DDL and nodes

    def dialect(self, old: Pipeline, new: Pipeline, empty: Set[Name]) -> Dialect:
        """Return how a change from `old` to `new` is spelt here. The tables in `empty` are new and get no rows."""
        return Dialect()

    def notes_on(self, wanted: Pipeline) -> list[str]:
        """Return what a plan should say about how `wanted` will be deployed."""
        return []

    def spans_nodes(self, tables: Iterable[Name] = ()) -> bool:
        """Tell whether the target is a cluster, or any of `tables` is replicated."""
        return False

    def on_all_nodes(self) -> str:
        """Return the clause that makes a DDL statement run on every node."""
        return ""

    def system_parts(self) -> str:
        """Return a table expression that lists each part once."""
        return "system.parts"

    def system_mutations(self) -> str:
        """Return a table expression that lists the mutations of every node."""
        return "system.mutations"

    def parts_table(self, table: Name) -> Name:
        """Return the name under which the parts of `table` are listed."""
        return self.pipeline.storage_table(table)

    def refuse_unless_ready(self, wanted: Pipeline, ddl: Sequence[Ddl]) -> None:  # noqa: B027
        """Raise ChangeRefusedError if `ddl`, which deploys `wanted`, would meet a lacking privilege or a dead node."""

    def refuse_hidden_secrets(self, ddl: Iterable[Ddl]) -> None:
        """Refuse to deploy, as a secret, the placeholder that a server shows for one."""
        if name := next((each.subject for each in ddl if self.engine.hides_secret_in(each.sql)), None):
            raise ChangeRefusedError(
                f"{declared_name(name)} would be created with {HIDDEN} in the place of a secret, so nothing was "
                "changed. Write the secret in its file; if it is there, set display_secrets_in_show_and_select on the "
                "server, and grant displaySecretsInShowAndSelect"
            )

    def _run_pending_ddl(self) -> None:
        """Run the committed DDL from where it stopped. Its subject tells whether an interrupted statement ran."""
        if not self.journal.pending_ddl.get():
            return
        self.forget_schema()
        with self._fence.held(changes_schema=True):
            while pending := self.journal.pending_ddl.get():
                rest = self._run_ddl([Ddl(Name(database, table), sql) for database, table, sql in pending])
                record, stored = self.journal.pending_ddl, [(*each.subject, each.sql) for each in rest]
                self.journal.commit(
                    [record.set(stored) if rest else record.remove(), self.journal.ddl_position.remove()]
                )

    def _run_ddl(self, pending: list[Ddl]) -> list[Ddl]:
        """Run `pending`. At a statement that its database can never run, stop and return what is to run instead."""
        journal, stopped = self.journal, self.journal.ddl_position.get()
        first = stopped.number if stopped else 0
        for number, ddl in enumerate(pending[first:], first):
            try:
                if not (stopped and number == first and self._took_effect(ddl, stopped.before)):
                    journal.commit([journal.ddl_position.set(DdlPosition(number, self._hashes(ddl.subject)))])
                    if (substitutes := self._run_or_substitute(ddl)) is not None:
                        return [*substitutes, *pending[number + 1 :]]
            except EngineError as error:
                raise WarehouseError(
                    f"a change is stuck at {ddl.subject}, and intake waits for it; it goes on by itself "
                    f"once the cause is removed, which `rollhouse sql` can do: {error}"
                ) from error
        return []

    def _run_or_substitute(self, ddl: Ddl) -> list[Ddl] | None:
        try:
            self.engine.execute(self._with_login(ddl.sql))
        except EngineError as error:
            if (substitutes := database_engines.substitutes(self.engine, ddl, error)) is None:
                raise
            return substitutes
        return None

    def _with_login(self, sql: str) -> str:
        """Give a dictionary the engine's login. This comes last, so that the journal never has the password."""
        if self.engine.login:
            with suppress(ParseError):  # Several statements, none of which is a dictionary's.
                if (statement := Statement.parse(self.engine.parser, sql, "")).lacks_login:
                    return statement.with_login(self.engine.login).sql
        return sql

    def _took_effect(self, ddl: Ddl, before: dict[str, str]) -> bool:
        return self._hashes(ddl.subject) != before

    def _tables_on_nodes(self) -> tuple[str, str]:
        """Return an expression for a node's number, and a table expression for `system.tables` of every node."""
        return "1", "system.tables"

    def _hashes(self, subject: Name) -> dict[str, str]:
        """Return a hash of the object on each node that has it."""
        node, tables = self._tables_on_nodes()
        found = self.engine.rows(
            f"SELECT toString({node}), hex(sipHash128(uuid, create_table_query)) FROM {tables} "
            f"WHERE database = {literal(subject.database)} AND name = {literal(subject.table)}"
        )
        return dict(map(tuple, found))
