"""The settings in `rollhouse.toml`. The docstrings of the fields become docs/reference/settings.md."""

import os
import re
import zoneinfo
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, PrivateAttr, TypeAdapter, ValidationError, field_validator, model_validator

from rollhouse.errors import SettingsError, UnknownNameError
from rollhouse.project.service_settings import AlertSettings, HttpSettings, QuerySettings
from rollhouse.project.toml import Names, Seconds, Section, read_toml
from rollhouse.sql.quoting import Name

FILE = "rollhouse.toml"
VERSION, DELETED = "_version", "_deleted"
"""The fields that an envelope adds to the row of a change event."""


_FOR_BROKERS = dict.fromkeys(["broker", "kafka_broker_list", "bootstrap_servers"], "brokers")
_Filled = Annotated[str, Field(pattern=r"\S")]
_SomeNames = Annotated[list[_Filled], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]


class Unique(Section):
    """Drops an event whose key the table has already taken."""

    key: Names = Field(min_length=1)
    """The columns that identify an event."""
    within: Seconds | None = None
    """How long a key is remembered after its first arrival. For ever if unset."""


class SourceSettings(Section):
    """How the events for one table are read."""

    other_names: ClassVar[dict[str, str]] = {
        **_FOR_BROKERS,
        **dict.fromkeys(["topic", "kafka_topic_list"], "topics"),
        **dict.fromkeys(["group_id", "kafka_group_name"], "group"),
    }

    files: Names = []
    """The files that `run` follows, as in `"in/*.csv"`, `"/var/log/app/**/*.log"` or `"s3://bucket/prefix/*"`."""
    format: str | None = None
    """The format of its files, and of bodies of no known Content-Type, as for `load --format`. Detected if unset."""
    encoding: str | None = None
    """The encoding of its files. Detected if unset."""
    header: bool = True
    """`false` if its CSV files have no header, and their cells are the columns in order."""
    finished_after: Seconds | None = None
    """How long a followed file must be still before a last line without a line end is taken. Never if unset."""
    records: str | None = Field(default=None, min_length=1)
    """The field whose array holds the events in a wrapped body, message or file, as in `"batch"` or `"data.items"`."""
    fields: dict[str, str] = {}
    """The field that fills a column, in place of the column's own name, as in `{ user_id = "payload.user.id" }`."""
    envelope: Literal["none", "debezium"] = "none"
    """`"debezium"` reads each JSON or Avro event as a change event, and fills `_version` and `_deleted` from it."""
    encodings: dict[str, str] = {}
    """For change events without a schema, how a column's values are written: `days`, `milliseconds`, `microseconds`,
    `nanoseconds`, `decimal(SCALE)` or `bytes` in base64, or `plain`. As in `{ amount = "decimal(2)" }`."""
    primary_key: Names = []
    """For change events, the columns of the primary key in the database. If unset, a JSON message's key names them,
    or else the sorting key."""
    date_order: Literal["unset", "dmy", "mdy"] = "unset"
    """Whether `03/01/2026` starts with the day or the month. While it is unset, such a date is a dead letter."""
    decimal_mark: Literal["unset", ".", ","] = "unset"
    """How to read `1,234`. With `","`, the cell `1.234` is 1234."""
    missing_fields: Literal["default", "reject"] = "default"
    """Whether an event may leave out a column that has no DEFAULT and is not Nullable."""
    unknown_fields: Literal["ignore", "reject"] = "ignore"
    """Whether an event may have a field that no column takes."""
    brokers: _SomeNames = Field(default=[], min_length=1)
    """The Kafka brokers, in the place of the table's `kafka_broker_list` or the aggregate's `brokers`."""
    topics: _SomeNames = Field(default=[], min_length=1)
    """The topics, in the place of the table's `kafka_topic_list` or the aggregate's `topic`."""
    group: str | None = Field(default=None, min_length=1)
    """The consumer group, in the place of the table's `kafka_group_name` or the aggregate's `group`."""
    on_log_reset: Literal["stop", "earliest"] = "stop"
    """What to do when a topic was recreated, is on another cluster, or ends before the checkpoint."""
    mirror_clusters: Names = []
    """The ids of Kafka clusters whose topics are copies with the same offsets, so that the checkpoint holds there."""
    kafka: dict[str, str | int | bool] = Field(default={}, repr=False)
    """More librdkafka properties, as in `{ "ssl.ca.location" = "ca.pem" }`."""
    batch_size: int = Field(default=100_000, gt=0)
    """The most Kafka messages in one batch."""
    batch_seconds: float = Field(default=0.01, ge=0, le=60)
    """The shortest time between two commits from Kafka under light traffic."""
    max_silence: Seconds | None = None
    """`status` reports a problem when no event has come for this long. Never if unset."""
    unique: Unique | None = None
    reader: Literal["rollhouse", "engine"] = "rollhouse"
    """On a server, who reads the Kafka topic. The engine's own reader is at least once."""
    dead_letters: bool = True
    """Whether the messages that the engine's own reader cannot parse become dead letters."""
    other_writers: bool = False
    """Whether other applications insert into this table on the server."""
    cut_over: str | None = None
    """With `other_writers`, the column that holds each row's time of arrival. Needed before ClickHouse 26.8."""

    @field_validator("encodings")
    @classmethod
    def _known_encodings(cls, encodings: dict[str, str]) -> dict[str, str]:
        encodings = {column: "".join(text.lower().split()) for column, text in encodings.items()}
        for column, text in encodings.items():
            if not re.fullmatch(r"days|(milli|micro|nano)seconds|decimal\(\d\d?\)|bytes|plain", text):
                known = "days, milliseconds, microseconds, nanoseconds, decimal(SCALE), bytes or plain"
                raise ValueError(f"{column}: {text!r:.60} is not an encoding; write {known}")
        return encodings

    @model_validator(mode="after")
    def _fits_its_envelope_and_reader(self) -> "SourceSettings":
        self.check_combination()
        return self

    def check_combination(self) -> None:
        """Raise ValueError if two of the settings contradict each other."""
        if self.reader == "engine" and self.records:
            raise ValueError("records needs Rollhouse's own reader")
        if self.envelope == "none":
            if self.encodings or self.primary_key:
                raise ValueError('encodings and primary_key have no effect without envelope = "debezium"')
        elif self.reader == "engine":
            raise ValueError("an envelope needs Rollhouse's own reader")
        elif outside := [path for path in self.fields.values() if re.match(r"(payload|before|after|source)\.", path)]:
            raise ValueError(f"with an envelope, fields names those of the row alone, and not {outside[0]!r:.60}")
        elif self.unique and VERSION not in (self.fields.get(name, name) for name in self.unique.key):
            raise ValueError(f"unique would drop each row's updates; add {VERSION} to its key")


