"""Writing parsed Protobuf messages as JSON lines, so that their values are checked like all others.

It goes field by field, and takes each from all the messages at once, so no Python code runs for a single value.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import cache, reduce
from itertools import chain, compress
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import numpy
import pyarrow as pa
from google.protobuf.descriptor import Descriptor
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.unknown_fields import UnknownFieldSet

from rollhouse.ingest.formats import protobuf_texts as texts
from rollhouse.ingest.formats.protobuf_columns import Place, is_map, member_names
from rollhouse.ingest.formats.protobuf_parser import attribute, parse
from rollhouse.ingest.formats.protobuf_texts import Numbers
from rollhouse.sql.types import Type

MISFIT = "the message does not fit its Protobuf schema"

_INT32, _UINT32 = range(-(2**31), 2**31), range(2**32)
_NUMBERS: dict[int, tuple[str, range | None]] = {
    Field.CPPTYPE_INT32: ("int64", _INT32),
    Field.CPPTYPE_UINT32: ("uint64", _UINT32),
    Field.CPPTYPE_INT64: ("int64", None),
    Field.CPPTYPE_UINT64: ("uint64", None),
    Field.CPPTYPE_ENUM: ("int64", _INT32),
    Field.CPPTYPE_BOOL: ("uint64", range(2)),
    Field.CPPTYPE_FLOAT: ("float32", None),
    Field.CPPTYPE_DOUBLE: ("float64", None),
}
"""For each kind of number, NumPy's type for it as it is parsed, and its range if that is narrower."""
_WRAPPERS = ("Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String", "Bytes", "List")
_ONE_VALUE = {*(f"google.protobuf.{each}Value" for each in _WRAPPERS), "google.protobuf.Struct", "google.type.Decimal"}
"""The types that stand for their one field."""
_JSON = ("google.protobuf.Struct", "google.protobuf.ListValue", "google.protobuf.Value")
_AS_JSON = Place((((), Type("JSON")),))
_KEEP_TEXT = {"String", "FixedString", "JSON", "Dynamic", "Variant"}
"""The columns that would store a remark about a value as if it were the value."""
_MOST_DECIMAL_BYTES = 1024


class Written(NamedTuple):
    lines: pa.Array
    """One for each message, with its newline."""
    faults: dict[int, str]
    """For the messages whose line is not to be used, why."""


Places = Callable[[Descriptor], Mapping[str, Place]]
"""Given a type of message, returns the members that its events have."""


def as_json_lines(type: Descriptor, bodies: pa.Array, places: Places, *, with_oneofs: bool) -> Written:
    """Return an event for each of `bodies`."""
    parsed = parse(type, bodies)
    writer = _Writer(parsed.has_unknown_fields, with_oneofs, cache(places))
    writer.faults |= dict.fromkeys(parsed.broken, f"its bytes are not a whole {type.full_name}")
    messages = _Values(parsed.messages, numpy.arange(len(bodies)))
    unknown = writer.check(type, messages)
    members = writer.event_members(type, messages)
    for row, numbers in unknown.items():
        if not parsed.messages[row].ListFields():
            writer.faults.setdefault(row, f"{type.full_name} has none of its fields, such as number {numbers[0]}")
    if unknown := {row: numbers for row, numbers in unknown.items() if row not in writer.faults}:
        # No column takes this member, so it is reported, or refused, like any other unknown field.
        firsts = sorted(set(map(min, unknown.values())))
        name = f"unknown to {type.name}: number {' or '.join(map(str, firsts[:5]))}{' or another' * bool(firsts[5:])}"
        members[name] = texts.of([b"true" if row in unknown else None for row in range(len(bodies))])
    return Written(texts.objects(members, len(bodies), b"\n"), writer.faults)


class _Values(NamedTuple):
    """The values of one field, in any number of messages."""

    values: list[Any]
    rows: Numbers
    """For each value, the number of the outermost message that it is in."""

    def each(self, function: Callable[[Any], Any], dtype: str) -> Numbers:
        return numpy.fromiter(map(function, self.values), dtype, len(self.values))

    def get(self, field: Field) -> "_Values":
        return _Values(list(map(attrgetter(attribute(field)), self.values)), self.rows)

    def has(self, field: Field) -> Numbers:
        return self.each(methodcaller("HasField", attribute(field)), "bool")

    def only(self, kept: Numbers) -> "_Values":
        return self if kept.all() else _Values(list(compress(self.values, kept.tolist())), self.rows[kept])


