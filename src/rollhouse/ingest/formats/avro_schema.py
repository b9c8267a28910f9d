"""Rewriting an Avro schema, so that the engine reads the same bytes and gets every type right.

A record adds no bytes to its fields, so any value can be put into one that tags it; see `tagged_values`. Only what
decides the bytes and their meaning is kept. Defaults, aliases and the names of types go, for the engine is stricter
about them than the registry is.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

from rollhouse.ingest.formats import connect, tagged_values
from rollhouse.ingest.formats.base import ColumnTypes
from rollhouse.ingest.formats.schema_registry import UnusableSchemaError
from rollhouse.sql.types import Type

_PRIMITIVES = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")
_RECORDS = ("record", "error")
_NAMED = (*_RECORDS, "enum", "fixed")
_PARTS = {"array": "items", "map": "values"}
_TIMES = {"long": r"(local-)?timestamp-(millis|micros|nanos)|time-(micros|nanos)", "int": "time-millis"}
_FIXED = {"uuid": 16, "duration": 12}
_KNOWN_TO_ENGINE = (("int", "date"), ("string", "uuid"))
_WIDEST_DECIMAL = 76
_GREATEST_SCALE = 10_000
_MOST_TYPES = 10_000
_DEEPEST_FOR_ENGINE = 12
"""The engine's time for a schema doubles with each level of optional records."""
_DEEPEST_COLUMN = 8
"""Deeper than this, a recursive type is read without regard to its column, so that one copy serves all its uses."""


class Rewritten(NamedTuple):
    type: Any
    """A schema without references. A part that the engine cannot read is a function that returns that part."""
    suits_engine: bool
    """Whether it has no such part, and is not too deep."""


def rewritten(texts: Sequence[str], columns: ColumnTypes, *, is_from_connect: bool = False) -> Rewritten:
    """Rewrite the last of some schemas, which may use the others' types. Raise UnusableSchemaError if it is invalid."""
    try:
        with _well_formed():
            schemas = [json.loads(text, object_hook=_with_logical_type if is_from_connect else None) for text in texts]
            rewriter = _Rewriter(dict(_definitions(schemas, "")), columns)
            type = rewriter.type(schemas[-1], "", _Place())
            return Rewritten(type, rewriter.suits_engine and _depth(type) <= _DEEPEST_FOR_ENGINE)
    except RecursionError:
        raise UnusableSchemaError("the message's schema is nested too deeply", "") from None


def _with_logical_type(schema: dict[str, Any]) -> dict[str, Any]:
    """Say in Avro's terms what a type means that Kafka Connect has named."""
    name = str(schema.get("connect.name"))
    if name == connect.VARIABLE_DECIMAL:
        digits = {"type": {"type": "bytes", "logicalType": "decimal"}}
        return schema | {"fields": [each | digits if each["name"] == "value" else each for each in schema["fields"]]}
    return schema | {"logicalType": connect.TIMES[name]} if name in connect.TIMES else schema


@contextmanager
def _well_formed() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise UnusableSchemaError("the message's schema is not valid Avro", detail) from None


def _definitions(schema: Any, space: str) -> Iterator[tuple[str, Any]]:
    """Yield each named type that `schema` defines, at any depth, with its full name."""
    if isinstance(schema, list):
        for each in schema:
            yield from _definitions(each, space)
    elif isinstance(schema, dict):
        kind = schema["type"]
        if kind in _NAMED:
            yield (name := _full_name(schema, space)), schema
            yield from _definitions([each["type"] for each in schema.get("fields", ())], name.rpartition(".")[0])
        else:
            yield from _definitions(schema[_PARTS[kind]] if kind in ("array", "map") else kind, space)


def _full_name(schema: Mapping[str, Any], space: str) -> str:
    own = schema.get("namespace")
    return (schema["name"] if "." in schema["name"] else f"{space if own is None else own}.{schema['name']}").lstrip(
        "."
    )