class _SourceOverrides(SourceSettings):
    """Some of a source's settings. `false` unsets one. They are checked together once they are merged."""

    @field_validator(
        "unique", "max_silence", "finished_after", "records", "format", "encoding", "cut_over", mode="before"
    )
    @classmethod
    def _false_unsets(cls, value: Any) -> Any:
        return None if value is False else value

    def check_combination(self) -> None:
        pass


def _by_full_name(sections: Any) -> Any:
    """TOML reads `[sources.demo.events]` as a table `events` inside a table `demo`."""
    if not isinstance(sections, dict):
        return sections
    own = SourceSettings.model_fields.keys() - {"brokers", "topics", "group"}  # Tables have long had these names.
    sources: dict[str, Any] = {}
    for name, section in sections.items():
        keys = section.items() if isinstance(section, dict) else ()
        is_database = keys and all(isinstance(value, dict) and key.lower() not in own for key, value in keys)
        sources |= {f"{name}.{table}": value for table, value in keys} if is_database else {name: section}
    return sources


def _source_overrides(sections: Any) -> dict[str, dict[str, Any]]:
    found = TypeAdapter(dict[str, _SourceOverrides]).validate_python(_by_full_name(sections))
    return {name: {key: getattr(each, key) for key in each.model_fields_set} for name, each in found.items()}


