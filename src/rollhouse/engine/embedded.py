"""ClickHouse inside this process."""

import json
import os
import re
import shutil
import sys
import tempfile
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa

from rollhouse.errors import EngineError, EngineUnavailableError, WarehouseError
from rollhouse.sql.parser import Parser
from rollhouse.sql.text import Name, hide_secrets, literal, quote

SCRATCH_PREFIX = "rollhouse_scratch_"

_SETTINGS = {
    # Lets a copy of a table get the values of its MATERIALIZED columns from a view.
    "allow_materialized_view_with_bad_select": 1,
    "async_insert": 0,
    # Compiling a query costs more than a batch gains from it.
    "compile_aggregate_expressions": 0,
    "compile_expressions": 0,
    "compile_regular_expressions": 0,
    "compile_sort_description": 0,
    "database_atomic_wait_for_drop_and_detach_synchronously": 1,
    # A copy of a view has to get the real arguments, not '[HIDDEN]'.
    "format_display_secrets_in_show_and_select": 1,
    "max_partitions_per_insert_block": 0,
    "max_query_size": 1 << 28,
    "max_table_size_to_drop": 0,
    "output_format_json_quote_64bit_integers": 0,
    "output_format_json_quote_decimals": 1,
    "output_format_json_quote_denormals": 1,
    # These caches know a file by its path and its time in seconds, and batches reuse both.
    "schema_inference_use_cache_for_file": 0,
    "use_cache_for_count_from_files": 0,
    "max_bytes_before_external_group_by": 1 << 29,
    "max_bytes_before_external_sort": 1 << 29,
}

_CONFIG = """<clickhouse>
    <display_secrets_in_show_and_select>1</display_secrets_in_show_and_select>
    <merge_tree>
        <!-- A merge deletes its inputs, so its output has to be as durable as they were. -->
        <min_rows_to_fsync_after_merge>{fsync}</min_rows_to_fsync_after_merge>
        <fsync_part_directory>{fsync}</fsync_part_directory>
    </merge_tree>
</clickhouse>
"""


