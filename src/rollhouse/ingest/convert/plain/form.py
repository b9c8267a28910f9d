"""The form that a table's plain events have: the pattern of a line, and how the engine parses it into columns."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import re2

from rollhouse.ingest.convert import containers, families
from rollhouse.ingest.convert.plain import values
from rollhouse.ingest.convert.plain.outline import NotPlainError, Outline
from rollhouse.ingest.convert.row_sql import Conversion
from rollhouse.ingest.field_matching import Inside, Match, Matcher, Path
from rollhouse.sql.columns import Column
from rollhouse.sql.quoting import literal, quote
from rollhouse.sql.types import Type

_LONGEST_PATTERN = 1 << 20
_MEMORY_FOR_MATCHING = 64 << 20
_OUR_ALIAS = re.compile(r"__(row|bad|[ksv]\d+|events|beside)")

_Wanted = Mapping[tuple[str, ...], Column]
"""The columns that an object fills, by their paths inside it."""


@dataclass(frozen=True)
class Form:
    outline: Outline
    pattern: str
    structure: str
    """The fields that are read, with their types, for the engine's `file` function."""
    columns: Mapping[str, str]
    """For each column that is filled, SQL for its value."""
    ignored: tuple[str, ...]
    """The fields that fill no column."""
    counted: Mapping[str, Column | None] = field(default_factory=dict)
    """The optional fields that the report counts, each with its column."""

    @cached_property
    def _lines(self) -> Any:
        options = re2.Options()
        options.encoding, options.max_mem, options.log_errors = options.Encoding.LATIN1, _MEMORY_FOR_MATCHING, False
        try:
            return re2.compile(rf"(?:{self.pattern}\r?\n)*".encode(), options)
        except re2.error:
            raise NotPlainError from None
        finally:
            re2.purge()  # Its cache would keep the memory of every form that has been tried.

    def other_lines(self, data: bytes) -> Iterator[int]:
        """Yield where each line of `data` starts that is not plain."""
        start = 0
        while (start := self._lines.match(data, start).end()) < len(data):
            yield start
            start = data.index(b"\n", start) + 1


def form_of(outline: Outline, conversion: Conversion, matcher: Matcher) -> Form:
    """Return the form of the events in `outline`, or raise NotPlainError."""
    objects = outline.objects()
    inside = {path: tuple(each.members) for path, each in objects.items()}
    match = matcher.match(outline.names, inside)
    columns = {column.name: column for column in conversion.columns}
    if match.fault or not match.fields.keys() | match.fallbacks.keys() <= columns.keys():
        raise NotPlainError
    wanted = {path: columns[name] for name, path in match.fields.items()}
    # Which field fills a column may depend on the others that an event has.
    always = [name for name in outline.names if name not in outline.optional]
    fewest = matcher.match(always, inside) if outline.optional else match
    if len(wanted) < len(match.fields) or not fewest.fields.items() <= match.fields.items():
        raise NotPlainError
    if any(_OUR_ALIAS.fullmatch(name) or any(map(str.isdigit, steps)) for name, *steps in wanted):
        raise NotPlainError
    optional_keys = {".".join((*path, name)) for path, each in objects.items() for name in each.optional}
    if not optional_keys.isdisjoint(match.ignored):
        raise NotPlainError  # They could not be counted.
    # An event without any value is a dead letter.
    is_deep = any(len(path) > 1 for path in wanted)
    has_value = any(
        path[0] not in outline.optional and not (is_deep and each.type.nullable) for path, each in wanted.items()
    )
    for name, field_name in match.fallbacks.items():
        if name not in match.fields:
            wanted[field_name,] = columns[name]
        elif columns[name].type.nullable:
            raise NotPlainError
    pattern, types = _object(outline, wanted, conversion, _leads(outline, inside, match, columns, matcher))
    sql = {column.name: _at(path) for path, column in wanted.items()}
    for whole, parts in conversion.flattened.items():
        if items := sql.pop(whole, None):
            labels = columns[whole].type.labels
            sql |= {part.name: _element(items, label) for part, label in zip(parts, labels, strict=True)}
        elif len({part.name in sql for part in parts}) > 1:
            raise NotPlainError  # The missing arrays would have to be padded.
    is_lacking_required = any(conversion.is_required(each) for each in columns.values() if each.name not in sql)
    if is_lacking_required or not has_value or len(pattern) > _LONGEST_PATTERN:
        raise NotPlainError
    structure = ", ".join(f"{quote(name)} {type.sql}" for name, type in types.items())
    return Form(outline, pattern, structure, sql, match.ignored, _counted(outline, wanted, conversion))