class _Writer:
    def __init__(self, has_unknown_fields: bool, with_oneofs: bool, places: Places) -> None:
        self._has_unknown_fields, self._with_oneofs, self._places = has_unknown_fields, with_oneofs, places
        self.faults: dict[int, str] = {}

    def event_members(self, type: Descriptor, messages: _Values) -> dict[str, pa.Array]:
        places = self._places(type)
        return {name: self.at_path(type, name.split("."), messages, place) for name, place in places.items()}

    def check(self, type: Descriptor, messages: _Values) -> dict[int, list[int]]:
        """Find required fields that are missing, and fields in another encoding. Return each row's unknown numbers."""
        for field in type.fields:
            if field.is_required:
                self._reject(messages, ~messages.has(field), f"the required field {field.full_name} is missing")
        found = {}
        if self._has_unknown_fields:
            known = {field.number: field for field in type.fields}
            for row, unknown in zip(messages.rows.tolist(), map(UnknownFieldSet, messages.values), strict=True):
                if unknown:
                    found[row] = numbers = [unknown[n].field_number for n in range(len(unknown))]
                    if not known.keys().isdisjoint(numbers):
                        field = known[min(known.keys() & numbers)]
                        self.faults.setdefault(row, f"{field.full_name} was written as another type")
        return found

    def at_path(self, type: Descriptor, path: Sequence[str], messages: _Values, place: Place) -> pa.Array:
        """Return the texts of a member of `messages`, or of one further inside. Each repeated step makes an array."""
        if path[0] not in type.fields_by_name:
            chosen = type.oneofs_by_name[path[0]].fields
            return texts.numbers(numpy.sum([messages.has(field) * field.number for field in chosen], axis=0))
        field = type.fields_by_name[path[0]]
        inner = field.message_type

        def write(values: _Values, place: Place) -> pa.Array:
            if not (inner and path[1:] and values.values):
                return self._values(field, values, place)
            self.check(inner, values)
            return self.at_path(inner, path[1:], values, place)

        if field.is_repeated:
            items, lengths = self._items(field, messages)
            if inner and is_map(inner) and not path[1:] and not place.is_list:
                return texts.lists(self._entries(inner, items, place.member(None)), lengths, b"{}")
            if inner and items.values and not path[1:] and not place.uses and self._may_be_records(inner):
                self.check(inner, items)
                return texts.lists(texts.objects(self.event_members(inner, items), len(items.values)), lengths)
            found = write(items, place.item)
            return texts.lists(texts.or_else(found, place.item.zero) if path[1:] and place.is_list else found, lengths)
        if not field.has_presence or is_map(type):
            return write(messages.get(field), place)
        is_set = messages.has(field)
        found = texts.spread(write(messages.only(is_set).get(field), place), is_set)
        if field.has_default_value and not field.containing_oneof and found.null_count:
            return texts.or_else(found, write(_default(field), place)[0].as_py())
        return found

    def _may_be_records(self, type: Descriptor) -> bool:
        """A list that no column takes is of use only to the setting `records`, which makes each item an event."""
        return type.full_name not in _JSON and any(place.uses for place in self._places(type).values())

    def _items(self, field: Field, messages: _Values) -> tuple[_Values, Numbers]:
        """Return the items of a repeated field, and how many each message has. In a map, a key's last entry counts."""
        lists = messages.get(field)
        lengths = lists.each(len, "int64")
        items = _Values(list(chain.from_iterable(lists.values)), messages.rows.repeat(lengths))
        if field.message_type and is_map(field.message_type) and lengths.max(initial=0) > 1:
            owners = numpy.arange(len(lengths)).repeat(lengths)
            keys = zip(owners.tolist(), items.get(field.message_type.fields_by_number[1]).values, strict=True)
            if len(last := dict(zip(keys, range(len(owners)), strict=True))) < len(owners):
                kept = numpy.isin(numpy.arange(len(owners)), list(last.values()))
                return items.only(kept), numpy.bincount(owners[kept], minlength=len(lengths))
        return items, lengths

    def _entries(self, type: Descriptor, entries: _Values, place: Place) -> pa.Array:
        self.check(type, entries)
        key, value = type.fields_by_number[1], type.fields_by_number[2]
        quote = b"" if key.type == Field.TYPE_STRING else b'"'
        keys, values = self._values(key, entries.get(key), Place()), self._values(value, entries.get(value), place)
        return texts.joined(quote, keys, quote + b":", texts.or_else(values, b"null"))

    def _values(self, field: Field, values: _Values, place: Place) -> pa.Array:
        if not values.values:
            return texts.of([])
        if field.message_type:
            return self._messages(field.message_type, values, place)
        if field.cpp_type == Field.CPPTYPE_STRING:
            return self._strings(field, values)
        numbers = self._numbers(field, values)
        if field.type == Field.TYPE_BOOL:
            return texts.choose(numbers != 0, b"true", b"false")
        columns = place.columns
        if not field.enum_type or (columns and all(each.is_number or each.bare.name == "Bool" for each in columns)):
            return texts.numbers(numbers)
        names = {each.number: f'"{each.name}"'.encode() for each in reversed(field.enum_type.values)}
        if not (found := texts.looked_up(numbers, names)).null_count:
            return found
        # An Enum would take a number for one of its own. It refuses a remark, but a column for text would keep that.
        if columns and all(map(_keeps_numbers, columns)):
            return texts.or_else(found, texts.numbers(numbers))
        if place.kinds & _KEEP_TEXT:
            is_unnamed = found.is_null().to_numpy(zero_copy_only=False)
            self._reject(values, is_unnamed, f"{field.full_name} has a value that {field.enum_type.name} does not name")
        remark = f'"<{field.enum_type.name} has no value '.encode(), texts.numbers(numbers), b'>"'
        return texts.or_else(found, texts.joined(*remark))

    def _numbers(self, field: Field, values: _Values) -> Numbers:
        dtype, allowed = _NUMBERS[field.cpp_type]
        numbers = numpy.fromiter(values.values, dtype, len(values.values))
        if allowed:
            is_outside = (numbers < allowed.start) | (numbers >= allowed.stop)
            self._reject(values, is_outside, f"{field.full_name} has a number that is out of its type's range")
        return numbers

    def _strings(self, field: Field, values: _Values) -> pa.Array:
        found = texts.of(values.values)
        if field.type == Field.TYPE_STRING:
            try:
                found.cast(pa.large_string())
            except pa.ArrowInvalid:
                is_broken = values.each(lambda each: each.decode(errors="ignore").encode() != each, "bool")
                self._reject(values, is_broken, f"{field.full_name} is not UTF-8 text")
        return texts.strings(found)

    def _messages(self, type: Descriptor, messages: _Values, place: Place) -> pa.Array:
        self.check(type, messages)
        is_by_fields = "Tuple" in place.kinds or place.deeper
        is_json = type.full_name in _JSON
        if (is_json or not is_by_fields) and (found := self._well_known(type, messages, place)) is not None:
            return found
        names = member_names(type, self._with_oneofs)
        members = {name: self.at_path(type, [name], messages, place.member(name)) for name in names}
        return texts.objects(members, len(messages.values))

    def _well_known(self, type: Descriptor, messages: _Values, place: Place) -> pa.Array | None:
        """Return the texts of a type that stands for one value, or None if `type` is not such a one."""

        def numbers(*names: str) -> Iterable[Numbers]:
            return (self._numbers(field, messages.get(field)) for field in map(type.fields_by_name.__getitem__, names))

        match type.full_name, [field.name for field in type.fields]:
            case name, [only] if name in _ONE_VALUE:
                return self.at_path(type, [only], messages, _AS_JSON if name in _JSON else Place())
            case "google.protobuf.Timestamp" | "google.protobuf.Duration", ["seconds", "nanos"]:
                write = texts.timestamps if type.name == "Timestamp" else texts.durations
                found, is_valid = write(*numbers("seconds", "nanos"))
                if place.kinds & _KEEP_TEXT:
                    self._reject(messages, ~is_valid, f"a {type.name} is out of range")
                return found
            case "google.protobuf.Value", ["null_value", *kinds]:
                return reduce(texts.or_else, (self.at_path(type, [kind], messages, _AS_JSON) for kind in kinds))
            case "google.type.Date", ["year", "month", "day"]:
                days = zip(*numbers("year", "month", "day"), strict=True)
                return texts.of(list(map(b'"%04d-%02d-%02d"'.__mod__, days)))
            case "confluent.type.Decimal", ["value", "precision", "scale"]:
                digits, [scales] = messages.get(type.fields[0]), numbers("scale")
                is_long = digits.each(len, "int64") > _MOST_DECIMAL_BYTES
                self._reject(digits, is_long, f"a decimal has more than {_MOST_DECIMAL_BYTES} bytes")
                return texts.of(list(map(_decimal, digits.values, scales.clip(_INT32.start, _INT32.stop).tolist())))
        return None

    def _reject(self, values: _Values, is_wrong: Numbers, why: str) -> None:
        for row in values.rows[is_wrong].tolist():
            self.faults.setdefault(row, why)


def _keeps_numbers(column: Type) -> bool:
    """Tell whether `column` stores a number as that number, wherever inside it that goes."""
    plain = (*_KEEP_TEXT, "Bool", "Array", "Map", "Tuple")  # The name of a JSON with typed paths is not among them.
    return all(each.is_number or each.name in plain for each in column.walk())


def _default(field: Field) -> _Values:
    """Return the default that a proto2 field declares, as if it had been parsed."""
    value = field.default_value
    return _Values([value.encode() if isinstance(value, str) else value], numpy.zeros(1, "int64"))


def _decimal(digits: bytes, scale: int) -> bytes:
    whole = int.from_bytes(digits[:_MOST_DECIMAL_BYTES], signed=True)
    return format(Decimal(f"{whole}e{-scale}"), "f" if abs(scale) < 100 else "e").encode()