class _Place(NamedTuple):
    """Where a value is in its event."""

    fields: tuple[str, ...] = ()
    """The names of the event's own fields, which decide the columns."""
    path: tuple[str, ...] = ()

    def inside(self, step: str) -> "_Place":
        return _Place(self.fields, (*self.path, step))


class _Rewriter:
    """Rewrites one schema. Each use of a named type gets its own copy, because its column decides how it is read."""

    def __init__(self, named: Mapping[str, Any], columns: ColumnTypes) -> None:
        self._named, self._columns = named, cache(columns)
        self._enclosing: list[str] = []
        self._deferred = cache(self._deferred_type)
        self._count = 0
        self.suits_engine = True

    def type(self, schema: Any, space: str, place: _Place) -> Any:
        if isinstance(schema, list) and schema != ["null"]:
            return [self._branch(each, space, place) for each in schema]
        if isinstance(schema, list):
            return [self.type("null", space, place), "null"]
        if isinstance(schema, str) and schema not in _PRIMITIVES:
            return self._reference(schema, space, place)
        schema = {"type": schema} if isinstance(schema, str) else schema
        kind = schema["type"]
        if kind == "null":
            return self._record({tagged_values.tag("null"): self._record({})})
        if kind == "map":
            return {"type": kind, "values": self.type(schema["values"], space, place.inside("*"))}
        if kind == "array":
            items = self.type(schema["items"], space, place)
            # The engine would count up to a broken length, however great, as it never runs out of bytes.
            return {"type": kind, "items": self._not_for_engine(lambda: items) if _has_no_bytes(items) else items}
        if kind in _NAMED:
            return self._definition(_full_name(schema, space), schema, place)
        return self._leaf(schema, place) if kind in _PRIMITIVES else self.type(kind, space, place)

    def _reference(self, name: str, space: str, place: _Place) -> Any:
        name = f"{space}.{name}" if "." not in name and f"{space}.{name}" in self._named else name.lstrip(".")
        if name in self._enclosing or self._count > _MOST_TYPES:
            place = place if len(place.path) <= _DEEPEST_COLUMN else _Place(path=("*",))
            return self._not_for_engine(partial(self._deferred, name, place))
        return self._definition(name, self._named[name], place)

    def _deferred_type(self, name: str, place: _Place) -> Any:
        self._enclosing = []
        with _well_formed():
            found = self._definition(name, self._named[name], place)
        return found() if callable(found) else found

    def _definition(self, name: str, schema: Any, place: _Place) -> Any:
        if schema["type"] not in _RECORDS:
            return self._leaf(schema, place)
        fields = {field["name"]: field["type"] for field in schema["fields"]}
        if len(fields) < len(schema["fields"]) or not all(isinstance(each, str) for each in fields):
            raise ValueError(f"the fields of {name} do not each have a name of their own")
        place, space = place if place.path else _Place(tuple(fields)), name.rpartition(".")[0]
        self._enclosing.append(name)
        parts = {field: self.type(type, space, place.inside(field)) for field, type in fields.items()}
        self._enclosing.pop()
        return self._record(parts)

    def _branch(self, schema: Any, space: str, place: _Place) -> Any:
        if schema in ("null", {"type": "null"}):
            return "null"
        branch = self.type(schema, space, place)
        if isinstance(branch, list):
            raise ValueError("a union holds a union")
        return self._nullable(branch) if not callable(branch) and branch["type"] in _PARTS else branch

    def _leaf(self, schema: dict[str, Any], place: _Place) -> Any:
        """Tag a logical type, unless its column is made for the underlying value: a number, or a fixed's bytes."""
        kind, meaning, plain = schema["type"], str(schema.get("logicalType")), self._plain(schema)
        columns = self._columns_at(place) if place.fields and "logicalType" in schema else {}
        leaves = [leaf for taken, type in columns.items() for leaf in _types_at(place.path, taken, type)]
        if kind in _TIMES and re.fullmatch(_TIMES[kind], meaning):
            has_times = any(leaf.is_time or leaf.name.startswith("Time") for leaf in leaves)
            is_number = not has_times and any(leaf.is_number for leaf in leaves)
            return plain if is_number else self._record({tagged_values.tag(meaning): plain})
        if kind == "fixed" and plain["size"] == _FIXED.get(meaning):
            is_bytes = any(leaf.sql == f"FixedString({plain['size']})" for leaf in leaves)
            return plain if is_bytes else self._record({tagged_values.tag(meaning): self._decimal(plain, 0)})
        if meaning == "decimal" and kind in ("bytes", "fixed"):
            return self._decimal(plain, int(schema.get("scale") or 0))
        if meaning == "big-decimal" and kind == "bytes":
            return self._record({tagged_values.tag(meaning): "long", "digits": self._decimal(plain, 0), "scale": "int"})
        return {**plain, "logicalType": meaning} if (kind, meaning) in _KNOWN_TO_ENGINE else plain

    def _columns_at(self, place: _Place) -> dict[tuple[str, ...], Type]:
        """Return the columns of the event's fields, and those whose names the steps to `place` spell."""
        starts = {".".join(place.path[:n]): place.path[:n] for n in range(2, len(place.path) + 1)}
        nested = {path: type for name, path in starts.items() if (type := self._columns((name,)).get((name,)))}
        return {**self._columns(place.fields), **nested}

    def _plain(self, schema: Mapping[str, Any]) -> dict[str, Any]:
        if schema["type"] == "enum":
            return {"type": "enum", "name": self._name(), "symbols": [*map(str, schema["symbols"])]}
        if schema["type"] == "fixed":
            return {"type": "fixed", "name": self._name(), "size": int(schema["size"])}
        return {"type": schema["type"]}

    def _decimal(self, plain: Mapping[str, Any], scale: int) -> Any:
        """Return a decimal of the highest precision, as the engine refuses a value with more bytes than that needs."""
        if abs(scale) > _GREATEST_SCALE:
            raise ValueError(f"a decimal has the scale {scale}")
        digits = int(math.log10(2) * (8 * plain["size"] - 1)) if plain["type"] == "fixed" else _WIDEST_DECIMAL
        decimal = {**plain, "logicalType": "decimal", "precision": digits, "scale": scale}
        # The engine would read any other as plain bytes.
        return decimal if 0 <= scale <= digits <= _WIDEST_DECIMAL else self._not_for_engine(lambda: decimal)

    def _not_for_engine(self, part: Callable[[], Any]) -> Callable[[], Any]:
        self.suits_engine = False
        return part

    def _nullable(self, schema: Any) -> Any:
        return self._record({tagged_values.OPEN: schema, tagged_values.CLOSE: self._record({})})

    def _record(self, fields: Mapping[str, Any]) -> Any:
        return {"type": "record", "name": self._name(), "fields": [{"name": n, "type": t} for n, t in fields.items()]}

    def _name(self) -> str:
        self._count += 1
        return f"t{self._count}"


def _depth(schema: Any) -> int:
    if isinstance(schema, list):
        return max(map(_depth, schema), default=0)
    if isinstance(schema, str):
        return 0
    if schema["type"] == "record":
        return 1 + _depth([field["type"] for field in schema["fields"]])
    return 1 + _depth(schema[_PARTS[schema["type"]]]) if schema["type"] in _PARTS else 0


def _has_no_bytes(schema: Any) -> bool:
    is_record = isinstance(schema, dict) and schema["type"] == "record"
    return is_record and all(_has_no_bytes(field["type"]) for field in schema["fields"])


def _types_at(path: Sequence[str], taken: Sequence[str], column: Type) -> list[Type]:
    """Return the types that the value at `path` may get in a `column` filled from `taken`. `*` is any key of a map."""
    steps = [step for step in taken if not step.isdecimal()]
    if len(steps) > len(path) or any(other not in (step, "*") for step, other in zip(steps, path, strict=False)):
        return []
    part = column.bare
    for step in path[len(steps) :]:
        while part.name == "Array":
            part = part.inner[0].bare
        if part.name == "Map" or (part.inner and step in part.labels):
            part = part.inner[1 if part.name == "Map" else part.labels.index(step)].bare
    return part.leaves()
