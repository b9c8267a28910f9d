"""An empty copy of the pipeline, where a batch becomes parts before any real table sees it."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from rollhouse.engine import Engine
from rollhouse.errors import EngineError, WarehouseError
from rollhouse.project.pipeline import Pipeline, View
from rollhouse.sql.text import Name

_PART = re.compile(r"(?!tmp|delete_tmp)[^_]+_\d+_\d+_\d+(_\d+)?")
STILL = {
    "max_bytes_to_merge_at_max_space_in_pool": 0,
    "max_number_of_merges_with_ttl_in_pool": 0,
    "parts_to_delay_insert": 1 << 30,
    "parts_to_throw_insert": 1 << 30,
    "max_parts_in_total": 1 << 30,
    "non_replicated_deduplication_window": 0,
    "fsync_after_insert": 0,
}
"""Settings for a copy of a table whose parts must stay as they are."""


class Part(NamedTuple):
    """A directory of rows on its way to a table."""

    table: Name
    directory: Path


class Stage:
    """The copies never merge or expire, so their parts are exactly what was inserted. For one thread."""

    def __init__(self, engine: Engine, pipeline: Pipeline) -> None:
        self._engine = engine
        self._pipeline = pipeline
        self._database = engine.create_scratch()
        self._copied: set[Name] = set()
        self._directories: dict[Name, Path] = {}

    def close(self) -> None:
        self._engine.drop_scratch(self._database)

    def insert(self, table: Name, columns: str, query: str) -> None:
        """Run the rows of `query` through the copy of `table` and of all below it."""
        try:
            self.prepare(table)
            self._engine.execute(
                f"INSERT INTO {self._copy(table).sql} ({columns}) "
                f"SETTINGS insert_allow_materialized_columns = 1 {query}"
            )
        except EngineError as error:
            message = re.sub(rf"{self._database}\.`([^`]*)`", r"\1", str(error))
            raise EngineError(message.replace(f"{self._database}.", ""), error.kind) from None

    def prepare(self, table: Name) -> None:
        if table not in self._copied:
            self._copy_from(table)

    def take_parts(self, table: Name, donor: Name) -> None:
        """Stage for `table` the rows of `donor`, which has its structure, by hard links. No view sees them."""
        self.prepare(table)
        self._engine.execute(f"ALTER TABLE {self._copy(table).sql} ATTACH PARTITION ALL FROM {donor.sql}")

    def parts(self) -> list[Part]:
        """What has been inserted since the last `clear`, in order. The caller may move them away."""
        found = (
            Part(table, path)
            for table, directory in self._directories.items()
            for path in directory.iterdir()
            if _PART.fullmatch(path.name)
        )
        return sorted(found, key=lambda part: int(part.directory.name.split("_")[1]))

    def clear(self, parts: list[Part]) -> None:
        """Forget `parts`, as `parts()` gave them, whether or not they were moved."""
        copies = [self._copy(table).sql for table in {part.table for part in parts}]
        if copies:
            self._engine.execute("; ".join(f"DETACH TABLE {copy} SYNC" for copy in copies))
            for part in parts:
                if part.directory.exists():
                    shutil.rmtree(part.directory)
            self._engine.execute("; ".join(f"ATTACH TABLE {copy}" for copy in copies))

    def _copy(self, name: Name) -> Name:
        return Name(self._database, str(name))

    def _copy_from(self, top: Name) -> None:
        names = [name for name in self._pipeline.below([top]) if name not in self._copied]
        settings = STILL | {"fsync_part_directory": 0}
        for name in names:
            table = self._pipeline.tables.get(name)
            if table is None:
                raise WarehouseError(f"{name} is missing; `rollhouse apply` restores it")
            if not (table.has_parts or table.is_null):
                raise WarehouseError(
                    f"{name} has the engine {table.engine}, which cannot be written exactly once; "
                    "use a MergeTree engine, or insert with `rollhouse sql`"
                )
            definition = table.definition.with_settings(settings) if table.has_parts else table.definition
            self._engine.execute(definition.named(self._copy(name)).sql)
        for name in names:
            for view in self._pipeline.views_from(name):
                self._copy_view(view)
        found = self._engine.table_directories([self._copy(name) for name in names])
        self._directories |= {name: found[self._copy(name)] for name in names if self._copy(name) in found}
        self._copied.update(names)

    def _copy_view(self, view: View) -> None:
        """Only the source is redirected: joins and dictionaries read the real tables."""
        copy = view.definition.view_copy(
            self._copy(view.name),
            self._copy(view.destination),
            {view.source: self._copy(view.source)},
        )
        self._engine.execute(copy.sql)
