"""The embedded engine: ClickHouse inside this process, through chDB."""

import os
import re
import shutil
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache, cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa

from rollhouse.errors import EngineUnavailableError, WarehouseError
from rollhouse.sql.engine import LENIENT_TABLES, SCRATCH_PREFIX, SETTINGS, USER_SETTINGS, LocalEngine
from rollhouse.sql.parser import Parser
from rollhouse.sql.quoting import Name, literal, quote
from rollhouse.sql.stream import Reading, Stream
from rollhouse.targets.embedded import session
from rollhouse.targets.embedded.disk import RESERVE, Disk
from rollhouse.targets.embedded.stream import EmbeddedStream, Sessions

# These caches know a file by its path and its time in seconds, and batches reuse both.
_UNCACHED = {"schema_inference_use_cache_for_file": 0, "use_cache_for_count_from_files": 0}
_SETTINGS = {**SETTINGS, **_UNCACHED, "min_free_disk_space_for_temporary_data": RESERVE}

_CONFIG = """<clickhouse>
    <display_secrets_in_show_and_select>1</display_secrets_in_show_and_select>
    <storage_configuration>
        <disks><default><keep_free_space_bytes>{reserve}</keep_free_space_bytes></default></disks>
    </storage_configuration>
    <merge_tree>
        <!-- A merge deletes its inputs, so its output has to be as durable as they were. -->
        <min_rows_to_fsync_after_merge>{fsync}</min_rows_to_fsync_after_merge>
        <fsync_part_directory>{fsync}</fsync_part_directory>
        <!-- A small part is then one file instead of ten or more, each of which would need an fsync. -->
        <min_bytes_for_full_part_storage>1048576</min_bytes_for_full_part_storage>
        <!-- The inputs of a merge stay long enough for Disk.heal, and go before a trickle has piled up thousands. -->
        <old_parts_lifetime>30</old_parts_lifetime>
        <cleanup_delay_period>5</cleanup_delay_period>
        <max_cleanup_delay_period>15</max_cleanup_delay_period>
        <cleanup_delay_period_random_add>1</cleanup_delay_period_random_add>
        {lenient}
    </merge_tree>
</clickhouse>
"""


