"""Finding the type of a Protobuf message: in the .proto file that a table names, or in a schema of the registry."""

import base64
import binascii
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from google.protobuf.descriptor import Descriptor, FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from rollhouse.errors import SchemaError
from rollhouse.ingest.formats import protobuf_compiler as compiler
from rollhouse.ingest.formats.schema_registry import UnusableSchemaError
from rollhouse.project.kafka_tables import FormatSettings

_UNNAMED = "the_schema.proto"
_compiled: dict[tuple[Path, tuple[Path, ...]], tuple[FileDescriptor, Mapping[Path, bytes | None]]] = {}
"""For a file and the folders of its imports, the result and the contents from which it was compiled."""


def declared_type(schema: str, declared: FormatSettings) -> Descriptor:
    """Return the type that `schema`, as in `file.proto:Message`, names. The files are compiled again once they change.

    Raise ValueError for a mistake in the table, and SchemaError for those in the .proto files.
    """
    source = declared.values.get("format_schema_source", "file").lower()
    name, _, message = schema.rpartition(":") if ":" in schema and source == "file" else (schema, "", "")
    message = declared.values.get("format_schema_message_name") or message
    if source not in ("file", "string"):
        raise ValueError(f"format_schema_source is {source!r}; Rollhouse reads 'file' and 'string'")
    if not (name and message):
        raise ValueError("name a file and a message, as in kafka_schema = 'orders.proto:Order'")
    if source == "string":
        try:
            return _named(_from_texts(((_UNNAMED, schema),)), message, "the schema")
        except SchemaError as error:
            raise ValueError(f"line {error.problems[0].line} of the schema: {error.problems[0].message}") from None
    return _named(_from_file(name, declared.folders), message, name)


@lru_cache(256)
def registered_file(schemas: tuple[tuple[str, str], ...]) -> FileDescriptor | UnusableSchemaError:
    """Return the last of the registry's `schemas`, or why it cannot be used. It imports the others by their names.

    Confluent's registry gives them as descriptors in base64, and some others only as text.
    """
    named = tuple((name or _UNNAMED, text) for name, text in schemas)
    try:
        files = [file for name, text in named if (file := _serialized(name, text))]
        if len(files) < len(named):
            return _from_texts(named)
        imported = {name for each in files for name in each.dependency} - {each.name for each in files}
        return _built([*_included(tuple(sorted(imported))), *files])
    except (SchemaError, ValueError) as error:
        return UnusableSchemaError("the message's Protobuf schema is not valid", str(error).partition("\n")[0])


@lru_cache(256)
def is_text(schema: str) -> bool:
    """Tell whether the registry gave `schema` as the text of a .proto file, and not as a descriptor."""
    return _serialized(_UNNAMED, schema) is None


def types_at(file: FileDescriptor, indexes: Sequence[int], *, is_text: bool) -> list[Descriptor]:
    """Return the messages that a position in `file` may mean. Each index after the first chooses a nested message.

    A text does not show whether its producer counts the entry types of maps. No message has such a type itself.
    """
    found = [_type_at(file, indexes, counts_maps) for counts_maps in ((True, False) if is_text else (True,))]
    return [each for each in dict.fromkeys(found) if each and not each.GetOptions().map_entry]


def _type_at(file: FileDescriptor, indexes: Sequence[int], counts_maps: bool) -> Descriptor | None:
    found, choices = None, _in_order(file)
    for index in indexes:
        if not 0 <= index < len(choices):
            return None
        found = choices[index]
        choices = [each for each in found.nested_types if counts_maps or not each.GetOptions().map_entry]
    return found


def may_be_at(type: Descriptor, indexes: Sequence[int]) -> bool:
    """Tell whether `indexes` lead to `type`. Some producers count the entry types of maps, and others do not."""
    parent = type.containing_type
    if not indexes or (parent is None) != (len(indexes) == 1):
        return False
    siblings = list(parent.nested_types) if parent else _in_order(type.file)
    written = [each for each in siblings if not each.GetOptions().map_entry]
    is_here = any(type in each and each.index(type) == indexes[-1] for each in (siblings, written))
    return is_here and (parent is None or may_be_at(parent, indexes[:-1]))