class AggregateSettings(Section):
    """An event-sourced aggregate whose commits are kept in ClickHouse."""

    context: str = Field(pattern=r"^[A-Za-z][\w.-]*$")
    """The bounded context. The tables are named `<context>_<name>_...`, in lower case."""
    name: str = Field(pattern=r"^[A-Za-z][\w.-]*$")
    """The aggregate's name."""
    service: str | None = None
    """The service's name, for `wow_catalog`. The context if unset."""
    state_schema: str | None = None
    """The shape of the state: a JSON Schema file, or a pydantic model as `module:Class`."""
    ownership: list[Literal["tenant", "owner", "space"]] = ["tenant"]
    """Which of the claims `tenant`, `owner` and `space` scope the aggregate's datasets and its writers."""
    sensitive: list[Annotated[str, Field(pattern=r"^(state|body|headers)\..")]] = []
    """More values to mask, as in `["state.note", "body.payer.iban", "headers.ip"]`."""
    events: dict[str, int] = {}
    """Each event's revision, for `wow_catalog`."""
    history: bool = True
    """`false` keeps only the tables `state` and `state_flat`."""
    history_ttl: Seconds | None = None
    """How long `state_events` and `events` keep a commit. For ever if unset."""
    deduplication_window: Seconds | None = None
    """How long after its arrival a commit is recognised, at about 20 bytes each. For ever if unset."""
    batch_size: int = Field(default=10_000, gt=0)
    """The most commits that one batch takes from a topic or an application."""
    ddl: Literal["auto", "validate", "none"] = "auto"
    """Whether missing tables are created, fail the writes, or are not looked for."""
    topic: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """A Kafka topic to read commits from."""
    brokers: str = "127.0.0.1:9092"
    """The topic's brokers."""
    group: str | None = None
    """The topic's consumer group. `rollhouse-<context>_<name>` if unset."""
    application: str | None = Field(default=None, pattern=r"^[\w.]+:\w+$")
    """An `eventsourcing` application to read commits from, as `module:Class` or a function that makes one."""

    @model_validator(mode="after")
    def _has_what_expires(self) -> "AggregateSettings":
        if self.history_ttl and not self.history:
            raise ValueError("history_ttl has no effect with history = false")
        return self

    @property
    def prefix(self) -> str:
        return re.sub(r"\W", "_", f"{self.context}_{self.name}").lower()

    @property
    def base(self) -> str:
        """The table that commits are written to."""
        return f"{self.prefix}_{'state_events' if self.history else 'state'}"


class FromEnvironment(Section):
    """A placeholder's value that is read from the environment."""

    env: str = Field(min_length=1)
    default: str | None = None


def _placeholder_values(values: Any) -> Any:
    """Take numbers as text, and show a mistake without the value, which may be a secret."""
    if not isinstance(values, dict) or not all(text.strip() and "\n" not in text for text in values):
        raise ValueError('should be a table whose keys are texts of one line, as in "${DB}" = "shop"')
    found: dict[str, str | FromEnvironment] = {}
    for text, value in values.items():
        try:
            is_plain = isinstance(value, str | int | float)
            found[text] = (
                (str(value).lower() if isinstance(value, bool) else str(value))
                if is_plain
                else FromEnvironment.model_validate(value)
            )
        except ValidationError:
            raise ValueError(f'{text:.80} needs a text, or {{ env = "NAME" }}; put the key in quotes') from None
    return found


Placeholders = Annotated[dict[str, str | FromEnvironment], BeforeValidator(_placeholder_values)]


