"""Which columns the fields of a Protobuf message go to, as far as that decides how a value is written."""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from rollhouse.ingest.formats.base import DecodeContext
from rollhouse.sql.types import Type

_Use = tuple[tuple[str, ...], Type]
"""A path inside a value, and the type of the column, or of the part of one, that takes what is there."""

_ANY_TYPE = Type("Enum")
"""It stands for a column whose type is not known. An Enum is the one that would misread the number of an enum."""


@dataclass(frozen=True)
class Place:
    """Where a value goes, which may be several columns. All the items of a repeated field have one place."""

    uses: tuple[_Use, ...] = ()

    @property
    def columns(self) -> list[Type]:
        """The types that take the value itself. A String or JSON column also takes each value inside its own."""
        return [type for path, type in self.uses if not path]

    @property
    def deeper(self) -> list[_Use]:
        return [(path, type) for path, type in self.uses if path]

    @property
    def kinds(self) -> set[str]:
        return {each.bare.family for each in self.columns}

    @property
    def is_list(self) -> bool:
        return bool(self.kinds & {"Array", "Nested"})

    @property
    def item(self) -> "Place":
        deeper = [(path[1:] if path[0].isdecimal() else path, type) for path, type in self.deeper]
        return Place((*(((), _element(each)) for each in self.columns), *deeper))

    def member(self, name: str | None) -> "Place":
        """Return the place of a field of the value, or with None that of all the values of a map."""
        deeper = [(path[1:], type) for path, type in self.deeper if _is_named(path[0], name)]
        return Place((*(((), part) for each in self.columns for part in _parts(each, name)), *deeper))

    @property
    def zero(self) -> bytes:
        """The JSON for a missing element of an array. It is null for a type that takes that, or has no zero."""
        column = next(iter(self.columns), None)
        if not column or column.nullable:
            return b"null"
        zeros = {"String": b'""', "FixedString": b'""', "Bool": b"false", "Array": b"[]", "Map": b"{}", "Tuple": b"{}"}
        return b"0" if column.is_number else zeros.get(column.bare.name, b"null")


def _element(column: Type) -> Type:
    bare = column.bare
    if bare.name == "Nested":
        return Type("Tuple", bare.inner, labels=bare.labels)
    return bare.inner[0] if bare.name == "Array" else column


def _parts(column: Type, name: str | None) -> Sequence[Type]:
    bare = column.bare
    if bare.name == "Tuple":
        return [type for label, type in zip(bare.labels, bare.inner, strict=False) if _is_named(label, name)]
    return [bare.inner[1] if bare.name == "Map" else column]


def _is_named(step: str, name: str | None) -> bool:
    return name is None or _letters(step) == _letters(name)


def places(type: Descriptor, context: DecodeContext, *, with_oneofs: bool) -> dict[str, Place]:
    """Return the members that the event for a message has, with their places.

    As in ClickHouse, a column `buyer_name` or `buyer.name` takes `name` from the message in `buyer`. The event then has
    the member `buyer.name`, and `buyer` only if a column takes that too.
    """
    own, wanted = member_names(type, with_oneofs), Counter(map(_letters, context.wanted_fields))
    paths = dict(_paths(type, "", wanted.keys() - {*map(_letters, own)}, with_oneofs))
    taken = context.column_types([*own, *paths])
    # For a column that is not an array, `labels_value` is the entry "value" of a map, and not all of its values.
    lists = {path[0] for path, column in taken.items() if column.bare.name == "Array"}
    flattened = [name for name, parent in paths.items() if name in lists or not is_map(parent)]
    if len(flattened) < len(paths):
        taken = context.column_types([*own, *flattened])
    uses = [*taken.items(), *_entries_by_name(type, context, {_letters("".join(path)) for path in taken})]
    # Of several columns that take one path, the context tells the type of only one.
    uses += [(path, _ANY_TYPE) for path in taken if wanted[_letters("".join(path))] > 1]
    opened = {name.partition(".")[0] for name in flattened} - {path[0] for path, _ in uses}
    return {
        name: Place(tuple((path[1:], column) for path, column in uses if path[0] == name))
        for name in [*own, *flattened]
        if name not in opened
    }


def member_names(type: Descriptor, with_oneofs: bool) -> list[str]:
    """Return the names of the fields of `type`, and of its oneofs, less those that stand for `optional`."""
    oneofs = [each.name for each in type.oneofs if with_oneofs and not each.name.startswith("_")]
    return [each.name for each in type.fields] + oneofs


def is_map(type: Descriptor) -> bool:
    """Tell whether `type` is that of the entries of a map."""
    return bool(type.GetOptions().map_entry)


def _paths(type: Descriptor, start: str, wanted: Set[str], with_oneofs: bool) -> Iterator[tuple[str, Descriptor]]:
    """Yield the paths into the messages inside `type` whose letters are among `wanted`, each with its last message."""
    for each in type.fields:
        path, inner = f"{start}{each.name}.", each.message_type
        letters = _letters(path)
        if inner and letters != _letters(start) and any(name.startswith(letters) for name in wanted):
            inside = (path + name for name in member_names(inner, with_oneofs))
            yield from ((name, inner) for name in inside if _letters(name) in wanted)
            yield from _paths(inner, path, wanted, with_oneofs)


def _entries_by_name(type: Descriptor, context: DecodeContext, filled: Set[str]) -> Iterator[_Use]:
    """Yield the columns that are not `filled` and may take a value from a map, as `labels_env` does from `labels`."""
    for name in context.wanted_fields:
        for path in () if _letters(name) in filled else _into_maps(type.fields, _letters(name)):
            if column := context.column_types([name]).get((name,)):
                yield path, column


def _into_maps(fields: Sequence[FieldDescriptor], letters: str) -> Iterator[tuple[str, ...]]:
    """Yield the paths that spell `letters` and lead through a map. A key may end at any letter."""
    for each in fields:
        inner, rest = each.message_type, letters.removeprefix(_letters(each.name))
        if not inner or rest in ("", letters):
            continue
        if not each.is_repeated:
            yield from ((each.name, *path) for path in _into_maps(inner.fields, rest))
        elif is_map(inner):
            value = inner.fields_by_number[2].message_type
            ends = [field.name for field in value.fields if rest[1:].endswith(_letters(field.name))] if value else []
            yield from ((each.name, rest, end) for end in ends) if ends else [(each.name, rest)]


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()
