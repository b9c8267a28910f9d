"""The objects that an `[[aggregates]]` entry declares."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from rollhouse.errors import SettingsError
from rollhouse.event_sourcing.state_schema import Scalar, StateSchema, read_state_schema
from rollhouse.model.pipeline import FEEDER_PREFIX
from rollhouse.project import overrides, unique
from rollhouse.project.kafka_tables import Subscription
from rollhouse.project.overrides import BROKERS, GROUP, TOPICS
from rollhouse.project.plugin import GeneratedSource
from rollhouse.project.settings import FILE, AggregateSettings, Settings
from rollhouse.sql import exact_json
from rollhouse.sql.engine import Engine
from rollhouse.sql.quoting import Name, literal, quote, quote_all

FORMAT = "rollhouse-format:1"
COLUMNS = {
    "id": ("String", "id"),
    "tenant_id": ("String", "payload.ref.tenantId"),
    "aggregate_id": ("String", "payload.ref.id"),
    "version": ("UInt64", "payload.version"),
    "commit_time": ("DateTime64(3, 'UTC')", "payload.commitTime"),
    "owner_id": ("String", "payload.scope.ownerId"),
    "space_id": ("String", "payload.scope.spaceId"),
    "deleted": ("Bool", "payload.deleted"),
    "command_id": ("String", "payload.commandId"),
    "request_id": ("String", "payload.requestId"),
    "command_type": ("LowCardinality(String)", "payload.commandType"),
    "correlation_id": ("String", "payload.causation.correlationId"),
    "causation_id": ("String", "payload.causation.causationId"),
    "operator_id": ("String", "payload.operator.id"),
    "operator_tenant_id": ("String", "payload.operator.tenantId"),
    "state": ("String", "payload.state.state"),
    "state_fingerprint": ("LowCardinality(String)", "payload.state.schemaFingerprint"),
    "headers": ("Map(String, String)", "payload.headers"),
    "events": ("Array(Tuple(name String, revision UInt32, body String))", "payload.events"),
}
"""A commit's columns, each with its type and its path in the commit's JSON."""
REQUIRED = ("aggregate_id", "version", "commit_time")

_T = TypeVar("_T")
_OF_STATE = [name for name in COLUMNS if name not in ("headers", "events")]
_OF_EVENTS = [name for name in _OF_STATE if not name.startswith("state")]
_OF_FLAT = _OF_STATE[:8]
_EMPTY = {"Bool": "false", "Map": "map()", "Array": "[]"}


@dataclass(frozen=True)
class Aggregate:
    """An `[[aggregates]]` entry, together with the schema of its state."""

    settings: AggregateSettings
    database: str
    state: StateSchema

    @classmethod
    def all(cls, project: Path, settings: Settings) -> list["Aggregate"]:
        try:
            folder = real_folder(project)
            return [
                cls(each, settings.database, read_state_schema(folder, each.state_schema))
                for each in settings.aggregates
            ]
        except SettingsError as error:
            raise SettingsError(f"{FILE}: aggregates: {error}") from None

    def __post_init__(self) -> None:
        for path in (tuple(each.split(".")[1:]) for each in self.settings.sensitive if each.startswith("state.")):
            if self.state.paths and path[:1] not in self.state.paths:
                raise SettingsError(f"sensitive: the state has no property {path[0]!r}")

    @property
    def tables(self) -> dict[str, Name]:
        """Its tables and its flat view, by their role."""
        roles = ("state_events", "state", "events", "state_flat") if self.settings.history else ("state", "state_flat")
        return {role: Name(self.database, f"{self.settings.prefix}_{role}") for role in roles}

    @property
    def base(self) -> Name:
        """The table that commits are written to."""
        return Name(self.database, self.settings.base)

    def subscription(self, settings: Settings) -> Subscription | None:
        """Return how its topics are read, if it has any."""
        each = self.settings
        if not (each.topic or settings.source(self.base).topics):
            return None
        declared = {BROKERS: each.brokers, TOPICS: each.topic or "", GROUP: each.group or f"rollhouse-{each.prefix}"}
        found = declared | overrides.kafka_overrides(settings, self.base, declared)
        notes = overrides.notes_on_rivals(settings, self.base, declared)
        return Subscription(
            self.base,
            found[BROKERS],
            topics_of(settings, each),
            found[GROUP],
            "",
            {},
            {},
            notes=notes,
            ignores_group_offsets=True,
        )

    @cached_property
    def flat_columns(self) -> dict[str, Scalar]:
        """The columns that `state_flat` has for the state's properties. One whose name is taken gets a prefix."""
        taken = {*_OF_STATE, *(scalar.name for scalar in self.state.scalars)}
        columns = {}
        for scalar in self.state.scalars:
            name = scalar.name
            while name in (taken if name != scalar.name else _OF_STATE):
                name = f"state_{name}"
            taken.add(name)
            columns[name] = scalar
        return columns

    def sensitive_in(self, role: str) -> dict[tuple[str, ...], int]:
        """Return the sensitive paths in one table, each from its column on, with how many last characters may show."""
        named = [tuple(path.split(".")) for path in self.settings.sensitive]
        of_state = {**self.state.sensitive, **{path[1:]: 0 for path in named if path[0] == "state"}}
        columns = {"state_events": ("body", "headers"), "events": ("body",)}.get(role, ())
        return self.paths_in(of_state, role) | {path: 0 for path in named if path[0] in columns}

    def paths_in(self, by_path: Mapping[tuple[str, ...], _T], role: str) -> dict[tuple[str, ...], _T]:
        """Turn paths inside the state into paths that start with a column of the table that has this `role`."""
        if role == "state_flat":
            return {(name,): by_path[each.name,] for name, each in self.flat_columns.items() if (each.name,) in by_path}
        return {("state", *path): value for path, value in by_path.items() if role != "events"}

    def generate(self, engine: Engine, settings: Settings) -> GeneratedSource:
        """Return the aggregate's tables and views, with those that recognise a commit which comes again."""
        key = settings.source(self.base).unique
        assert key
        statements = [*self._statements(engine), *unique.statements(self.base, key)]
        return GeneratedSource(self.base, statements, self.subscription(settings))

    def _statements(self, engine: Engine) -> Iterator[str]:
        tables, comment = self.tables, f"COMMENT '{FORMAT}'"
        ttl = self.settings.history_ttl
        history = (
            "ENGINE = ReplacingMergeTree PARTITION BY toYYYYMM(commit_time) ORDER BY (tenant_id, aggregate_id, {}) "
        )
        history += f"TTL toDateTime(commit_time) + INTERVAL {ttl} SECOND {comment}" if ttl else comment
        yield (
            f"CREATE TABLE {tables['state'].sql} ({_declared(_OF_STATE)}) "
            f"ENGINE = ReplacingMergeTree(version) ORDER BY (tenant_id, aggregate_id) {comment}"
        )
        yield self._flat(engine)
        if not self.settings.history:
            return
        yield f"CREATE TABLE {self.base.sql} ({_declared(list(COLUMNS))}) {history.format('version')}"
        yield (
            f"CREATE TABLE {tables['events'].sql} ({_declared(_OF_EVENTS)}, sequence UInt32, "
            "event_name LowCardinality(String), event_revision UInt32, body String) "
            f"{history.format('version, sequence')}"
        )
        yield f"{_view(tables['state'])} SELECT {quote_all(_OF_STATE)} FROM {self.base.sql}"
        yield (
            f"{_view(tables['events'])} SELECT {quote_all(_OF_EVENTS)}, sequence, event.1 AS event_name, "
            f"event.2 AS event_revision, event.3 AS body FROM {self.base.sql} "
            "ARRAY JOIN events AS event, arrayEnumerate(events) AS sequence"
        )

    def is_superseded(self, engine: Engine) -> bool:
        """Tell whether the deployed flat view once had this definition, and has since got a newer one."""
        return self._fingerprint in self._deployed_flat(engine)[0][:-1]

    @cached_property
    def _flat_select(self) -> str:
        columns = [
            quote_all(_OF_FLAT),
            *(f"{_value(each)} AS {quote(name)}" for name, each in self.flat_columns.items()),
        ]
        return f"SELECT {', '.join(columns)} FROM {self.tables['state'].sql} FINAL"

    @property
    def _fingerprint(self) -> str:
        return hashlib.sha256(self._flat_select.encode(errors="replace")).hexdigest()[:16]

    def _flat(self, engine: Engine) -> str:
        """Return the flat view's CREATE, or the deployed one if that is newer.

        The view's comment lists the fingerprints of all the definitions that it has had, the present one last.
        """
        fingerprints, deployed = self._deployed_flat(engine)
        if self._fingerprint in fingerprints[:-1]:
            return deployed
        comment = " ".join([FORMAT, *dict.fromkeys([*fingerprints, self._fingerprint])])
        return f"CREATE VIEW {self.tables['state_flat'].sql} AS ({self._flat_select}) COMMENT {literal(comment)}"

    def _deployed_flat(self, engine: Engine) -> tuple[list[str], str]:
        database, name = map(literal, self.tables["state_flat"])
        query = f"SELECT comment, create_table_query FROM system.tables WHERE database = {database} AND name = {name}"
        comment, definition = next(iter(engine.rows(query)), ("", ""))
        return re.findall(r"\b[0-9a-f]{16}\b", comment), definition