class TargetSettings(Section):
    """A ClickHouse server or cluster to deploy to."""

    other_names: ClassVar[dict[str, str]] = _FOR_BROKERS
    _name: str = PrivateAttr("")

    url: str = Field(repr=False)
    """The server's HTTP address, with the user. The password goes in `ROLLHOUSE_PASSWORD`."""
    cluster: str | None = None
    """The cluster to create tables on. Without it, new tables are not replicated."""
    ca_cert: str | None = None
    """A PEM file that the server's certificate is checked against. The system's certificates if unset."""
    timeout_seconds: float = Field(default=300, gt=0)
    """How long one request may take."""
    retry_seconds: float = Field(default=60, ge=0, le=600)
    """How long a command retries after no answer, too many parts, a read-only replica or a lack of memory. `run` never
    gives up."""
    lease_seconds: float = Field(default=20, ge=1)
    """How long a worker that holds the fence may be silent before another takes over."""
    placeholders: Placeholders = Field(default={}, repr=False)
    """Values for this target, in the place of the project's."""
    database: str | None = Field(default=None, min_length=1)
    """The database, in the place of the project's. On a server, each database is a project with its own state."""
    brokers: _SomeNames = Field(default=[], min_length=1)
    """The brokers of every Kafka table and aggregate."""
    group_suffix: str = ""
    """Added to the name of every consumer group, as in `"-staging"`."""
    sources: Annotated[dict[str, dict[str, Any]], BeforeValidator(_source_overrides)] = Field(default={}, repr=False)
    """`[targets.NAME.sources.TABLE]` takes any setting of `[sources.TABLE]`, in its place. `false` unsets one."""

    @model_validator(mode="before")
    @classmethod
    def _nothing_of_one_source(cls, values: Any) -> Any:
        for key in (str(each).lower().replace("-", "_") for each in values) if isinstance(values, dict) else ():
            key = {"groups": "group", **SourceSettings.other_names}.get(key, key)
            if key in SourceSettings.model_fields.keys() - cls.model_fields.keys():
                for_all = '; group_suffix = "-staging" renames every group' * (key == "group")
                raise ValueError(f"{key} is set for each table, under [targets.NAME.sources.TABLE]{for_all}")
        return values

    @property
    def name(self) -> str:
        """Its name in the file, once it is chosen. Empty for ROLLHOUSE_URL."""
        return self._name

    @property
    def server(self) -> str:
        """The host and port of `url`."""
        return urlsplit(self.url).netloc.rpartition("@")[2].lower()


