"""Kafka topics as a source. The journal says where to resume; the group's offsets are kept only for lag tools."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

from rollhouse.errors import ChangeRefusedError
from rollhouse.ingest.sources.kafka_config import client_config, notes_on, schema_version
from rollhouse.ingest.sources.kafka_lag import lags
from rollhouse.ingest.sources.kafka_replay import KafkaLog
from rollhouse.ingest.sources.kafka_session import Session
from rollhouse.ingest.sources.reporting import SourceLogger
from rollhouse.ingest.sources.source import Log, Source
from rollhouse.ingest.writer import Writer
from rollhouse.project.kafka_tables import Subscription
from rollhouse.project.project import Project
from rollhouse.project.schema import Schema
from rollhouse.project.settings import SourceSettings
from rollhouse.reports import PartitionLag
from rollhouse.targets.target import Target


class KafkaSource(Source):
    """The topics that one table subscribes to."""

    kind = "kafka"

    def __init__(self, target: Target, project: Project, subscription: Subscription, schema: Schema) -> None:
        super().__init__(target, project, subscription.table)
        self.subscription, self._schema = subscription, schema

    @classmethod
    def declared(cls, target: Target, project: Project, schema: Schema) -> list["KafkaSource"]:
        subscriptions = (each for each in schema.subscriptions.values() if each.is_for_engine != cls.needs_reader)
        return [cls(target, project, each, schema) for each in subscriptions]

    @property
    def settings(self) -> SourceSettings:
        return self.project.settings.source(self.table)

    @cached_property
    def client_config(self) -> dict[str, Any]:
        return client_config(self.subscription, self.settings)

    @property
    def identity(self) -> object:
        return self.subscription, self.client_config

    @property
    def description(self) -> str:
        return f"{', '.join(self.subscription.topics)} from Kafka"

    def read(self, writer: Writer, logger: SourceLogger, stopping: threading.Event) -> None:
        with ThreadPoolExecutor(1, "rollhouse-prepare") as pool:
            pool.submit(writer.get_ready, self.table)  # If it fails, so does the first batch, which is reported.
            Session(self.target, self.project, self.subscription, writer, logger, stopping).run(self.client_config)

    def notes(self) -> list[str]:
        return notes_on(self.subscription)

    def lag(self) -> list[PartitionLag]:
        return lags(self.target.journal, self.project.settings, self.subscription)

    def log(self, *, allow_drop: bool) -> Log:
        schema = schema_version(self.subscription, self._schema.format_settings(self.table))
        return KafkaLog(self.target.journal, self.settings, self.subscription, allow_drop=allow_drop, schema=schema)


class EngineKafkaSource(KafkaSource):
    """Topics that a server's own Kafka engine reads."""

    kind = "engine"
    needs_reader = False

    def log(self, *, allow_drop: bool) -> Log:
        raise ChangeRefusedError(
            f"the engine reads {self.table} itself, so Rollhouse has no record of what it has read"
        )
