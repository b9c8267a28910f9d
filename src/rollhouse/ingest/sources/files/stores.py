"""`Store`: the files that a pattern matches, in a folder or in a bucket."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from rollhouse.errors import InputError
from rollhouse.ingest.sources.load_options import is_in_a_bucket


class UnreachableError(InputError):
    """Trying again may help, though the object stays as it is."""


class Listed(NamedTuple):
    size: int
    version: str
    """It changes with the content: the time of the last write, or an ETag."""
    inode: int
    modified: float
    is_rotated: bool = False
    """Whether the pattern matches only the name that it had before it was rotated."""


class Store(ABC):
    """Files are named by their absolute path, or their address."""

    may_grow: bool
    """Whether a file can be seen before it is whole."""

    @abstractmethod
    def list(self) -> dict[str, Listed]:
        """Raises InputError if the store cannot be reached."""

    @abstractmethod
    def changes(self, seconds: float) -> Mapping[str, Listed | None] | None:
        """Wait so long at most, and return some of the changes since `list`. None asks for a new `list`."""

    @abstractmethod
    def fetched(self, place: str) -> AbstractContextManager[Path]: ...

    def listed(self, place: str) -> Listed | None:
        """Return a file of a store whose files are rotated, if the pattern stands for it."""
        return None

    def close(self) -> None:  # noqa: B027
        """Stop looking for changes."""


def open_store(pattern: str, project: Path) -> Store:
    if is_in_a_bucket(pattern):
        from rollhouse.ingest.sources.files.bucket import Bucket

        return Bucket(pattern)
    from rollhouse.ingest.sources.files.folder import Folder

    return Folder(pattern, project)