class Embedded(LocalEngine):
    """chDB on one data directory. A process can have one open at a time."""

    frugal_settings = {"max_bytes_before_external_group_by": 128 << 20, "max_block_size": 8192}
    is_configured = False
    _slot: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, directory: Path, *, timezone: str = "UTC", fsync: bool = True) -> None:
        if not self._slot.acquire(blocking=False):
            raise EngineUnavailableError("this process already has an embedded warehouse open")
        self.directory = directory
        self.timezone = timezone
        self.local = self
        self.parser = Parser(self.rows)
        self.disk = Disk(directory, self.rows)
        self._idle: defaultdict[str, list[Any]] = defaultdict(list)
        self._sessions = Sessions(self._connect)
        try:
            self._start(fsync)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for connections in self._idle.values():
            while connections:
                connections.pop().close()
        self._sessions.close()
        self._slot.release()

    def execute(self, sql: str) -> None:
        self.disk.make_sure_of_room(sql)
        self.output(sql, "Null")

    def insert(self, table: str, columns: str, local_query: str) -> None:
        self.execute(f"INSERT INTO {table} ({columns}) SETTINGS insert_allow_materialized_columns = 1 {local_query}")

    def output(
        self, sql: str, format: str, parameters: Mapping[str, str] = {}, settings: Mapping[str, object] = {}
    ) -> bytes:
        idle = self._idle[repr(settings)]
        try:
            connection = idle.pop()
        except IndexError:
            connection = self._connect()
            session.output(connection, session.set_statement({**_SETTINGS, **settings}))
        try:
            return session.output(connection, sql, format, parameters)
        finally:
            idle.append(connection)

    def output_for_user(self, sql: str, format: str, database: str, settings: Mapping[str, object] = {}) -> bytes:
        self.disk.make_sure_of_room(sql)
        with closing(self._connect()) as connection:
            session.output(connection, f"USE {quote(database)}; {session.set_statement({**USER_SETTINGS, **settings})}")
            return session.output(connection, sql, format)

    def stream(self, reading: Reading) -> Stream:
        return EmbeddedStream(self, self._sessions, reading)

    def settings_for_clients(self, at_once: int) -> Mapping[str, int]:
        """Together they get half of the engine's memory, and spill to disk before that."""
        each = self._memory // 2 // at_once
        return {
            "max_memory_usage": each,
            "max_bytes_before_external_group_by": each // 3,
            "max_bytes_before_external_sort": each // 3,
            "min_free_disk_space_for_temporary_data": 4 * RESERVE,
            "os_threads_nice_value_query": 10 if _can_regain_priority() else 0,
        }

    @cached_property
    def _memory(self) -> int:
        return int(self.value("SELECT value FROM system.server_settings WHERE name = 'max_server_memory_usage'"))

    def supports(self, table_engine: str) -> bool:
        return table_engine not in ("Kafka", "Distributed")

    def is_read_only(self, sql: str) -> bool:
        with closing(self._connect()) as connection:
            return bool(connection.classify_query(sql)["query_class"].name == "READ_ONLY")

    def table_directories(self, names: list[Name]) -> dict[Name, Path]:
        found = self.rows(
            "SELECT DISTINCT database, name, data_paths[1] FROM system.tables "
            f"WHERE has({literal([name.database for name in names])}, database) "  # This keeps remote databases shut.
            f"AND notEmpty(data_paths) AND has({literal(list(map(tuple, names)))}, (database, name))"
        )
        return {Name(database, table): Path(path) for database, table, path in found}

    @contextmanager
    def file(self, data: bytes | memoryview) -> Iterator[str]:
        # chDB's streaming insert hides errors at commit, so all input goes through `file()`.
        with (
            os.fdopen(os.memfd_create("batch"), "wb") if sys.platform == "linux" else tempfile.TemporaryFile()
        ) as stream:
            stream.write(data)
            stream.flush()
            stream.seek(0)
            yield session.path_of(stream.fileno())

    @contextmanager
    def arrow(self, table: pa.Table) -> Iterator[str]:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table)
        with self.file(sink.getvalue()) as path:
            yield f"file({path}, ArrowStream)"

    def drop_scratch(self, name: str) -> None:
        super().drop_scratch(name)
        shutil.rmtree(self.directory / "data" / name, ignore_errors=True)

    def _start(self, fsync: bool) -> None:
        if "?" in str(self.directory) or "&" in str(self.directory):
            raise WarehouseError(f"the embedded engine cannot open a path with ? or &: {self.directory}")
        self.directory.mkdir(parents=True, exist_ok=True)
        lenient = "".join(f"<{name}>1</{name}>" for name in LENIENT_TABLES)
        (self.directory / "config.xml").write_text(_CONFIG.format(fsync=int(fsync), reserve=RESERVE, lenient=lenient))
        for path in self.directory.glob(f"metadata/{SCRATCH_PREFIX}*.sql"):
            if not path.stat().st_size:  # It was created on a full disk, and would keep the engine from starting.
                path.unlink()
        default = self.directory / "metadata" / "default.sql"
        id = re.search(r"UUID '(.+)'", default.read_text()) if default.exists() else None
        if id and not (self.directory / "store" / id[1][:3] / id[1]).exists():
            default.unlink()  # It never got a table, as after a kill in the first start. chDB could not detach it.
        is_new = not default.exists()
        self._chdb = _import_chdb(self.timezone)
        zone = self.value("SELECT serverTimezone()")
        if zone.removeprefix("Etc/") != self.timezone.removeprefix("Etc/"):
            raise EngineUnavailableError(f"chDB already runs in this process with the time zone {zone}")
        for name in {*self.scratches(), *(path.name for path in self.directory.glob(f"data/{SCRATCH_PREFIX}*"))}:
            self.drop_scratch(name)
        self.disk.start()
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


@cache
def _can_regain_priority() -> bool:
    """Try it in a thread. In a rootless container the engine believes that it can, and aborts when it cannot."""

    def attempt() -> None:
        thread = threading.get_native_id()
        for nice in (10, 0):
            os.setpriority(os.PRIO_PROCESS, thread, nice)

    with ThreadPoolExecutor(1) as pool:
        return sys.platform == "linux" and not pool.submit(attempt).exception()


def _import_chdb(timezone: str) -> Any:
    """Import chDB with TZ set, for it takes its time zone from the environment once, on import."""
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
