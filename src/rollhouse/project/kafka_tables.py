"""What a table with `ENGINE = Kafka` declares."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import re2

from rollhouse.sql.quoting import Name, literal, quote
from rollhouse.sql.statement import Statement

VIRTUAL_COLUMNS = {
    "_topic": "LowCardinality(String)",
    "_partition": "UInt64",
    "_offset": "UInt64",
    "_key": "String",
    "_timestamp": "Nullable(DateTime)",
    "_timestamp_ms": "Nullable(DateTime64(3))",
    "_headers.name": "Array(String)",
    "_headers.value": "Array(String)",
    # Always empty: an event with an error is a dead letter.
    "_error": "String",
    "_raw_message": "String",
}

_REQUIRED = ("kafka_broker_list", "kafka_topic_list", "kafka_group_name", "kafka_format")
_BETWEEN_TOPICS = re.compile(r",(?!\d*\})")
"""A comma, but not that of `{1,3}` in a pattern."""
_CLIENT_SETTINGS = {
    "kafka_client_id": "client.id",
    "kafka_security_protocol": "security.protocol",
    "kafka_sasl_mechanism": "sasl.mechanism",
    "kafka_sasl_username": "sasl.username",
    "kafka_sasl_password": "sasl.password",
}


@dataclass(frozen=True)
class FormatSettings:
    """What a Kafka table says to its format."""

    values: Mapping[str, str] = field(default_factory=dict, repr=False)
    folders: tuple[Path, ...] = ()
    """Where a file that a setting names may be. The first is the project's folder."""


@dataclass(frozen=True)
class Subscription:
    """The Kafka topics from which one table gets its events, and how to read them."""

    table: Name
    brokers: str
    topics: tuple[str, ...]
    """Names, and patterns, which start with `^`."""
    group: str
    format: str
    """`kafka_format`, as it was written. Empty if no table gives one, which means JSON."""
    client: Mapping[str, str] = field(repr=False)
    """librdkafka properties."""
    settings: Mapping[str, str] = field(repr=False)
    """The table's other settings, some of which its format may read."""
    has_more_arguments: bool = False
    """Whether `Kafka(...)` has arguments after the format, other than a schema."""
    engine_table: Statement | None = field(default=None, repr=False, compare=False)
    """The Kafka table to create on the server, if the engine reads the topics itself."""
    notes: tuple[str, ...] = field(default=(), compare=False)
    """What a plan and the log of `run` should say about it."""
    ignores_group_offsets: bool = False
    """Whether a partition that has no checkpoint is read from its start."""
    declared: Statement | None = field(default=None, repr=False, compare=False)
    """The Kafka table, to be shown in place of the Null table that is deployed for it."""

    @property
    def is_for_engine(self) -> bool:
        return self.engine_table is not None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(topic for topic in self.topics if not topic.startswith("^"))

    @property
    def patterns(self) -> tuple[str, ...]:
        return tuple(topic for topic in self.topics if topic.startswith("^"))

    def matching(self, topics: Iterable[str]) -> list[str]:
        """Return those of `topics` that a pattern matches, in order.

        Kafka and its tools start the names of their own topics with `_`. Only a pattern that does so too matches them.
        """
        patterns = [(_compiled(each), each.lstrip("^(").startswith("_")) for each in self.patterns]
        return sorted(
            topic
            for topic in topics
            if any(each.match(topic) for each, is_internal in patterns if is_internal or not topic.startswith("_"))
        )

    @classmethod
    def for_engine(cls, table: Statement) -> "Subscription":
        """Read a table that is left to the engine. Any format and any setting will do, since Rollhouse uses none."""
        if brokers := os.environ.get("ROLLHOUSE_KAFKA_BROKERS"):
            table = overridden(table, {"kafka_broker_list": brokers})
        words = table.engine_words
        source = cls._of(table.with_settings({"kafka_format": "JSONEachRow"})) if len(words) != 1 else None
        source = source or cls(table.name, "", (), "", "", {}, {})
        return replace(source, topics=source.names, settings={}, has_more_arguments=False, engine_table=table)

    @classmethod
    def of(cls, table: Statement) -> "Subscription":
        """Read a table whose topics Rollhouse reads. Raises ValueError for a missing setting or a broken pattern."""
        source = cls._of(table)
        for pattern in source.patterns:
            _compiled(pattern)
        return source

    @classmethod
    def _of(cls, table: Statement) -> "Subscription":
        settings, words = declared_settings(table), table.engine_words
        if missing := [name for name in _REQUIRED if not settings.get(name, "").strip()]:
            raise ValueError(f"a Kafka table needs the setting {', '.join(missing)}")
        brokers, topics, group, format = (settings.pop(name) for name in _REQUIRED)
        client = {key: settings.pop(name) for name, key in _CLIENT_SETTINGS.items() if name in settings}
        names = tuple(dict.fromkeys(filter(None, map(str.strip, _BETWEEN_TOPICS.split(topics)))))
        # After the format come the row delimiter and the schema.
        more = words[len(_REQUIRED) :]
        if more[1:] and more[1]:
            settings, more = {"kafka_schema": more[1]} | settings, more[2:]
        return cls(table.name, brokers, names, group, format, client, settings, bool(more), declared=table)


def declared_settings(table: Statement) -> dict[str, str]:
    """Return the settings of a Kafka table, with those that are written as its engine's first arguments."""
    words = table.engine_words
    settings = {name.lower(): str(value) for name, value in table.settings.items()}
    return dict(zip(_REQUIRED, words if len(words) > 1 else [], strict=False)) | settings


def overridden(table: Statement, settings: Mapping[str, str]) -> Statement:
    """Return a Kafka table with other settings. ClickHouse refuses one that is both an argument and in SETTINGS."""
    if not settings:
        return table
    written = {name: value for name, value in table.settings.items() if name.lower() not in settings}
    arguments, rest = [each.sql for each in table.engine_arguments], dict(settings)
    for n, name in enumerate(_REQUIRED[: len(arguments)] if len(arguments) > 1 else ()):
        arguments[n] = literal(rest.pop(name)) if name in rest else literal(table.engine_words[n])
    table = table.with_engine(f"Kafka({', '.join(arguments)})" if arguments else "Kafka")
    return table.with_settings(written | rest) if written or rest else table


def _compiled(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        why = error.args[0].decode(errors="replace")
        raise ValueError(f"{pattern} in kafka_topic_list is not a regular expression that RE2 reads: {why}") from None


def as_null_table(table: Statement) -> Statement:
    """Return the Null table that is deployed in place of a Kafka table.

    The virtual columns become MATERIALIZED ones, which `*` leaves out too.
    """
    return table.as_null_table(
        [
            f"{quote(name)} {type} MATERIALIZED defaultValueOfTypeName('{type}')"
            for name, type in VIRTUAL_COLUMNS.items()
        ]
    )