def _leads(
    outline: Outline, inside: Inside, match: Match, columns: Mapping[str, Column], matcher: Matcher
) -> Callable[[Path], bool]:
    """Return a test of whether an object at a path could fill a column. The pattern has to fix the keys of those."""
    direct = {name: path for name, path in match.fields.items() if not path[1:]}
    unsure = {name for name, path in direct.items() if path[0] in outline.optional or columns[name].type.nullable}
    if inside and unsure:
        without = matcher.match(outline.names, {**inside, **{direct[name]: None for name in unsure}})
        if without.fields != match.fields:
            raise NotPlainError
    settled = direct.keys() - unsure
    return lambda path: not matcher.columns_inside(path) <= settled


def _object(
    seen: Outline, wanted: _Wanted, conversion: Conversion, leads: Callable[[Path], bool], start: Path = ()
) -> tuple[str, dict[str, Type]]:
    """Return the pattern for an event or an envelope inside it, and the type of each member that is read."""
    by_member = defaultdict[str, dict[tuple[str, ...], Column]](dict)
    for (name, *path), each in wanted.items():
        by_member[name][tuple(path)] = each
    if seen.kinds != {tuple} or not by_member.keys() <= seen.members.keys():
        raise NotPlainError
    patterns, types, is_event = {}, {}, not start
    for name in seen.names:
        member, inside = seen.members[name], by_member[name]
        column, is_lead = inside.get(()), leads((*start, name))
        may_be_object = is_lead and column and (tuple in member.kinds or column.type.bare.family in families.OBJECTS)
        if inside and name in seen.optional and not (is_event and column and _may_be_left_out(column, conversion)):
            raise NotPlainError
        if not inside and not (is_lead and tuple in member.kinds):
            patterns[name] = values.any_but_object(member) if is_lead else values.any_json(member)
        elif not column:
            patterns[name], inner = _object(member, inside, conversion, leads, (*start, name))
            if inner:
                types[name] = Type("Tuple", tuple(inner.values()), labels=tuple(inner))
            elif not member.members or member.optional:
                raise NotPlainError  # An empty one does not count as ignored.
        elif may_be_object or len(inside) > 1 or any(each.name == containers.OPTIONAL for each in column.type.inner):
            raise NotPlainError
        else:
            is_text = is_event and column.type.bare.name == "String"
            pattern = (
                values.json_text(member, takes_objects=not is_lead) if is_text else values.value(column.type, member)
            )
            takes_null = column.type.nullable and not column.default and not conversion.is_required(column)
            patterns[name], types[name] = (
                values.or_null(pattern) if takes_null else pattern,
                values.as_read(column.type),
            )
    return values.members(patterns, seen.optional), types


def _may_be_left_out(column: Column, conversion: Conversion) -> bool:
    """Whether an event that lacks the column's field simply stores the zero or the NULL of its type."""
    is_nested = column.name.partition(".")[0] in conversion.flattened
    is_mapped = column.name in conversion.rules.settings.fields
    return not (column.default or conversion.is_required(column) or is_nested or is_mapped)


def _counted(outline: Outline, wanted: _Wanted, conversion: Conversion) -> dict[str, Column | None]:
    """Optional fields are counted by searching for their keys, so nothing else may look like one."""
    columns = {name: wanted.get((name,)) for name in outline.optional}
    counted = {name: column for name, column in columns.items() if column is None or conversion.gets_zero(column)}
    has_inner_keys = any(each.depth > 1 or tuple in each.kinds for each in outline.members.values()) or any(
        part.family in ("Map", "Tuple", "Nested", "JSON") for each in wanted.values() for part in each.type.walk()
    )
    has_raw_json = any(
        each.depth and ((name,) not in wanted or wanted[name,].type.bare.name == "String")
        for name, each in outline.members.items()
    )
    if counted and (
        has_inner_keys or has_raw_json or not all(name[:1].isalnum() or name[:1] == "_" for name in counted)
    ):
        raise NotPlainError
    return counted


def _at(path: tuple[str, ...]) -> str:
    return _element(_at(path[:-1]), path[-1]) if path[1:] else quote(path[0])


def _element(sql: str, name: str) -> str:
    return f"tupleElement({sql}, {literal(name)})"
