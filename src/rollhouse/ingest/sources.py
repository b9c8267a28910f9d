"""The Kafka readers of a project, kept in step with its schema."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from rollhouse.errors import WarehouseError
from rollhouse.ingest.avro import Registry
from rollhouse.ingest.kafka import KafkaReader
from rollhouse.ingest.writer import Writer
from rollhouse.project.schema import Schema
from rollhouse.sql.text import Name

log = logging.getLogger("rollhouse")


class Sources:
    def __init__(self, writer: Writer, read_schema: Callable[[], Schema]) -> None:
        self.is_running = False
        self._writer = writer
        self._read_schema = read_schema
        self._schema: Schema | None = None
        self._readers: dict[Name, KafkaReader] = {}
        self._registries: dict[str, Registry] = {}
        self._lock = threading.Lock()
        writer.registries = self._registry

    def start(self) -> None:
        schema = self._read_schema()
        live = self._writer.pipeline.tables
        if missing := [name for name in schema.pipeline.tables if name not in live]:
            if len(missing) == len(schema.pipeline.tables) or schema.sources.keys() & set(missing):
                raise WarehouseError(f"{missing[0]} is not in the warehouse yet; run `rollhouse apply` first")
            log.warning("%s is not in the warehouse yet; `rollhouse apply` creates it", missing[0])
        self.is_running = True
        self.follow(schema)

    def follow(self, schema: Schema | None = None) -> None:
        """Start and stop readers, so that they match the pauses and a schema which has been applied."""
        with self._lock:
            schema = self._schema = schema or self._schema
            if not (self.is_running and schema):
                return
            paused = self._writer.journal.all("paused source")
            wanted = {
                n: KafkaReader(self._writer, source) for n, source in schema.sources.items() if str(n) not in paused
            }
            for name in list(self._readers):
                if name not in wanted or not wanted[name].is_like(self._readers[name]):
                    self._readers.pop(name).stop()
            for name in wanted.keys() - self._readers.keys():
                source = wanted[name].source
                log.info("%s: reading %s from Kafka", name, ", ".join(source.topics))
                for note in source.notes:
                    log.warning("%s: %s", name, note)
                self._readers[name] = wanted[name]
                wanted[name].start()

    def stop(self) -> None:
        with self._lock, ThreadPoolExecutor() as pool:
            self.is_running = False
            list(pool.map(KafkaReader.stop, self._readers.values()))
            self._readers = {}

    def _registry(self, table: Name) -> Registry:
        self._schema = self._schema or self._read_schema()
        url = self._schema.sources[table].registry if table in self._schema.sources else ""
        return self._registries.setdefault(url, Registry(url))
