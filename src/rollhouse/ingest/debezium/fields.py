"""Which column each field of a change event's row fills, and how its values are encoded."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rollhouse.ingest.debezium import values
from rollhouse.ingest.debezium.values import Encoding
from rollhouse.ingest.field_matching import Matcher
from rollhouse.model.pipeline import Pipeline, Table
from rollhouse.project.settings import DELETED, VERSION, SourceSettings
from rollhouse.sql.columns import Column
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.expr import columns_of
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
        """The columns by which rows replace each other: in the table itself, or in those that its views fill."""
        found = _key_inputs(self.table)
        for view in self.pipeline.views_from(self.table.name):
            below = None if view.is_final else self.pipeline.tables.get(view.destination)
            for key in filter(None, map(view.select.outputs.get, _key_inputs(below) if below else ())):
                found |= columns_of(self.table.expanded(key))
        return found & {column.name for column in self.table.insertable}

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
        return sorted(set(map(self._field_of, self.destination.key_columns)).difference(ADDED))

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


def _key_inputs(table: Table) -> set[str]:
    return set().union(*(columns_of(table.expanded(key)) for key in table.order_by if table.is_replacing))


def _declared_fields(event: bytes) -> dict[str, Any]:
    """Return the row's fields in the schema that `event` carries."""
    with suppress(LookupError, TypeError, ValueError):
        parts = json.loads(event.decode(errors="replace"))["schema"]["fields"]
        return {
            each["field"]: each for part in parts if part["field"] in ("before", "after") for each in part["fields"]
        }
    return {}
