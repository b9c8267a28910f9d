"""The engine's families of column types, sorted into those that events can fill and those that are refused."""

from dataclasses import replace

from rollhouse.sql.engine import Engine
from rollhouse.sql.quoting import literal, quote
from rollhouse.sql.statement import Statement
from rollhouse.sql.types import SHAPES, Type

TIMES_OF_DAY = frozenset({"Time", "Time64"})
INTERVALS = frozenset(
    f"Interval{unit}"
    for units in (
        ("Nanosecond", "Microsecond", "Millisecond", "Second", "Minute", "Hour"),
        ("Day", "Week", "Month", "Quarter", "Year"),
    )
    for unit in units
)
SCALARS = frozenset(
    {f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64, 128, 256)}
    | {"BFloat16", "Float32", "Float64", "Decimal", "Bool", "Enum8", "Enum16", "String", "FixedString"}
    | {"Date", "Date32", "DateTime", "DateTime64", "UUID", "IPv4", "IPv6"}
    | TIMES_OF_DAY
    | INTERVALS
)
CONTAINERS = frozenset({"Array", "Map", "Tuple", "Nested", "QBit", "JSON", "Geometry"})
OBJECTS = frozenset({"Map", "Tuple", "JSON"})
"""Families whose values may have keys."""
MIXED = frozenset({"Variant", "Dynamic"})
WRAPPERS = frozenset({"Nullable", "LowCardinality", "SimpleAggregateFunction"})
RENAMED = frozenset({"DateTime32", "Decimal32", "Decimal64", "Decimal128", "Decimal256", "Enum"})
"""Families that the engine renames to one of the scalars when it creates a column."""
REFUSED = {
    "AggregateFunction": "a state is bytes that cannot be checked",
    "Nothing": "it has no values",
}
"""Why an event cannot give a value of each of these families."""

READ = SCALARS | CONTAINERS | SHAPES.keys() | MIXED


def is_scalar(type: Type) -> bool:
    return type.bare.name in SCALARS


def is_mixed(type: Type) -> bool:
    """Whether `type` is a Variant or Dynamic, which stores the JSON values `7` and `"7"` as different types."""
    return type.bare.family in MIXED


def takes_null(type: Type) -> bool:
    return type.nullable or is_mixed(type) or type.bare.name == "Geometry"


def holds_any_json(type: Type) -> bool:
    """Whether `type` has a JSON, Variant or Dynamic at any depth."""
    return any(part.family in (*MIXED, "JSON") for part in type.walk())


def refusal(type: Type) -> str:
    """Return why events cannot fill some part of `type`, or '' if they can fill all of it."""
    family = next((part.family for part in type.walk() if part.family not in READ), None)
    if family is None:
        return ""
    return f"events cannot give a value of type {family}: {REFUSED.get(family, 'Rollhouse has no checks for it')}"


def with_typed_paths(engine: Engine, type: Type) -> Type:
    """Return `type` with the typed paths of each JSON in it filled in as its labels and inner types."""
    if type.name.startswith("JSON("):
        paths = engine.value(f"SELECT JSONAllPathsWithTypes(defaultValueOfTypeName({literal(type.name)}))")
        if paths:
            declared = ", ".join(f"{quote(f'c{n}')} {each}" for n, each in enumerate(paths.values()))
            columns = Statement.parse(engine.parser, f"CREATE TABLE t ({declared}) ENGINE = Null", "default").columns
            type = replace(type, inner=tuple(column.type for column in columns), labels=tuple(paths))
    return replace(type, inner=tuple(with_typed_paths(engine, part) for part in type.inner))
