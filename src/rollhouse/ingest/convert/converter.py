"""Converting the events of a batch to checked, typed rows in the engine's memory."""

import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace

from rollhouse.errors import EngineError, InputError, WarehouseError
from rollhouse.ingest.batch import Batch
from rollhouse.ingest.convert import families, narrow_times, typed
from rollhouse.ingest.convert.batch_reader import BatchReader, Hints, ReadError
from rollhouse.ingest.convert.event_rules import Rules
from rollhouse.ingest.convert.matches import Matches
from rollhouse.ingest.convert.plain.reader import PlainReader
from rollhouse.ingest.convert.row_sql import VIRTUAL, Conversion, Paths
from rollhouse.ingest.convert.rows import Rows
from rollhouse.ingest.field_matching import NO_MATCH, Matcher, Path
from rollhouse.ingest.formats.events import Events
from rollhouse.model.pipeline import Pipeline
from rollhouse.sql.columns import Column
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.expr import Const
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.types import Type


class Converter:
    """Converts the batches for one table. What it learns from one batch changes only the speed of the next."""

    def __init__(self, engine: LocalEngine, pipeline: Pipeline, table: Name, rules: Rules, narrow: Set[str]) -> None:
        """`narrow` names the types of time that hold fewer years in the warehouse than in `engine`."""
        self._engine, self._pipeline = engine, pipeline
        self._stored = pipeline.table(table)
        if lacking := sorted(rules.needs - self._stored.columns.keys()):
            raise WarehouseError(f"{table} has no column {lacking[0]}; `rollhouse apply` restores it")
        envelope = {name: Column(name, Type("String"), "DEFAULT", Const("''")) for name in rules.envelope}
        with_paths = {
            each.name: replace(each, type=families.with_typed_paths(engine, each.type))
            for each in self._stored.insertable
        }
        self._table = replace(self._stored, columns={**self._stored.columns, **with_paths, **envelope})
        self.rules = rules
        self.matcher = Matcher(replace(self._table, name=rules.table), rules.settings, rules.columns or ())
        self._virtual = _virtual_columns(pipeline, table)
        self._out_of_range = narrow_times.faults(with_paths.values(), narrow)
        self._virtual_out_of_range = narrow_times.faults((self._stored.columns[n] for n in self._virtual), narrow)
        self._hints = Hints()
        self._conversions: dict[tuple[str, bool], Conversion] = {}
        self._plain = PlainReader(engine, self.matcher)

    def is_for(self, pipeline: Pipeline, rules: Rules) -> bool:
        """Whether the table and its rules are still those that this converter was made for."""
        if pipeline is not self._pipeline:
            name = self._table.name
            if (
                pipeline.table(name).columns != self._stored.columns
                or _virtual_columns(pipeline, name) != self._virtual
            ):
                return False
            self._pipeline = pipeline
        return rules == self.rules

    def column_types(self, fields: Sequence[str]) -> dict[tuple[str, ...], Type]:
        """Return the type of the column that each of an event's fields, or a path inside one, fills."""
        columns, paths = self._stored.columns, self.matcher.match(fields).fields
        return {path: columns[name].type for name, path in paths.items() if name in columns}

    def convert(self, batch: Batch, events: Events, scratch: str, *, check_all: bool = False) -> Rows:
        """Convert the `events` of `batch`. The result may have a table in the database `scratch`; the caller closes it.

        With `check_all`, plain lines are checked in SQL too.
        """
        key = events.delimiter, bool(batch.virtual)
        if not (conversion := self._conversions.get(key)):
            conversion = Conversion(self._table, self.rules, events.delimiter, self._virtual if batch.virtual else ())
            self._conversions[key] = conversion

        def check_some(some: Events) -> Rows:
            with _new_rows(some, scratch) as checked:
                self._validate_and_read(replace(batch, fit_required=False), conversion, checked)
                return checked

        earlier = list(events.rejections)
        with _new_rows(events, scratch) as rows:
            if events.lines and not typed.read(conversion, self.matcher, rows):
                is_slow = check_all or conversion.keeping_null
                if is_slow or not self._plain.read(conversion, rows, batch.virtual, check_some):
                    self._validate_and_read(batch, conversion, rows)
            try:
                if rows.query:
                    self._apply_rules(batch, rows)
                return rows
            except EngineError:
                if rows.is_checked:
                    raise
        rows.close()
        return self.convert(batch, replace(events, rejections=earlier), scratch, check_all=True)

    def _validate_and_read(self, batch: Batch, conversion: Conversion, rows: Rows) -> None:
        events = rows.events
        events.validate(self._engine, events.unnamed_fields(self.matcher))
        paths = self._match_fields(batch, rows)
        rows.own_table(self._engine)
        reader = BatchReader(self._engine, conversion, self._hints, rows, paths, batch.virtual)
        while events.lines:
            try:
                reader.read()
                if nullable := rows.lacking & conversion.keeping_null:
                    rows.select_from_table(conversion, rows.lacking, {n: self._without(events, n) for n in nullable})
                return
            except ReadError as failure:
                if not (unparsable := reader.find_unparsable(failure)):
                    raise failure.error from None
                events.remove_rejected(unparsable)

    def _without(self, events: Events, column: str) -> str:
        """Return an SQL condition for the rows that give `column` nothing, not even a null."""
        matches = Matches(self._engine, self.matcher, events)
        found = [match for match, _ in matches.counted()]
        if not (fields := {match.fields[column][0] for match in found if column in match.fields}):
            return "1"
        rows = [row for row, _ in matches.rows_with([match for match in found if column not in match.fields])]
        for field in fields:
            rows += events.rows_left_empty(self._engine, field)
        return f"__row IN (SELECT arrayJoin({literal(rows)}))" if rows else "0"

    def _match_fields(self, batch: Batch, rows: Rows) -> Paths:
        """Match each shape of event to the columns, once. Events of a shape that cannot be used are rejected."""
        matches = Matches(self._engine, self.matcher, rows.events)
        paths: dict[str, list[Path]] = defaultdict(list)
        unusable = []
        for match, count in matches.counted():
            if match.fault:
                unusable.append(match)
                continue
            rows.ignored.update(dict.fromkeys(match.ignored, count))
            for column, path in [*match.fields.items(), *((c, (name,)) for c, name in match.fallbacks.items())]:
                if path not in paths[column]:
                    paths[column].append(path)
        faults = [match.fault for match in unusable if match.fault]
        if batch.fit_required and not paths and {cause for cause, _ in faults} == {NO_MATCH}:
            raise InputError(": ".join(faults[0]))
        rows.events.remove_rejected({row: match.fault for row, match in matches.rows_with(unusable) if match.fault})
        return paths

    def _apply_rules(self, batch: Batch, rows: Rows) -> None:
        """Reject the rows that break a rule of the table or the sender's scope, and skip those for another table."""
        faults = {"": self.rules.elsewhere} if self.rules.elsewhere and batch.virtual else {}
        faults |= self.rules.faults
        faults |= self._out_of_range | (self._virtual_out_of_range if batch.virtual else {})
        if batch.layout.within:
            faults["the event is outside the scope of the token that sent it"] = f"NOT ifNull({batch.layout.within}, 0)"
        try:
            self._reject(rows, faults)
        except EngineError as error:
            if not (batch.layout.within and error.kind == "UNKNOWN_IDENTIFIER"):
                raise
            faults.popitem()  # The event has waited in the request log, or as a dead letter, while its table changed.
            self._reject(rows, faults | {"the token's scope names a column that the table no longer has": "1"})

    def _reject(self, rows: Rows, faults: Mapping[str, str]) -> None:
        if not faults:
            return
        first = f"multiIf({', '.join(f'{sql}, {n}' for n, sql in enumerate(faults.values()))}, -1)"
        query = f"SELECT __row, min(__value) FROM ({rows.evaluate(first)}) WHERE __value >= 0 GROUP BY __row"
        causes = list(faults)
        for row, position in self._engine.rows(query):
            if causes[position]:
                rows.reject(row, causes[position])
            else:
                rows.bad.add(row)


@contextmanager
def _new_rows(events: Events, scratch: str) -> Iterator[Rows]:
    """Yield empty Rows, and close them if the block raises."""
    rows = Rows(events, f"{scratch}.batch_{uuid.uuid4().hex}")
    try:
        yield rows
    except BaseException:
        rows.close()
        raise


def _virtual_columns(pipeline: Pipeline, table: Name) -> list[str]:
    """Return the virtual columns that some view reads. Others are not filled, as each costs time for every message."""
    read = {name for view in pipeline.views_from(table) for name in view.select.columns}
    if read & (headers := {"_headers.name", "_headers.value"}):
        read |= headers  # The engine wants the two arrays equally long.
    return [name for name in VIRTUAL if name in read and not pipeline.tables[table].columns[name].insertable]
