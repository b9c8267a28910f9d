"""Parsing Protobuf messages with Google's library, under a schema that lets it drop nothing.

Under the declared schema it would cut a number to 32 bits, and set aside one that a proto2 enum lacks. So all of these
are parsed as 64 bits, strings as bytes, and maps as their entries, to be checked later.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy
import pyarrow as pa
from google.protobuf import message_factory
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from rollhouse.ingest.formats import protobuf_frames, protobuf_texts

_WIDER: dict[int, Any] = {
    Field.TYPE_INT32: Field.TYPE_INT64,
    Field.TYPE_SINT32: Field.TYPE_SINT64,
    Field.TYPE_UINT32: Field.TYPE_UINT64,
    Field.TYPE_ENUM: Field.TYPE_INT64,
    Field.TYPE_BOOL: Field.TYPE_UINT64,
    Field.TYPE_STRING: Field.TYPE_BYTES,
}


class Parsed(NamedTuple):
    messages: list[Any]
    """Their fields are reached with `attribute`. An empty one takes the place of each that is broken."""
    broken: list[int]
    has_unknown_fields: bool
    """Whether any, at any depth, may have a field that its type lacks, or has in another encoding."""


def attribute(field: FieldDescriptor) -> str:
    """Return the name that a field has in a parsed message. Its own might be that of a method."""
    return f"f{field.number}"


def parse(type: Descriptor, bodies: pa.Array) -> Parsed:
    """Parse all `bodies` in one call, as the items of one list. If that fails, parse each by itself."""
    list_class, message_class = _classes(type)
    sizes = protobuf_frames.sizes(bodies)
    starts = protobuf_texts.looked_up(sizes, {size: b"\x0a" + _varint(size) for size in numpy.unique(sizes).tolist()})
    data = protobuf_texts.concatenated(protobuf_texts.joined(starts, bodies))
    try:
        whole = list_class.FromString(data)
    except DecodeError:
        each = [_parse_one(message_class, body) for body in bodies.to_pylist()]
        broken = [n for n, message in enumerate(each) if message is None]
        return Parsed([message_class() if message is None else message for message in each], broken, True)
    size = whole.ByteSize()
    whole.DiscardUnknownFields()
    has_unknown = whole.ByteSize() != size
    return Parsed(list((list_class.FromString(data) if has_unknown else whole).items), [], has_unknown)


def _parse_one(message_class: Any, body: bytes) -> Any:
    try:
        return message_class.FromString(body)
    except DecodeError:
        return None


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


@lru_cache(256)
def _classes(root: Descriptor) -> tuple[Any, Any]:
    """Return the class for a list of messages of type `root`, and that for one."""
    file = FileDescriptorProto(name="wide.proto")
    items = file.message_type.add(name="List").field
    items.add(name="items", number=1, label=Field.LABEL_REPEATED, type=Field.TYPE_MESSAGE, type_name=".M0")
    types, names = [root], {root: "M0"}
    for type in types:
        message = file.message_type.add(name=names[type])
        for n in range(len(type.oneofs)):
            message.oneof_decl.add(name=f"o{n}")
        for each in type.fields:
            label = Field.LABEL_REPEATED if each.is_repeated else Field.LABEL_OPTIONAL
            kind: Any = _WIDER.get(each.type, each.type)
            field = message.field.add(name=attribute(each), number=each.number, label=label, type=kind)
            if each.containing_oneof:
                field.oneof_index = each.containing_oneof.index
            if inner := each.message_type:
                if inner not in names:
                    names[inner] = f"M{len(types)}"
                    types.append(inner)
                field.type_name = f".{names[inner]}"
    built = DescriptorPool().AddSerializedFile(file.SerializeToString()).message_types_by_name
    return message_factory.GetMessageClass(built["List"]), message_factory.GetMessageClass(built["M0"])
