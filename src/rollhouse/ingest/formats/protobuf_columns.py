"""Which columns the fields of a Protobuf message go to, as far as that decides how a value is written."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field

from google.protobuf.descriptor import Descriptor

from rollhouse.ingest.formats.base import DecodeContext
from rollhouse.sql.types import Type


@dataclass(frozen=True)
class Place:
    """Where a value goes. All the items of a repeated field have one place."""

    column: Type | None = None
    """The type of the column, or of the part of one, that takes the value."""
    deeper: Mapping[tuple[str, ...], Type] = field(default_factory=dict)
    """The columns that take paths inside the value."""

    @property
    def kind(self) -> str:
        return self.column.bare.name if self.column else ""

    @property
    def item(self) -> "Place":
        deeper = {path[1:] if path[0].isdecimal() else path: type for path, type in self.deeper.items()}
        column = self.column.bare if self.column else deeper.get(())
        if column and self.kind in ("Array", "Nested"):
            column = column.inner[0] if self.kind == "Array" else Type("Tuple", column.inner, labels=column.labels)
        return Place(column, {path: type for path, type in deeper.items() if path})

    @property
    def map_value(self) -> "Place":
        if self.column and self.kind == "Map":
            return Place(self.column.bare.inner[1])
        types = {type for path, type in self.deeper.items() if len(path) == 1}
        return Place(types.pop() if len(types) == 1 else None)

    def member(self, name: str) -> "Place":
        inside = {path[1:]: type for path, type in self.deeper.items() if path[0] == name}
        column = inside.pop((), None)
        if self.column and self.kind == "Tuple":
            parts = zip(self.column.bare.labels, self.column.bare.inner, strict=False)
            column = next((type for label, type in parts if _letters(label) == _letters(name)), column)
        return Place(column, inside)

    @property
    def zero(self) -> bytes:
        """The JSON for a missing element of an array. It is null for a type that takes that, or has no zero."""
        if not self.column or self.column.nullable:
            return b"null"
        zeros = {"String": b'""', "FixedString": b'""', "Bool": b"false", "Array": b"[]", "Map": b"{}", "Tuple": b"{}"}
        return b"0" if self.column.is_number else zeros.get(self.kind, b"null")


def places(type: Descriptor, context: DecodeContext, *, with_oneofs: bool) -> dict[str, Place]:
    """Return the members that the event for a message has, with their places.

    As in ClickHouse, a column `buyer_name` or `buyer.name` takes `name` from the message in `buyer`. The event then has
    the member `buyer.name`, and `buyer` only if a column takes that too.
    """
    own = member_names(type, with_oneofs)
    flattened = list(_paths(type, "", {*map(_letters, context.wanted_fields)} - {*map(_letters, own)}, with_oneofs))
    taken = context.column_types([*own, *flattened])
    names = {path[0] for path in taken}
    opened = {name.partition(".")[0] for name in flattened} - names
    return {name: Place(deeper=taken).member(name) for name in [*own, *flattened] if name not in opened}


def member_names(type: Descriptor, with_oneofs: bool) -> list[str]:
    """Return the names of the fields of `type`, and of its oneofs, less those that stand for `optional`."""
    oneofs = [each.name for each in type.oneofs if with_oneofs and not each.name.startswith("_")]
    return [each.name for each in type.fields] + oneofs


def _paths(type: Descriptor, start: str, wanted: Set[str], with_oneofs: bool) -> Iterator[str]:
    """Yield the paths into the messages inside `type` whose letters are among `wanted`."""
    for each in type.fields:
        path = f"{start}{each.name}."
        letters = _letters(path)
        if each.message_type and letters != _letters(start) and any(name.startswith(letters) for name in wanted):
            inside = (path + name for name in member_names(each.message_type, with_oneofs))
            yield from (name for name in inside if _letters(name) in wanted)
            yield from _paths(each.message_type, path, wanted, with_oneofs)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()
