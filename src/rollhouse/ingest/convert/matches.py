"""Matching the events of a batch to columns: once for each shape, and looking into objects only if that can matter."""

from collections.abc import Iterator, Sequence

from rollhouse.ingest.field_matching import Inside, Match, Matcher, Path, Shape
from rollhouse.ingest.formats.events import IN_ORDER, Events
from rollhouse.sql import exact_json
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.quoting import literal


class Matches:
    """How each of some validated events fills the columns. It holds until their rows change."""

    def __init__(self, engine: LocalEngine, matcher: Matcher, events: Events) -> None:
        self._engine, self._events = engine, events
        self._by_shape = {shape: matcher.match(shape) for shape in events.shapes}
        self._by_rows = [(matcher.match(shape, inside), rows) for shape, inside, rows in self._look_inside(matcher)]

    def counted(self) -> list[tuple[Match, int]]:
        """Return each match, with the number of its events."""
        nested = [(match, len(rows)) for match, rows in self._by_rows]
        return nested or [(match, self._events.shapes[shape]) for shape, match in self._by_shape.items()]

    def rows_with(self, chosen: Sequence[Match]) -> Iterator[tuple[int, Match]]:
        """Yield each row that has one of the `chosen` matches, with its match."""
        ids = set(map(id, chosen))
        if self._by_rows:
            yield from ((row, match) for match, rows in self._by_rows if id(match) in ids for row in rows)
        elif shapes := {shape: match for shape, match in self._by_shape.items() if id(match) in ids}:
            yield from ((row, shapes[shape]) for row, shape in self._events.rows_with(self._engine, shapes))

    def _look_inside(self, matcher: Matcher) -> list[tuple[Shape, Inside, list[int]]]:
        """Group the rows by what they have at the paths that may lead to a column, with a query for each level."""
        paths = {path for shape in self._by_shape for path in matcher.paths_to_look_at(shape, {})}
        if not paths or not (data := self._events.json_objects()):
            return []
        if data.count(b"{") == len(self._events.lines) and not (self._may_ignore_less(matcher) and b"null" in data):
            return []
        with self._engine.file(data) as file:
            while True:
                groups = _grouped(self._engine, file, sorted(paths))
                deeper = {path for shape, inside, _ in groups for path in matcher.paths_to_look_at(shape, inside)}
                if deeper <= paths:
                    return groups
                paths |= deeper

    def _may_ignore_less(self, matcher: Matcher) -> bool:
        """Whether a field that counts as ignored would not if it were null."""
        matches = self._by_shape.values()
        return any(matcher.columns_inside((name,)) - each.fields.keys() for each in matches for name in each.ignored)


def _grouped(engine: LocalEngine, file: str, paths: Sequence[Path]) -> list[tuple[Shape, Inside, list[int]]]:
    # The engine's parser refuses long numbers and bytes that are not UTF-8.
    document = f"if(isValidJSON(line), line, {exact_json.marked('toValidUTF8(line)')})"
    values = ", ".join(
        f"JSONExtractRaw(members[{literal(name)}], {', '.join(map(literal, steps))})"
        if steps
        else f"members[{literal(name)}]"
        for name, *steps in paths
    )
    found = engine.rows(
        "SELECT mapKeys(members) AS shape, "
        f"arrayMap(json -> (json = 'null', startsWith(json, '{{'), JSONExtractKeys(json)), [{values}]) AS inside, "
        f"groupArray(row) FROM (SELECT _row_number AS row, {exact_json.raw_members(document)} AS members "
        f"FROM file({file}, LineAsString)) GROUP BY shape, inside ORDER BY min(row) SETTINGS {IN_ORDER}"
    )

    def inside(seen: list[tuple[int, int, list[str]]]) -> Inside:
        pairs = zip(paths, seen, strict=True)
        return {
            path: tuple(keys) if is_object else None for path, (null, is_object, keys) in pairs if null or is_object
        }

    return [(tuple(shape), inside(seen), rows) for shape, seen, rows in found]
