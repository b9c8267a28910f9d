"""Find the function by which a Summing or Aggregating table merges each of its columns."""

from collections import defaultdict
from dataclasses import dataclass

from rollhouse.model.pipeline import Merge, Table
from rollhouse.sql.columns import Column
from rollhouse.sql.types import Type

_KEY_ENDINGS = ("ID", "Key", "Type")
_KEY_TYPES = (
    "String",
    "FixedString",
    "Enum8",
    "Enum16",
    "Bool",
    "Date",
    "Date32",
    "DateTime",
    "Time",
    "UUID",
    "IPv4",
    "IPv6",
)


@dataclass(frozen=True)
class SummedMap:
    """A Nested column named `...Map`, whose values a Summing table adds up by their keys."""

    keys: tuple[Column, ...]
    values: tuple[Column, ...]


def merging_functions(table: Table) -> dict[str, str]:
    """Return the merging function of each column that has one. For a column of states, its name ends in `State`."""
    found = {name: "sum" for name, merge in table.merges.items() if merge is Merge.SUM}
    for column in table.stored:
        if table.merges[column.name] is Merge.FUNCTION and column.type.merged_by:
            found[column.name] = column.type.merged_by.name + "State" * (column.type.name == "AggregateFunction")
    return found


def arbitrary_columns(table: Table) -> list[str]:
    """Return the columns of a rollup for which a merge keeps the value of any one of a key's rows."""
    maps = summed_maps(table)
    return [name for name, merge in table.merges.items() if merge is Merge.ANY and name not in maps]


def declares_dependent_columns(table: Table) -> bool:
    """Tell whether the table's settings say that its arbitrary columns follow from its key."""
    return str(table.definition.settings.get("allow_dimensions_outside_sorting_key")).lower() in ("1", "true")


def summed_maps(table: Table) -> dict[str, SummedMap]:
    """Return the summed map that each column belongs to, if any.

    A Nested column with unsuitable types is left out: the engine keeps an arbitrary row's values for it.
    """
    nested: dict[str, list[Column]] = defaultdict(list)
    for column in table.stored if table.engine == "SummingMergeTree" else ():
        name, dot, _ = column.name.partition(".")
        if dot and name.endswith("Map") and column.type.name == "Array":
            nested[name].append(column)
    found: dict[str, SummedMap] = {}
    for first, *rest in nested.values():
        keys = first, *(column for column in rest if column.name.endswith(_KEY_ENDINGS))
        values = tuple(column for column in rest if column not in keys)
        is_summed = all(_can_be_key(key.type.inner[0]) for key in keys) and all(
            value.type.inner[0].is_number for value in values
        )
        if values and is_summed and all(table.merges[each.name] is not Merge.KEY for each in (*keys, *values)):
            found |= {column.name: SummedMap(keys, values) for column in (*keys, *values)}
    return found


def _can_be_key(type: Type) -> bool:
    return not type.nullable and (type.is_integer or type.bare.name in _KEY_TYPES)
