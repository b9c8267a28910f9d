"""`Store`: where the files of a backup are kept. This has the one for a folder."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rollhouse.errors import InputError
from rollhouse.fsync import sync
from rollhouse.ingest.sources.load_options import is_in_a_bucket

UNFINISHED = ".tmp"
"""The suffix of a file that is being written."""


class Store(ABC):
    """Each method raises InputError if the place cannot be used."""

    place: str
    is_cheap_to_read: bool

    @abstractmethod
    def sizes(self, folder: str) -> dict[str, int]:
        """Return the size of each file in `folder`, by its name from the store's top."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """Return None if there is no such file."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Store a file durably. Whenever the process dies, it is the old file or the new one."""

    @abstractmethod
    def delete(self, name: str) -> None: ...


def open_store(place: str) -> Store:
    if is_in_a_bucket(place):
        from rollhouse.backup.bucket import Bucket  # boto3 is slow to import.

        return Bucket(place)
    if not place or "://" in place:
        raise InputError("a backup's place is a folder, or looks like s3://bucket/prefix")
    return _Folder(Path(place).absolute())


class _Folder(Store):
    is_cheap_to_read = True

    def __init__(self, root: Path) -> None:
        self._root, self.place = root, os.path.normpath(root)

    def sizes(self, folder: str) -> dict[str, int]:
        with self._using("read"), suppress(FileNotFoundError):
            return {f"{folder}/{path.name}": path.stat().st_size for path in (self._root / folder).iterdir()}
        return {}

    def read(self, name: str) -> bytes | None:
        with self._using("read"), suppress(FileNotFoundError):
            return (self._root / name).read_bytes()
        return None

    def write(self, name: str, data: bytes) -> None:
        path, draft = self._root / name, self._root / (name + UNFINISHED)
        with self._using("write to"):
            for folder in reversed([each for each in path.parents if not each.exists()]):
                folder.mkdir(mode=0o700, exist_ok=True)
                sync([folder.parent])
            try:
                draft.write_bytes(data)
                sync([draft])
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
            sync([path.parent])

    def delete(self, name: str) -> None:
        with self._using("write to"):
            (self._root / name).unlink(missing_ok=True)

    @contextmanager
    def _using(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot {verb} {self.place}: {error.strerror}") from None