@lru_cache(256)
def _in_order(file: FileDescriptor) -> list[Descriptor]:
    declared = FileDescriptorProto.FromString(file.serialized_pb).message_type
    return [file.message_types_by_name[each.name] for each in declared]


def _from_file(name: str, folders: Sequence[Path]) -> FileDescriptor:
    for each in (name, f"{name}.proto"):
        if path := compiler.find(each, folders):
            break
    else:
        looked = ", ".join(f"{os.path.relpath(folder, folders[0])}/" for folder in folders[1:])
        raise ValueError(f"{name.removesuffix('.proto')}.proto is neither in the project's folder nor in {looked}")
    # An import may start at any folder on the way to the file.
    path = Path(os.path.normpath(path))
    top = next((folder for folder in folders if path == folder / each and path.is_relative_to(folder)), path.parent)
    between = [folder for folder in reversed(path.parents) if folder.is_relative_to(top)]
    key = path, tuple(dict.fromkeys([*between, *folders]))
    file, contents = _compiled.get(key, (None, {}))
    if file and contents == _contents(contents):
        return file
    before = _contents([path, *contents])
    try:
        compiled = compiler.compile_file(path.relative_to(top).as_posix(), key[1])
    except SchemaError as error:
        raise SchemaError([replace(e, file=os.path.relpath(e.file, folders[0])) for e in error.problems]) from None
    _compiled[key] = _built(compiled.files), _contents(compiled.paths) | before
    return _compiled[key][0]


def _contents(paths: Iterable[Path]) -> dict[Path, bytes | None]:
    found: dict[Path, bytes | None] = dict.fromkeys(paths)
    for path in found:
        with suppress(OSError):
            found[path] = path.read_bytes()
    return found


@lru_cache(64)
def _from_texts(texts: tuple[tuple[str, str], ...]) -> FileDescriptor:
    return _built(compiler.compile_texts(texts[-1][0], dict(texts)))


@lru_cache(64)
def _included(names: tuple[str, ...]) -> Sequence[FileDescriptorProto]:
    """Return files that come with the compiler, and those that they import."""
    imports = "".join(f'import "{name}";' for name in names)
    return compiler.compile_texts(_UNNAMED, {_UNNAMED: f'syntax = "proto3"; {imports}'})[:-1] if names else ()


def _serialized(name: str, text: str) -> FileDescriptorProto | None:
    try:
        file = FileDescriptorProto.FromString(base64.b64decode(text.encode(errors="replace"), validate=True))
    except (binascii.Error, DecodeError):
        return None
    file.name = name
    return file


def _built(files: Sequence[FileDescriptorProto]) -> FileDescriptor:
    """Return the last of `files`. Of those with one name the first counts. Raise ValueError if one is not valid."""
    pool, added = DescriptorPool(), dict[str, FileDescriptor]()
    for each in files:
        try:
            added[each.name] = added.get(each.name) or pool.AddSerializedFile(each.SerializeToString())
        except TypeError as error:
            raise ValueError(f"{each.name}: {str(error).partition(': ')[2] or error}") from None
    return added[files[-1].name]


def _named(file: FileDescriptor, name: str, file_name: str) -> Descriptor:
    """Find a message by its name, with or without its package, and then by its own name at any depth."""
    for full_name in (f"{file.package}.{name}", name):
        with suppress(KeyError):
            found: Descriptor = file.pool.FindMessageTypeByName(full_name.lstrip("."))
            return found
    known = {each.full_name.removeprefix(f"{file.package}."): each for each in _with_nested(_in_order(file))}
    if len(nested := [each for path, each in known.items() if path.endswith(f".{name}")]) == 1:
        return nested[0]
    raise ValueError(f"{file_name} has no message {name}; it has {', '.join(known) or 'none'}")


def _with_nested(types: Iterable[Descriptor]) -> Iterator[Descriptor]:
    for each in types:
        if not each.GetOptions().map_entry:
            yield each
            yield from _with_nested(each.nested_types)
