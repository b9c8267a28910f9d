"""The files of a pattern on this machine. The kernel tells of most changes, and a listing finds the others."""

import logging
import os
import stat
import time
from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import watchfiles

from rollhouse.errors import InputError
from rollhouse.ingest.sources.files.patterns import Pattern, before_rotation
from rollhouse.ingest.sources.files.stores import Listed, Store

log = logging.getLogger("rollhouse")
logging.getLogger("watchfiles").setLevel(logging.ERROR)


class Folder(Store):
    may_grow = True

    def __init__(self, pattern: str, project: Path) -> None:
        self._pattern = Pattern(os.path.expanduser(pattern))  # noqa: PTH111
        self._base = str((project / self._pattern.base).resolve()).removesuffix("/") + "/"
        self._folders: set[str] = set()
        self._watched: set[str] = set()
        self._watcher: Generator[set[tuple[watchfiles.Change, str]], None, None] | None = None

    def list(self) -> dict[str, Listed]:
        found, folders, queue = {}, {}, [self._base]
        while queue:
            try:
                folder = queue.pop()
                if (identity := os.stat(folder)[1:3]) not in folders:  # noqa: PTH116
                    folders[identity] = folder
                    with os.scandir(folder) as entries:
                        for entry in entries:
                            if not entry.is_dir():
                                found[entry.path] = self.listed(entry.path)
                            elif self._pattern.may_be_in(entry.path.removeprefix(self._base)):
                                queue.append(entry.path)
            except FileNotFoundError:
                continue
            except OSError as error:
                raise InputError(f"cannot list {folder}: {error.strerror}") from None
        self._folders = set(folders.values())
        return {place: each for place, each in found.items() if each}

    def changes(self, seconds: float) -> dict[str, Listed | None] | None:
        is_new = self._folders != self._watched
        if is_new:
            self.close()
            self._watched = self._folders
            if self._folders:
                self._watcher = watchfiles.watch(
                    *self._folders, watch_filter=None, debounce=100, step=20, rust_timeout=int(1000 * seconds),
                    yield_on_timeout=True, recursive=False,
                )  # fmt: skip
        if not self._watcher:
            time.sleep(seconds)
            return {}
        try:
            places = {place for _, place in next(self._watcher)}
        except (OSError, RuntimeError) as error:
            if not isinstance(error, FileNotFoundError):
                log.warning("cannot watch %s, so it is only listed from time to time: %s", self._base, error)
            self._watcher, self._watched = None, set() if isinstance(error, FileNotFoundError) else self._watched
            return None
        names = {place: place.removeprefix(self._base) for place in places}
        if is_new or any(self._pattern.may_be_in(name) and Path(place).is_dir() for place, name in names.items()):
            return None
        return {place: self.listed(place) for place in places}

    def fetched(self, place: str) -> AbstractContextManager[Path]:
        return nullcontext(Path(place))

    def close(self) -> None:
        if self._watcher:
            self._watcher.close()
        self._watcher = None

    def listed(self, place: str) -> Listed | None:
        name = place.removeprefix(self._base)
        is_rotated = not self._pattern.matches(name)
        if not place.startswith(self._base) or (is_rotated and not self._pattern.matches(before_rotation(name))):
            return None
        try:
            found = os.stat(place)  # noqa: PTH116
        except OSError:
            return None
        listed = Listed(found.st_size, str(found.st_mtime_ns), found.st_ino, found.st_mtime, is_rotated)
        return listed if stat.S_ISREG(found.st_mode) else None
