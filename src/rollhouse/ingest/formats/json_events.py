"""Events as JSON objects. Formats that the engine cannot check by itself are decoded to these."""

from collections import Counter
from collections.abc import Collection, Iterator

from rollhouse.ingest.batch import MAX_EVENT_BYTES, MAX_NESTING, Event, Rejection
from rollhouse.ingest.field_matching import Shape
from rollhouse.ingest.formats import json_scanner
from rollhouse.ingest.formats.events import IN_ORDER, TOO_LARGE, EngineInput, Events
from rollhouse.ingest.formats.lines import Lines, is_utf8
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.quoting import literal, quote

_SETTINGS = f"{IN_ORDER}, input_format_column_name_matching_mode = 'match_case'"


class JsonEvents(Events):
    def validate(self, engine: LocalEngine, positional: Shape) -> None:
        """The engine finds the shape of each line that is one valid object. Python parses only the other lines."""
        # Braces inside strings count too, so this only says which events need a closer look.
        deep = f"length(line) > {2 * MAX_NESTING} AND countSubstrings(line, '{{') + countSubstrings(line, '[')"
        with engine.file(self._data_to_validate()) as path:
            groups = engine.rows(
                f"SELECT if({deep} > {MAX_NESTING} OR NOT isValidUTF8(line), [], JSONExtractKeys(line)) AS shape, "
                f"count(), groupArrayIf(_row_number, empty(shape)) FROM file({path}, LineAsString) "
                f"GROUP BY shape SETTINGS {IN_ORDER}"
            )
        changes: dict[int, list[bytes]] = {}
        for shape, count, without_shape in groups:
            if shape:
                self.shapes[tuple(shape)] += count
            changes |= {row: self._scan(row) for row in without_shape}
        self.replace(changes)

    def engine_input(self, fields: Collection[str]) -> EngineInput:
        columns = {name: quote(name) for name in fields}
        structure = ", ".join(f"{column} Nullable(String)" for column in columns.values())
        return EngineInput(Lines.of(self.lines).data, "JSONEachRow", structure, columns, _SETTINGS)

    def empty_line(self) -> bytes:
        return b"{}"

    def json_lines(self) -> Lines | None:
        if (lines := self._join_lines()) is None:
            return None
        return lines if self.layout.binary or is_utf8(lines.data) else None

    def json_objects(self) -> bytes | None:
        return Lines.of(self.lines).data

    def rows_with(self, engine: LocalEngine, shapes: Collection[Shape]) -> Iterator[tuple[int, Shape]]:
        if len(self.shapes) == 1:
            return super().rows_with(engine, shapes)
        wanted = f"SELECT arrayJoin({literal([*map(list, shapes), ['']])})"
        with engine.file(self._data_to_validate()) as path:
            found = engine.rows(
                f"SELECT _row_number, JSONExtractKeys(line) AS shape FROM file({path}, LineAsString) "
                f"WHERE empty(shape) OR shape IN ({wanted}) SETTINGS {IN_ORDER}"
            )
        return ((row, shape) for row, keys in found if (shape := tuple(keys) or self._shape(row)) in shapes)

    def _shape(self, row: int) -> Shape:
        return next(json_scanner.scan(self.lines[row].decode(errors="surrogateescape"), binary=True)).fields

    def _scan(self, row: int) -> list[bytes]:
        """Return a line for each valid object in `row`, and reject the rest of its text."""
        message, data = self.messages[row], self.lines[row]
        if len(data) > MAX_EVENT_BYTES:
            self.reject(row, TOO_LARGE)
            return []
        text, sent = data.decode(errors="surrogateescape"), self.originals.get((message, data))
        lines, number, counted = [], 0, 0
        for piece in json_scanner.scan_message(text, binary=self.layout.binary):
            number, counted = number + text.count("\n", counted, piece.start), piece.start
            span = text[piece.start : piece.end]
            event = sent or Event(message, span.encode(errors="surrogateescape"), number)
            if piece.fault:
                self.rejections.append(Rejection(event, piece.fault, piece.detail))
            else:
                lines.append(json_scanner.on_one_line(span).encode(errors="surrogateescape"))
                self.originals[message, lines[-1]] = event
                self.shapes[piece.fields] += 1
        return lines


class WholeJsonEvents(JsonEvents):
    """Events that have a single field: the text of the whole object."""

    def validate(self, engine: LocalEngine, positional: Shape) -> None:
        super().validate(engine, positional)
        self.shapes = Counter({positional[:1]: len(self.lines)})

    def engine_input(self, fields: Collection[str]) -> EngineInput:
        data = Lines.of([line.strip() for line in self.lines]).data
        return EngineInput(data, "LineAsString", "line String", dict.fromkeys(fields, "line"), IN_ORDER)

    def json_lines(self) -> Lines | None:
        return None

    def json_objects(self) -> bytes | None:
        return None
