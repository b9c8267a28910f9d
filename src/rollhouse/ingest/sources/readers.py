"""Running a project's sources: a thread for each, started and stopped as the schema and the pauses change."""

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from rollhouse.errors import WarehouseError
from rollhouse.ingest.sources.reporting import Faults, SourceLogger
from rollhouse.ingest.sources.source import Source
from rollhouse.ingest.writer import OvertakenError, Writer
from rollhouse.model.pipeline import Pipeline, is_internal
from rollhouse.project.project import Project
from rollhouse.project.schema import Schema
from rollhouse.project.sql_files import GENERATED
from rollhouse.retry import waits
from rollhouse.targets.target import Target

log = logging.getLogger("rollhouse")

_SHORTEST_WAIT, _LONGEST_WAIT = 0.2, 5
_HEALTHY_SECONDS = 10
"""A source that was read for this long starts again after the shortest wait."""


class Reader:
    """Reads one source on a thread of its own. After a fault it starts over from the checkpoint, and never gives up."""

    def __init__(self, source: Source, writer: Writer, faults: Faults) -> None:
        self.table, self.identity = source.table, (source.kind, source.table, source.identity)
        self._source, self._writer, self._logger = source, writer, SourceLogger(faults)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._work, name=f"rollhouse-{source.table}", daemon=True)

    def start(self) -> None:
        log.info("%s: reading %s", self.table, self._source.description)
        for note in self._source.notes():
            log.warning("%s: %s", self.table, note)
        self._thread.start()

    def stop(self) -> None:
        """Commit what has been read, and end the thread."""
        self._stopping.set()
        self._thread.join()

    def _work(self) -> None:
        wait = waits(_SHORTEST_WAIT, _LONGEST_WAIT)
        while not self._stopping.is_set():
            started = time.monotonic()
            try:
                self._source.read(self._writer, self._logger, self._stopping)
            except OvertakenError:
                pass  # Not a fault: another worker has moved the checkpoint, or paused the source.
            except Exception as error:
                self._logger.fault(self.table, error)
            if time.monotonic() - started >= _HEALTHY_SECONDS:
                wait = waits(_SHORTEST_WAIT, _LONGEST_WAIT)
            self._stopping.wait(next(wait))


class Sources:
    """The sources that a project declares, and their readers while `run` runs. Safe to share between threads."""

    def __init__(
        self, writer: Writer, target: Target, project: Project, faults: Faults, kinds: Sequence[type[Source]]
    ) -> None:
        self.is_running = False
        self._writer, self._target, self._project, self._faults, self._kinds = writer, target, project, faults, kinds
        self._readers: list[Reader] = []
        self._lock = threading.Lock()
        self._caught_up: Pipeline | None = None

    def declared(self, schema: Schema) -> list[Source]:
        """Return every source, in the order of their kinds. A table may have several."""
        return [each for kind in self._kinds for each in kind.declared(self._target, self._project, schema)]

    def start(self) -> None:
        """Start the readers. Raises WarehouseError if nothing is deployed, or the table of a source is not."""
        schema = self._project.read_schema()
        tables = [name for name in schema.pipeline.tables if not is_internal(name)]
        live = self._target.pipeline.tables
        if missing := [name for name in tables if name not in live and schema.places[name] is not GENERATED]:
            if missing == tables or any(source.table in missing for source in self.declared(schema)):
                raise WarehouseError(f"{missing[0]} is not in the warehouse yet; run `rollhouse apply` first")
            log.warning("%s is not in the warehouse yet; `rollhouse apply` creates it", missing[0])
        self.is_running = True
        self.follow(schema)

    def follow(self, schema: Schema | None = None) -> None:
        """Start and stop readers to match the pauses and the schema that was applied, which is `schema` if given."""
        with self._lock:
            schema = self._project.running_schema = schema or self._project.running_schema
            if not (self.is_running and schema):
                return
            wanted = [Reader(each, self._writer, self._faults) for each in self.declared(schema) if each.needs_reader]
            wanted = [reader for reader in wanted if not self._target.journal.paused_sources.has(reader.table)]
            for reader in list(self._readers):
                if all(reader.identity != other.identity for other in wanted):
                    self._readers.remove(reader)
                    reader.stop()
            for reader in wanted:
                if all(reader.identity != other.identity for other in self._readers):
                    self._readers.append(reader)
                    reader.start()

    def catch_up(self) -> None:
        """Follow what another process has done: pauses, and the renames that this one's files name too."""
        project, live, schema = self._project, self._target.pipeline, None
        followed = project.running_schema.pipeline.tables if project.running_schema else ()
        if any(project.present_name(name, live) != name for name in followed):
            schema = project.read_schema()
        elif live is not self._caught_up and any(reader.table not in live.tables for reader in list(self._readers)):
            self._caught_up, files = live, project.read_schema()
            schema = files if all(source.table in live.tables for source in self.declared(files)) else None
        self.follow(schema)

    def stop(self) -> None:
        """Stop all readers side by side. Each commits what it has read."""
        with self._lock, ThreadPoolExecutor() as pool:
            self.is_running = False
            list(pool.map(Reader.stop, self._readers))
            self._readers = []
