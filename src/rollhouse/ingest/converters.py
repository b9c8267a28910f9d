"""Keeping a Converter for each table that takes events, in step with the pipeline and the settings."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from rollhouse.errors import InputError, RollhouseError, WarehouseError
from rollhouse.ingest.batch import Batch
from rollhouse.ingest.convert.converter import Converter
from rollhouse.ingest.convert.event_rules import Rules, rules_for
from rollhouse.ingest.convert.rows import Rows
from rollhouse.ingest.debezium import envelope
from rollhouse.ingest.debezium.fields import Destination
from rollhouse.ingest.formats import json_records
from rollhouse.ingest.formats import registry as formats
from rollhouse.ingest.formats.base import DecodeContext
from rollhouse.ingest.formats.json_events import JsonEvents
from rollhouse.ingest.formats.schema_registry import SchemaRegistry, url_among
from rollhouse.model.pipeline import is_internal
from rollhouse.project.kafka_tables import FormatSettings
from rollhouse.project.project import Project
from rollhouse.project.settings import Settings
from rollhouse.sql.quoting import Name
from rollhouse.state.values import Snapshot
from rollhouse.targets.target import Target

_MOST_FOR_INSERTS = 256


@dataclass(frozen=True)
class Converted:
    """A batch whose events are typed rows of the local engine, until the rows are closed."""

    batch: Batch
    converter: Converter
    rows: Rows
    snapshots: tuple[Snapshot, Snapshot] | None = None
    """For change events, the last snapshot that they were read after, and the last one after them."""


class Converters:
    """Safe to share between threads."""

    def __init__(
        self, target: Target, project: Project, special_rules: Callable[[Settings, Name], Rules | None]
    ) -> None:
        """`special_rules` returns the rules of a table that does not follow its settings alone, as a plug-in's."""
        self._special_rules = special_rules
        self._target, self._project, self._engine = target, project, target.engine.local
        self._scratch = self._engine.create_scratch()
        self._known: dict[tuple[Name, tuple[str, ...] | None], Converter] = {}
        self._destinations: WeakKeyDictionary[Converter, Destination] = WeakKeyDictionary()
        self._schema_registries: dict[str, SchemaRegistry] = {}

    def close(self) -> None:
        with suppress(RollhouseError):
            self._engine.drop_scratch(self._scratch)

    def of(self, table: Name, copy_of: Name | None = None, columns: tuple[str, ...] | None = None) -> Converter:
        """Return the table's Converter, or that for an INSERT's `columns`. It is the same until they change."""
        if self._project.is_reserved(table) and not copy_of:
            raise InputError(f"{table} belongs to Rollhouse and takes no events")
        pipeline, rules = self._target.pipeline, self._rules(copy_of or table)
        rules = rules if columns is None else rules.for_insert(columns)
        converter = self._known.get((table, columns))
        if converter is None or not converter.is_for(pipeline, rules):
            converter = Converter(self._engine, pipeline, table, rules, self._target.engine.narrow_times)
            known = [(key, each) for key, each in self._known.items() if key[0] in pipeline.tables]
            for_inserts = [(key, each) for key, each in known if key[1] is not None][-_MOST_FOR_INSERTS:]
            self._known = dict(
                [*(each for each in known if each[0][1] is None), *for_inserts, ((table, columns), converter)]
            )
        return converter

    def for_batch(self, batch: Batch) -> Converter:
        return self.of(batch.table, batch.copy_of, batch.layout.columns)

    def cached(self, table: Name) -> Converter | None:
        """Return what `of` would, if that is known without asking the engine."""
        converter, pipeline = self._known.get((table, None)), self._target.cached_pipeline
        if not (converter and pipeline and table in pipeline.tables and not is_internal(table)):
            return None
        return converter if converter.is_for(pipeline, self._rules(table)) else None

    def convert(self, batch: Batch, *, check_all: bool = False) -> Converted:
        """Decode the messages of `batch` in their format, and convert the events to rows."""
        converter, snapshots = self.for_batch(batch), None
        destination = self._destination(batch, converter)
        context = DecodeContext(
            self._engine,
            (lambda _: envelope.column_types(destination)) if destination else converter.column_types,
            lambda: self._schema_registry(batch.source),
            is_from_connect=bool(destination),
            format_settings=lambda: self._format_settings(batch.source),
            wanted_fields=() if destination else converter.matcher.positional,
        )
        try:
            events = formats.of_layout(batch.layout).decode(batch, context)
            if type(events) is JsonEvents:
                events = json_records.opened(events, batch, converter.matcher)
            if destination and type(events) is JsonEvents:
                before = self._last_snapshot(batch)
                events, after = envelope.open_all(destination, batch, events, before)
                snapshots = before, after
            rows = converter.convert(batch, events, self._scratch, check_all=check_all)
            return Converted(batch, converter, rows, snapshots)
        except OSError as error:
            raise WarehouseError(f"cannot hand a batch to the engine: {error}") from error

    def is_current(self, converted: Converted) -> bool:
        """Tell whether converting the batch now would give the same rows."""
        batch, snapshots = converted.batch, converted.snapshots
        is_in_step = not snapshots or snapshots[0] == self._last_snapshot(batch)
        return converted.converter is self.for_batch(batch) and is_in_step

    def _last_snapshot(self, batch: Batch) -> Snapshot:
        return self._target.journal.snapshots.get(batch.table, Snapshot())

    def _destination(self, batch: Batch, converter: Converter) -> Destination | None:
        """Return the batch's table, if it takes change events. The rows of an INSERT have no envelope."""
        settings, pipeline = converter.rules.settings, self._target.pipeline
        if settings.envelope == "none" or batch.layout.columns is not None:
            return None
        if not (found := self._destinations.get(converter)) or found.pipeline is not pipeline:
            found = Destination(self._engine, pipeline, pipeline.table(batch.table), settings, converter.matcher)
        self._destinations[converter] = found
        return found

    def _rules(self, table: Name) -> Rules:
        settings = self._project.settings
        return self._special_rules(settings, table) or rules_for(settings, table)

    def _format_settings(self, source: Name) -> FormatSettings:
        project = self._project
        schema = project.running_schema = project.running_schema or project.read_schema()
        return schema.format_settings(source)

    def _schema_registry(self, source: Name) -> SchemaRegistry:
        url = url_among(self._format_settings(source).values)
        return self._schema_registries.setdefault(url, SchemaRegistry(url))
