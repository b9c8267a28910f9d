"""The stored format of a backup: a manifest, and the files that it names by their checksums.

Rows are in ClickHouse's format RowBinary. The engine's own BACKUP writes only to places that a server's configuration
allows, and an older server cannot read the parts in it. The format Native cuts the totals of a `sumMap` state short.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from rollhouse.errors import InputError
from rollhouse.sql.quoting import Name, quote

FORMAT_VERSION = 1
ROW_FORMAT = "RowBinary"
FILE_BYTES = 16 << 20
"""About the most that a file holds before it is compressed."""


class File(BaseModel, frozen=True):
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    """Of its bytes as they are stored, which is with zstd."""
    size: int


class Piece(BaseModel, frozen=True):
    """Consecutive rows of a part."""

    file: File
    rows: int


class Part(BaseModel, frozen=True):
    key: str
    """It stays the same while the part and its table's columns do, so a later backup need not read the part."""
    pieces: list[Piece]


class Rows(BaseModel, frozen=True):
    """All rows of one table, in the order in which they arrived."""

    of: Literal["table", "dead letters", "paused view"]
    name: Name
    columns: list[tuple[str, str]]
    """Each with its type."""
    parts: list[Part] = []

    @property
    def pieces(self) -> list[Piece]:
        return [piece for part in self.parts for piece in part.pieces]

    @property
    def count(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    @property
    def structure(self) -> str:
        return ", ".join(f"{quote(name)} {type}" for name, type in self.columns)


class Definition(BaseModel, frozen=True):
    name: Name
    sql: str
    has_secret: bool
    """Whether `sql` hides a secret, so that only the project's files can give the whole statement."""
    is_paused: bool = False


class Manifest(BaseModel, frozen=True):
    """Names in the project's database are stored under `relocation.STAND_IN`."""

    id: str
    warehouse: str
    """The id of the warehouse that wrote it."""
    moment: float
    timezone: str
    definitions: list[Definition]
    functions: list[Definition]
    rows: list[Rows]
    journal: list[File]
    """A line of JSON for each record."""
    requests: list[File]
    """A line of JSON for each request that waited in the log."""
    notes: list[str]

    @property
    def files(self) -> set[File]:
        return {*self.journal, *self.requests, *(piece.file for each in self.rows for piece in each.pieces)}

    def to_bytes(self) -> bytes:
        content = self.model_dump(mode="json")
        return json.dumps({"format": FORMAT_VERSION, "sha256": _checksum(content), "backup": content}).encode()

    @classmethod
    def from_bytes(cls, data: bytes, place: str) -> "Manifest":
        """Raises InputError if it is damaged, or of a newer format."""
        try:
            stored = json.loads(data)
            if stored["format"] > FORMAT_VERSION:
                raise InputError(
                    f"{place} has format version {stored['format']}, and this Rollhouse reads up to {FORMAT_VERSION}; "
                    "upgrade Rollhouse"
                )
            if stored["sha256"] == _checksum(stored["backup"]):
                return cls.model_validate(stored["backup"])
        except (ValueError, KeyError, TypeError, ValidationError):
            pass
        raise InputError(f"{place} is damaged, or is not from Rollhouse, so nothing was changed; use another place")


Put = Callable[[bytes], File]
Get = Callable[[File], bytes]


def put_lines(put: Put, values: Iterable[object]) -> list[File]:
    """Store each of `values` as a line of JSON."""
    files, lines = [], bytearray()
    for value in values:
        lines += json.dumps(value).encode() + b"\n"
        if len(lines) >= FILE_BYTES:
            files.append(put(bytes(lines)))
            lines.clear()
    return [*files, put(bytes(lines))] if lines else files


def get_lines(get: Get, files: Iterable[File]) -> Iterator[Any]:
    return (json.loads(line) for file in files for line in get(file).splitlines())


def _checksum(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