def real_folder(project: Path) -> Path:
    """Return the folder that holds the user's `rollhouse.toml`. A scratch project has only a link to that file."""
    return (project / FILE).resolve().parent


def _declared(names: list[str]) -> str:
    def default(name: str) -> str:
        return "" if name in REQUIRED else f" DEFAULT {_EMPTY.get(COLUMNS[name][0].partition('(')[0], literal(''))}"

    return ", ".join(f"{name} {COLUMNS[name][0]}{default(name)}" for name in names)


def topics_of(settings: Settings, aggregate: AggregateSettings) -> tuple[str, ...]:
    """Return the topics of an aggregate. Its source's settings win over its own."""
    listed = ",".join(settings.source(Name(settings.database, aggregate.base)).topics) or aggregate.topic or ""
    topics = tuple(dict.fromkeys(filter(None, map(str.strip, listed.split(",")))))
    if wrong := [each for each in topics if not re.fullmatch(r"[\w.-]+", each)]:
        raise SettingsError(f"{FILE}: {aggregate.prefix} reads topics by name, and {wrong[0]!r:.60} is not one")
    return topics


def _view(table: Name) -> str:
    return f"CREATE MATERIALIZED VIEW {Name(table.database, FEEDER_PREFIX + table.table).sql} TO {table.sql} AS"


def _value(scalar: Scalar) -> str:
    """Return the SQL that extracts a property from `state`. A value of the wrong type counts as missing."""
    name, nullable = literal(scalar.name), literal(f"Nullable({scalar.type})")
    name = f"if(JSONHas(state, {name}), {name}, {literal(scalar.alias)})" if scalar.alias else name
    value = f"JSONExtract(state, {name}, {nullable})"
    if scalar.scale is not None:
        digits = f"toDecimal256OrNull({exact_json.text_at('state', name)}, {scalar.scale + 1})"
        value = f"toDecimal128OrNull(toString(round({digits}, {scalar.scale})), {scalar.scale})"
    if scalar.default is not None:
        default = f"accurateCastOrNull({literal(str(scalar.default))}, {literal(scalar.type)})"
        value = f"if(JSONHas(state, {name}), {value}, {default})"
    return value if scalar.nullable else f"ifNull({value}, defaultValueOfTypeName({literal(scalar.type)}))"
