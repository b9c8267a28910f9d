"""The stage, where a batch becomes parts before any real table sees it, and the interface that commits one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from graphlib import TopologicalSorter

from rollhouse.errors import EngineError, WarehouseError
from rollhouse.model.pipeline import Pipeline, Table, View
from rollhouse.sql.engine import Engine
from rollhouse.sql.quoting import Name, quote, quote_all
from rollhouse.state.records import Mark
from rollhouse.targets.row_changes import RowChanges

NO_MERGES = {
    "max_bytes_to_merge_at_max_space_in_pool": 0,
    "max_number_of_merges_with_ttl_in_pool": 0,
    "parts_to_delay_insert": 1 << 30,
    "parts_to_throw_insert": 1 << 30,
    "max_parts_in_total": 1 << 30,
    "non_replicated_deduplication_window": 0,
    "fsync_after_insert": 0,
}
"""Settings for a copy of a table whose parts must stay as they are."""


class CopyError(EngineError):
    """A table or a view could not be copied into a stage, which is then of no more use."""


class Stage(ABC):
    """An empty copy of the pipeline, for one thread. Its tables never merge or expire, so they hold what came in."""

    _settings: Mapping[str, int]

    def __init__(self, engine: Engine, pipeline: Pipeline, database_engine: str) -> None:
        self.database = engine.create_scratch(database_engine)
        self._engine = engine
        self._pipeline = pipeline
        self._copied: set[Name] = set()
        self._is_dirty = False
        self._unfollowed: set[Name] = set()
        """The tables whose inserts the views with FINAL below them have yet to see."""
        self._row_changes: dict[tuple[Name, ...], RowChanges] = {}

    @property
    def is_too_old(self) -> bool:
        """Whether another worker may soon drop it as an orphan."""
        return False

    def close(self) -> None:
        self._engine.drop_scratch(self.database)

    @abstractmethod
    def clear(self) -> None:
        """Forget what has been inserted, whether or not it was committed."""

    def after_commit(self) -> None:
        """Get ready for the next insert and commit. Whoever wants to read the stage calls `clear` first."""
        self.clear()

    def insert(self, table: Name, columns: str, query: str, *, is_local: bool = False) -> None:
        """Run the rows of `query` through the copies of `table` and all below it. `is_local` says where it runs."""
        with self.receiving(table) as copy:
            if is_local:
                self._engine.insert(copy.sql, columns, query)
            else:
                self._engine.execute(_insert_select(copy, columns, query))

    @contextmanager
    def receiving(self, table: Name) -> Iterator[Name]:
        """Yield the copy of `table`, for the block to insert into."""
        with self._real_names():
            self.prepare(table)
            self._is_dirty = True
            self._unfollowed.add(table)
            yield self._copy(table)

    def follow_changes(self) -> None:
        """Run the views with FINAL over what has been inserted. Call it after the last insert, under the fence.

        They compare the staged rows with the stored ones, so the commit must follow before the fence is released.
        """
        pipeline, (tables, self._unfollowed) = self._pipeline, (self._unfollowed, set[Name]())
        if views := pipeline.final_views_below(tables):
            feeding = {name: [view.source for view in pipeline.views_into(name)] for name in pipeline.below(tables)}
            for name in TopologicalSorter(feeding).static_order():
                self.follow(name, [view for view in views if view.source == name])

    def follow(self, table: Name, views: Sequence[View]) -> None:
        """Stage what the rows that are staged for `table` change in the result of `views`, which read it with FINAL."""
        if not views:
            return
        engine, tables, key = self._engine, self._pipeline.tables, (self._copy(table), *(each.name for each in views))
        with self._real_names():
            if not (changes := self._row_changes.get(key)):
                changes = RowChanges(engine, tables[table], {each: tables[each.destination] for each in views}, key[0])
                engine.execute(changes.creating)
                self._row_changes[key] = changes
            engine.execute(changes.finding)
            for view, rows in changes.results.items():
                self.prepare(view.destination)
                columns = quote_all(column.name for column in tables[view.destination].stored)
                try:
                    engine.execute(_insert_select(self._copy(view.destination), columns, rows))
                except EngineError as error:
                    raise type(error)(f"{error}: while pushing to view {view.name}", error.kind) from None

    def insert_within(self, memory: int, table: Name, columns: str, local_query: str) -> None:
        """Try `insert` with a limit on its bytes of memory. The result is not for a commit."""
        held = Name(self.database, "held rows").sql
        structure = ", ".join(f"{quote(c.name)} {c.type.sql}" for c in self._pipeline.tables[table].columns.values())
        with self._real_names():
            self._engine.execute(f"DROP TABLE IF EXISTS {held}; CREATE TABLE {held} ({structure}) ENGINE = Memory")
            self._engine.insert(held, columns, local_query)
        self.insert(table, columns, f"SELECT {columns} FROM {held} SETTINGS max_memory_usage = {memory}")

    def has_rows(self, tables: Iterable[Name]) -> bool:
        """Tell whether rows have reached any of `tables`. True if none of them keeps rows."""
        copies = [self._copy(name).sql for name in tables if self._pipeline.tables[name].has_parts]
        return not copies or any(self._engine.value(f"SELECT count() FROM {copy}") for copy in copies)

    def prepare(self, table: Name) -> None:
        """Create the copies of `table` and all below it, if they are missing."""
        if table not in self._copied:
            try:
                with self._real_names():
                    self._copy_from(table)
            except EngineError as error:
                raise CopyError(str(error), error.kind) from None

    def take_parts(self, table: Name, donor: Name) -> None:
        """Stage for `table` the rows of `donor`, which has its structure, by hard links. No view sees them."""
        self.prepare(table)
        self._is_dirty = True
        self._engine.execute(f"ALTER TABLE {self._copy(table).sql} ATTACH PARTITION ALL FROM {donor.sql}")

    def take_staged_parts(self, table: Name, donor: Name) -> None:
        """Stage for `table` the rows that are staged for `donor`, if any."""
        if donor in self._copied:
            self.take_parts(table, self._copy(donor))

    @contextmanager
    def _real_names(self) -> Iterator[None]:
        """In errors, name the tables and views, and not their copies."""
        try:
            yield
        except EngineError as error:
            message = re.sub(rf"{self.database}\.`([^`]*)`", r"\1", str(error))
            raise type(error)(message.replace(f"{self.database}.", ""), error.kind) from None

    def _copy(self, name: Name) -> Name:
        return Name(self.database, str(name))

    def _check(self, table: Table) -> None:
        for each in (table.definition, *(view.definition for view in self._pipeline.views_from(table.name))):
            if each.mentions_hidden and self._engine.hides_secret_in(each.sql):
                raise WarehouseError(
                    f"the server hides a secret argument in {each.name}, so a copy of it would compute other values; "
                    "set display_secrets_in_show_and_select there, and grant displaySecretsInShowAndSelect"
                )
        if not (table.has_parts or table.is_null):
            local = table.definition.local_table
            raise WarehouseError(
                f"{table.name} has the engine {table.engine}, which cannot be written exactly once; "
                f"{f'write to {local}' if local else 'use a MergeTree engine'}, or insert with `rollhouse sql`"
            )

    def _copy_from(self, top: Name) -> None:
        names = [name for name in self._pipeline.below([top]) if name not in self._copied]
        for name in names:
            table = self._pipeline.tables.get(name)
            if table is None:
                raise WarehouseError(f"{name} is missing; `rollhouse apply` restores it")
            self._check(table)
            definition = (
                table.definition.with_settings({**NO_MERGES, **self._settings}) if table.has_parts else table.definition
            )
            self._engine.execute(definition.named(self._copy(name)).sql)
        for name in names:
            for view in self._pipeline.views_from(name):
                if not view.is_final:
                    self._copy_view(view)
        self._copied.update(names)

    def _copy_view(self, view: View) -> None:
        """Copy a view with only its source and destination redirected: joins and dictionaries read the real tables."""
        stand_ins = {view.source: self._copy(view.source)}
        self._engine.execute(
            view.definition.view_copy(self._copy(view.name), self._copy(view.destination), stand_ins).sql
        )


def _insert_select(table: Name, columns: str, query: str) -> str:
    return f"INSERT INTO {table.sql} ({columns}) SETTINGS insert_allow_materialized_columns = 1 {query}"


class Committer(ABC):
    """Moves a stage's rows into the real tables, all or none, whenever the process dies. For the fence's holder."""

    @abstractmethod
    def stage(self, pipeline: Pipeline) -> Stage:
        """Return a new stage of the kind that `commit` takes."""

    @abstractmethod
    def commit(self, stage: Stage | None, marks: Iterable[Mark]) -> None:
        """Commit the rows and the marks together. Once this returns they are durable, if not yet visible."""

    @property
    @abstractmethod
    def is_settled(self) -> bool:
        """Whether the rows of every commit are in their tables."""

    @abstractmethod
    def settle(self) -> None:
        """Finish or undo a commit that was interrupted."""

    def forget_tables(self) -> None:  # noqa: B027
        """Drop whatever is cached about tables, for they may have changed."""