class Engine:
    """Safe to share between threads."""

    _slot: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, directory: Path, *, timezone: str = "UTC", fsync: bool = True) -> None:
        if not self._slot.acquire(blocking=False):
            raise EngineUnavailableError("this process already has an embedded warehouse open")
        self.directory = directory
        self.timezone = timezone
        self.parser = Parser(self.rows)
        self._idle: defaultdict[str, list[Any]] = defaultdict(list)
        try:
            self._start(fsync)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for connections in self._idle.values():
            while connections:
                connections.pop().close()
        self._slot.release()

    def execute(self, sql: str) -> None:
        self.output(sql, "Null")

    def rows(self, sql: str) -> list[list[Any]]:
        """The result as JSON values. Decimals and times are strings."""
        lines = self.output(sql, "JSONCompactEachRow").decode(errors="surrogateescape")
        rows: list[list[Any]] = json.loads("[" + lines.rstrip("\n").replace("\n", ",") + "]")
        return rows

    def value(self, sql: str) -> Any:
        return self.rows(sql)[0][0]

    def output(self, sql: str, format: str, parameters: Mapping[str, str] = {}, settings: str = "") -> bytes:
        """`parameters` fill each `{name:Type}`, escaped as in TSV. Connections are pooled by `settings`."""
        try:
            connection = self._idle[settings].pop()
        except IndexError:
            connection = self._connect()
            _run(connection, "SET " + ", ".join(f"{k} = {v}" for k, v in _SETTINGS.items()))
            if settings:
                _run(connection, f"SET {settings}")
        try:
            return _run(connection, sql, format, parameters)
        finally:
            self._idle[settings].append(connection)

    def output_for_user(self, sql: str, format: str, database: str, settings: str = "") -> bytes:
        """Run a user's SQL on a connection of its own, so that a SET or USE in it ends with it."""
        with closing(self._connect()) as connection:
            _run(connection, f"USE {quote(database)}; SET async_insert = 0, output_format_pretty_color = 0")
            if settings:
                _run(connection, f"SET {settings}")
            return _run(connection, sql, format)

    def is_read_only(self, sql: str) -> bool:
        with closing(self._connect()) as connection:
            return bool(connection.classify_query(sql)["query_class"].name == "READ_ONLY")

    def table_directories(self, names: list[Name]) -> dict[Name, Path]:
        found = self.rows(
            "SELECT DISTINCT database, name, data_paths[1] FROM system.tables "
            f"WHERE notEmpty(data_paths) AND has({literal(list(map(tuple, names)))}, (database, name))"
        )
        return {Name(database, table): Path(path) for database, table, path in found}

    @contextmanager
    def file(self, data: bytes) -> Iterator[str]:
        """A path, as an SQL literal, from which the engine can read `data`.

        chDB's streaming insert hides errors at commit, so all input goes through `file()`.
        """
        with (
            os.fdopen(os.memfd_create("batch"), "wb") if sys.platform == "linux" else tempfile.TemporaryFile()
        ) as stream:
            stream.write(data)
            stream.flush()
            stream.seek(0)
            yield literal(f"/{'proc/self' if sys.platform == 'linux' else 'dev'}/fd/{stream.fileno()}")

    @contextmanager
    def arrow(self, table: pa.Table) -> Iterator[str]:
        """A table expression for the rows of `table`."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table)
        with self.file(sink.getvalue()) as path:
            yield f"file({path}, ArrowStream)"

    def create_scratch(self, engine: str = "Memory") -> str:
        """A new database that does not outlive this Engine. `Memory` keeps no metadata on disk."""
        name = SCRATCH_PREFIX + uuid.uuid4().hex[:12]
        self.execute(f"CREATE DATABASE {name} ENGINE = {engine}")
        return name

    def drop_scratch(self, name: str) -> None:
        self.execute(f"DROP DATABASE IF EXISTS {name} SYNC SETTINGS check_table_dependencies = 0")
        shutil.rmtree(self.directory / "data" / name, ignore_errors=True)

    @contextmanager
    def scratch(self, engine: str = "Memory") -> Iterator[str]:
        name = self.create_scratch(engine)
        try:
            yield name
        finally:
            self.drop_scratch(name)

    def _start(self, fsync: bool) -> None:
        if "?" in str(self.directory) or "&" in str(self.directory):
            raise WarehouseError(f"the embedded engine cannot open a path with ? or &: {self.directory}")
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / "config.xml").write_text(_CONFIG.format(fsync=int(fsync)))
        is_new = not (self.directory / "metadata" / "default.sql").exists()
        self._chdb = _import_chdb(self.timezone)
        zone = self.value("SELECT serverTimezone()")
        if zone.removeprefix("Etc/") != self.timezone.removeprefix("Etc/"):
            raise EngineUnavailableError(f"chDB already runs in this process with the time zone {zone}")
        for (name,) in self.rows(f"SELECT name FROM system.databases WHERE startsWith(name, '{SCRATCH_PREFIX}')"):
            self.drop_scratch(name)
        # chDB starts with a `default` that is an overlay on the working directory, and that cannot
        # hold refreshable views. Make it the ordinary database that a server has.
        self.execute(
            "DROP DATABASE default SYNC; CREATE DATABASE default"
            if is_new
            else "DETACH DATABASE default SETTINGS check_table_dependencies = 0; ATTACH DATABASE default"
        )

    def _connect(self) -> Any:
        try:
            return self._chdb.connect(f"{self.directory}?config-file={self.directory / 'config.xml'}")
        except RuntimeError as error:
            other = "already initialized" in str(error)
            raise (EngineUnavailableError if other else WarehouseError)(
                f"cannot open {self.directory}: {error}"
            ) from None


def _import_chdb(timezone: str) -> Any:
    """chDB takes its time zone from the environment, once, while it is imported."""
    zone = {"TZ": timezone, "TZDIR": str(files("tzdata") / "zoneinfo")}
    before = {name: os.environ[name] for name in zone if name in os.environ}
    os.environ.update(zone)
    try:
        from chdb import _chdb
    finally:
        for name in zone:
            del os.environ[name]
        os.environ.update(before)
    return _chdb


def _run(connection: Any, sql: str, format: str = "Null", parameters: Mapping[str, str] = {}) -> bytes:
    try:
        return bytes(connection.query(sql, format, params=dict(parameters)).bytes())
    except (RuntimeError, UnicodeDecodeError) as error:
        # A message that quotes bytes which are not UTF-8 arrives as a failure to decode it.
        text = error.object.decode(errors="replace") if isinstance(error, UnicodeDecodeError) else str(error)
    found = re.search(r"\(([A-Z][A-Z_0-9]+)\)\s*(\(version .*\))?\s*$", text)
    message = re.sub(r"Code: \d+\. |DB::\w*Exception: ", "", text[: found.start()] if found else text)
    raise EngineError(hide_secrets(message.strip()), found[1] if found else "")
