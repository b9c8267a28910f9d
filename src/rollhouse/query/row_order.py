"""Sort an answer's rows as the engine would."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollhouse.query.request import Order
from rollhouse.sql.types import Type

Row = tuple[Any, ...]


def ordered(rows: list[Row], names: list[str], types: Mapping[str, Type], order: Sequence[Order]) -> list[Row]:
    """NULL is last in both directions, and an Enum goes by its numbers. Rows that tie keep their order."""
    for each in reversed(order):
        position, type = names.index(each.field), types.get(each.field, Type("")).bare
        known = [row for row in rows if row[position] is not None]
        numbers: Any = dict(zip(type.labels, type.parameters, strict=True)) if type.name.startswith("Enum") else {}
        known.sort(
            key=lambda row: numbers.get(row[position]) if numbers else _comparable(row[position]),
            reverse=each.direction == "desc",
        )
        rows = known + [row for row in rows if row[position] is None]
    return rows


def _comparable(value: Any) -> Any:
    return repr(value) if isinstance(value, dict | list) else value
