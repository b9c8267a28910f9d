"""A value that is made from files, and made again when they change."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from rollhouse.errors import SettingsError

log = logging.getLogger("rollhouse")

_T = TypeVar("_T")


class WatchedFiles(Generic[_T]):
    def __init__(self, what: str, paths: Sequence[Path], load: Callable[[], _T]) -> None:
        """`load` raises SettingsError if the files are of no use. That is passed on only here."""
        self._what, self._paths, self._load = what, paths, load
        self._loaded = self._seen = self._contents()
        self.value = load()
        self.failure: str | None = None
        """Why `value` is not what the files hold now."""

    def refresh(self) -> None:
        """Take up a change once two calls in a row have seen it, so that a half-written file does not count."""
        before, self._seen = self._seen, self._contents()
        if not before == self._seen != self._loaded:
            return
        self._loaded = self._seen
        try:
            self.value, self.failure = self._load(), None
            log.info("now using the new %s", self._what)
        except SettingsError as error:
            self.failure = f"`run` goes on with the old {self._what}: {error}"
            log.error("%s", self.failure)

    def _contents(self) -> list[bytes] | None:
        try:
            return [path.read_bytes() for path in self._paths]
        except OSError:
            return None


def read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
