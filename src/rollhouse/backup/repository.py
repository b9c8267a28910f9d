"""`Repository`: one backup in a store. `backup.json` is its manifest, and `data/` has each file under its checksum.

A new backup adds the files that are not there, replaces the manifest in one step, and only then deletes the files that
the new manifest does not name. So the place holds one whole backup whenever the process dies.
"""

import hashlib
import re

import pyarrow as pa

from rollhouse.backup.manifest import File, Manifest
from rollhouse.backup.stores import UNFINISHED, open_store
from rollhouse.errors import InputError

_MANIFEST, _DATA = "backup.json", "data"
_OURS = re.compile(rf"{_DATA}/[0-9a-f]{{64}}\.zst({re.escape(UNFINISHED)})?")


class Repository:
    def __init__(self, place: str) -> None:
        self._store = open_store(place)
        self.place = self._store.place
        self._copied_bytes = 0
        self._sizes: dict[str, int] = {}
        self._sound: set[File] = set()
        self._earlier: Manifest | None = None

    # Reading

    def manifest(self) -> Manifest:
        if found := self._read_manifest():
            return found
        raise InputError(f"{self.place} holds no finished backup; `rollhouse backup` writes one")

    def get(self, file: File) -> bytes:
        """Return a file's content. Raises InputError if it is missing or damaged."""
        data = self._store.read(_name(file))
        if data is None or _described(data) != file:
            fault = "is missing" if data is None else "does not match its checksum"
            raise InputError(f"the backup in {self.place} is damaged: {_name(file)} {fault}")
        return bytes(pa.input_stream(pa.py_buffer(data), compression="zstd").read())

    # Writing

    def begin(self) -> Manifest | None:
        """Start a new backup, and return the one that it will replace."""
        self._earlier, self._sizes = self._read_manifest(), self._store.sizes(_DATA)
        return self._earlier

    def has(self, file: File) -> bool:
        """Tell whether a file is there and sound. In a bucket, only its size is compared."""
        if file not in self._sound and self._sizes.get(_name(file)) == file.size:
            store = self._store
            if not store.is_cheap_to_read or _described(store.read(_name(file)) or b"") == file:
                self._sound.add(file)
        return file in self._sound

    def put(self, content: bytes) -> File:
        data = pa.compress(content, "zstd", asbytes=True)
        if not self.has(file := _described(data)):
            self._store.write(_name(file), data)
            self._sound.add(file)
            self._copied_bytes += file.size
        return file

    def finish(self, manifest: Manifest) -> int:
        """Make `manifest` the backup of this place, and return the bytes that were copied for it."""
        sizes = self._store.sizes(_DATA)
        if self._read_manifest() != self._earlier or any(sizes.get(_name(f)) != f.size for f in manifest.files):
            raise InputError(f"something else changed {self.place} during the backup; run it again")
        self._store.write(_MANIFEST, manifest.to_bytes())
        for name in filter(_OURS.fullmatch, sizes.keys() - set(map(_name, manifest.files))):
            self._store.delete(name)
        return self._copied_bytes

    def _read_manifest(self) -> Manifest | None:
        data = self._store.read(_MANIFEST)
        return None if data is None else Manifest.from_bytes(data, f"{self.place}/{_MANIFEST}")


def _name(file: File) -> str:
    return f"{_DATA}/{file.sha256}.zst"


def _described(data: bytes) -> File:
    return File(sha256=hashlib.sha256(data).hexdigest(), size=len(data))
