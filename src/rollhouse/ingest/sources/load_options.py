"""What `load` asks of the owner, and gets back. A forwarded command imports this, and need not import the engine."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rollhouse.errors import InputError
from rollhouse.reports import LoadReport

STDIN = "standard input"


class UnreadableError(InputError):
    """One file cannot be loaded, which is no reason to leave out the others."""


@dataclass(frozen=True)
class Load:
    path: Path
    label: str
    """What to call the file in messages."""
    format: str | None = None
    encoding: str | None = None
    header: bool = True
    again: bool = False
    address: str | None = None
    """Where the file is in a bucket, if `path` is a copy of it."""
    may_grow: bool = False
    """Whether `path` holds a stream that has not ended, so that only its whole records are taken."""
    is_streamed: bool = False
    """Whether `path` has been loaded before, and has only been added to."""
    is_trimmed: bool = False
    """Whether the bytes that were not needed have been given up."""


class Loaded(NamedTuple):
    report: LoadReport
    bytes_not_needed: int = 0
    """How much of the file's start a later load of it will not read, if that `is_streamed`."""
    can_stream: bool = True
    """False if each further load would read it from its start."""


def is_in_a_bucket(place: str) -> bool:
    return place.lower().startswith("s3://")