class Settings(Section):
    """The settings of a project."""

    database: str = Field(default="default", min_length=1)
    """The database of names that are written without one."""
    schema_paths: Names = Field(default=["schema"], min_length=1)
    """The folders and files of SQL, from the project's folder. They are played in this order."""
    placeholders: Placeholders = Field(default={}, repr=False)
    """Text to replace in the SQL, as in `{ "${DB}" = "shop", "?KEY" = { env = "KEY", default = "" } }`."""
    timezone: str = "UTC"
    """The zone of day buckets, and of times without an offset. The first `apply` fixes it."""
    fsync: bool = True
    """`false` is faster for small batches. A killed process still loses nothing; a power cut may."""
    keep_replaced_days: float = Field(default=7, ge=0, le=36500)
    """How long replaced and dropped tables are kept in the database `rollhouse_replaced`."""
    max_lag_seconds: float = Field(default=60, gt=0)
    """`status` reports a problem when a Kafka partition is further behind than this."""
    verify_every: Seconds | None = None
    """How often `run` verifies the rollups. Never if unset."""
    verify_window: Seconds = 86400
    """How far back a scheduled verification compares."""
    renamed: dict[str, dict[str, str]] = {}
    """For each table, its renamed columns, as `new = "old"`."""
    renamed_tables: dict[str, _Filled] = {}
    """Renamed tables and views, as `new = "old"`. Each keeps its rows, checkpoints, keys and history."""
    http: HttpSettings = HttpSettings()
    queries: QuerySettings = QuerySettings()
    alerts: AlertSettings = AlertSettings()
    sources: dict[str, SourceSettings] = {}
    targets: dict[str, TargetSettings] = {}
    aggregates: list[AggregateSettings] = []

    @field_validator("aggregates", mode="before")
    @classmethod
    def _one_or_several(cls, aggregates: Any) -> Any:
        return [aggregates] if isinstance(aggregates, dict) else aggregates

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, zone: str) -> str:
        return known_zone(zone)

    @field_validator("sources", mode="before")
    @classmethod
    def _sources_with_a_database(cls, sections: Any) -> Any:
        return _by_full_name(sections)

    @field_validator("renamed", mode="before")
    @classmethod
    def _renamed_with_a_database(cls, tables: Any) -> Any:
        found: dict[str, Any] = {}
        for name, section in tables.items() if isinstance(tables, dict) else ():
            is_database = isinstance(section, dict) and all(isinstance(value, dict) for value in section.values())
            found |= {f"{name}.{table}": value for table, value in section.items()} if is_database else {name: section}
        return found if isinstance(tables, dict) else tables

    @field_validator("renamed_tables", mode="before")
    @classmethod
    def _renamed_tables_with_a_database(cls, tables: Any) -> Any:
        found: dict[str, Any] = {}
        for name, old in tables.items() if isinstance(tables, dict) else ():
            found |= {f"{name}.{table}": each for table, each in old.items()} if isinstance(old, dict) else {name: old}
        return found if isinstance(tables, dict) else tables

    def name(self, text: str) -> Name:
        return Name.parse(text, self.database)

    def later_names(self, name: Name) -> list[Name]:
        """Return the names that `renamed_tables` gives an object, one after the other."""
        new_names, found = {self.name(old): self.name(new) for new, old in self.renamed_tables.items()}, []
        while name in new_names:
            found.append(name := new_names.pop(name))
        return found

    def source(self, table: Name) -> SourceSettings:
        """Return the settings for a table's events. An `[[aggregates]]` entry implies `unique` and `batch_size`.

        Until `apply` has renamed a table, it takes events under its old name, with the settings of its new one.
        """
        names = table, *self.later_names(table)
        source = next((v for n in names for k, v in self.sources.items() if self.name(k) == n), _DEFAULT_SOURCE)
        if aggregate := self.aggregate(table):
            key = ["tenant_id", "aggregate_id", "version"]
            unique = Unique.model_construct(key=key, within=aggregate.deduplication_window)
            return source.model_copy(update={"unique": unique, "batch_size": aggregate.batch_size})
        return source

    def aggregate(self, table: Name) -> AggregateSettings | None:
        """Return the aggregate whose commits `table` takes, if there is one."""
        return next((each for each in self.aggregates if Name(self.database, each.base) == table), None)


def read_settings(project: Path) -> Settings:
    path = project / FILE
    return _read(path, path.read_bytes()) if path.exists() else _DEFAULTS


def choose_target(project: Path, name: str | None) -> TargetSettings | None:
    """Return the target that a command is for, or None for the embedded engine.

    `name` wins over ROLLHOUSE_TARGET, and either of them over ROLLHOUSE_URL.
    """
    name = name or os.environ.get("ROLLHOUSE_TARGET")
    if not name:
        return TargetSettings(url=url) if (url := os.environ.get("ROLLHOUSE_URL")) else None
    if name == "embedded":
        return None
    settings = read_settings(project)
    targets = settings.targets
    if name not in targets:
        raise SettingsError(str(UnknownNameError.among("target", name, targets, f"declare [targets.NAME] in {FILE}")))
    chosen = targets[name].model_copy(update={"database": None} if targets[name].database == settings.database else {})
    chosen._name = name
    return chosen


def known_zone(zone: str) -> str:
    """Return a time zone's name in its proper letter case. Raises ValueError if there is no such zone."""
    if zone == "UTC":
        return zone
    if zone.lower() not in zone_names():
        raise ValueError(f"{zone!r:.60} is not a time zone; write a name such as UTC or Europe/Prague")
    return zone_names()[zone.lower()]


@cache
def zone_names() -> dict[str, str]:
    """Return the name of each time zone, by that name in lower case."""
    return {known.lower(): known for known in zoneinfo.available_timezones() - {"localtime", "Factory"}}


@lru_cache(maxsize=8)
def _read(path: Path, content: bytes) -> Settings:
    return read_toml(Settings, path, f"{FILE}: ")


_DEFAULTS = Settings()
_DEFAULT_SOURCE = SourceSettings()
