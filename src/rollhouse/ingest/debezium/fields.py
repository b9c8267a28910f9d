"""Which column each field of a change event's row fills, and how its values are encoded."""

import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rollhouse.ingest.debezium import values
from rollhouse.ingest.debezium.values import Encoding
from rollhouse.ingest.field_matching import Matcher
from rollhouse.model.keys import replacing_keys
from rollhouse.model.pipeline import Pipeline, Table
from rollhouse.project.settings import DELETED, VERSION, SourceSettings
from rollhouse.sql.columns import Column
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.quoting import literal

ADDED = (VERSION, DELETED)


@dataclass(frozen=True)
class Destination:
    """A table that takes change events."""

    engine: LocalEngine
    pipeline: Pipeline
    table: Table
    settings: SourceSettings
    matcher: Matcher

    @cached_property
    def key_columns(self) -> set[str]:
        return replacing_keys(self.pipeline, self.table)

    @cached_property
    def zeros(self) -> dict[str, str]:
        """The JSON of the zero of each column that a row has to fill."""
        needed = [each for each in self.table.insertable if not (each.default or each.type.nullable)]
        zeros = ", ".join(f"toJSONString(defaultValueOfTypeName({literal(each.type.sql)}))" for each in needed)
        found = self.engine.value(f"SELECT [{zeros}] SETTINGS date_time_output_format = 'iso'")
        return {each.name: zero for each, zero in zip(needed, found, strict=True)}


@dataclass
class Fields:
    """The fields in the rows of one batch."""

    destination: Destination
    is_decoded: bool
    """Whether the format has decoded the values by a schema of its own, as Avro does."""
    message_key: Collection[str]
    """The fields of the messages' key, if that is JSON. They are the primary key, unless a setting names it."""
    columns: dict[str, Column] = field(default_factory=dict)
    encodings: dict[tuple[str, str], Encoding] = field(default_factory=dict)
    """By the hash of an event's schema, which is empty if it has none, and the field's name."""

    def add(self, schema: str, names: Iterable[str], event: bytes) -> None:
        """Note the fields `names` of the events that have the same schema as `event`."""
        table, own = self.destination.table, [name for name in names if name not in ADDED]
        declared = _declared_fields(event) if schema else {}
        for name, (sent, *path) in self.destination.matcher.match([*own, *ADDED]).fields.items():
            if sent in own:
                column = self.columns[sent] = table.columns.get(name) or next(
                    each for each in table.insertable if each.name.partition(".")[0] == name.partition(".")[0]
                )
                is_whole = not path and name in table.columns
                self.encodings[schema, sent] = self._encoding(column, declared.get(sent)) if is_whole else Encoding()

    @property
    def keys(self) -> list[str]:
        """The fields by which rows replace each other."""
        columns, sent = self.destination.table.columns, {each.name for each in self.columns.values()}
        keys = (name for name in self.destination.key_columns if name in sent or not columns[name].default)
        return sorted(set(map(self._field_of, keys)).difference(ADDED))

    @property
    def primary_key(self) -> list[str]:
        """The fields of the primary key. If nothing names them, they are taken to be `keys`."""
        return [*map(self._field_of, self.destination.settings.primary_key)] or [*self.message_key] or self.keys

    @property
    def beyond_primary_key(self) -> list[str]:
        """Those of `keys` that an update may change, and that a deletion may lack."""
        return [name for name in self.keys if name not in self.primary_key]

    @property
    def zeros(self) -> dict[str, str]:
        """The JSON for each field that a deletion has to have, even if its database has not logged it."""
        fields = {self._field_of(column): zero for column, zero in self.destination.zeros.items()}
        return {name: zero for name, zero in fields.items() if name not in ADDED}

    def _field_of(self, column: str) -> str:
        sent = (name for name, each in self.columns.items() if each.name == column)
        return next(sent, self.destination.settings.fields.get(column, column))

    def _encoding(self, column: Column, declared: Mapping[str, Any] | None) -> Encoding:
        with suppress(LookupError, TypeError, ValueError, AttributeError):  # A broken schema counts as none.
            if declared:
                return values.by_schema(declared, column.type)
        setting = self.destination.settings.encodings.get(column.name)
        return values.without_schema(setting, column.type, is_decoded=self.is_decoded)


def payload(message: bytes) -> dict[str, Any]:
    """Return a JSON message's object, without any wrapper. Anything else has no members."""
    with suppress(ValueError, AttributeError, TypeError, RecursionError):
        found = json.loads(message.decode(errors="replace"))
        return dict(found["payload"] if isinstance(found.get("payload"), dict) and "op" not in found else found)
    return {}


def _declared_fields(event: bytes) -> dict[str, Any]:
    """Return the row's fields in the schema that `event` carries."""
    with suppress(LookupError, TypeError, ValueError):
        parts = json.loads(event.decode(errors="replace"))["schema"]["fields"]
        return {
            each["field"]: each for part in parts if part["field"] in ("before", "after") for each in part["fields"]
        }
    return {}
