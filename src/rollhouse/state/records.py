"""Typed access to the journal, which stores JSON values by a kind and a key, both text."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, is_dataclass
from typing import Any, Generic, NamedTuple, TypeVar, overload

from rollhouse.sql.quoting import Name

_K = TypeVar("_K")
_V = TypeVar("_V")


class Mark(NamedTuple):
    """A change to one record, which counts once it is committed. The value None removes the record."""

    kind: str
    key: str
    value: Any


class Storage(ABC):
    """Where a target keeps its records."""

    @abstractmethod
    def read(self, kind: str, key: str) -> Any:
        """Return the JSON value of one record, or None."""

    @abstractmethod
    def read_all(self, kind: str) -> dict[str, Any]: ...

    @abstractmethod
    def frozen(self) -> AbstractContextManager[Iterable[Mark]]:
        """Yield every record as it is now. Entering is quick, and commits go on while the records are read."""

    @abstractmethod
    def commit(self, marks: Iterable[Mark]) -> None:
        """Write all of `marks`, or none."""

    @abstractmethod
    def forget(self, kind: str, *, older_than: float) -> None:
        """Remove the records that were written more than `older_than` seconds ago."""

    def holds(self, mark: Mark) -> bool:
        """Tell whether a record has the value that `mark` would give it."""
        stored = self.read(mark.kind, mark.key)
        return json.dumps(stored, sort_keys=True) == json.dumps(mark.value, sort_keys=True)


@dataclass(frozen=True)
class Keys(Generic[_K]):
    """How the keys of one kind of record are written as text."""

    write: Callable[[_K], str]
    read: Callable[[str], _K]


BY_TEXT = Keys[str](str, str)
BY_TABLE = Keys[Name](str, lambda text: Name.parse(text, ""))


@dataclass(frozen=True)
class Records(Generic[_K, _V]):
    """The records of one kind. `set` and `remove` change nothing: they return marks to commit."""

    storage: Storage
    kind: str
    keys: Keys[_K]
    from_json: Callable[[Any], _V] = lambda value: value
    prefix: str = ""
    """Starts each stored key, where several sorts of record share a kind."""

    @overload
    def get(self, key: _K) -> _V | None: ...
    @overload
    def get(self, key: _K, default: _V) -> _V: ...
    def get(self, key: _K, default: _V | None = None) -> _V | None:
        value = self.storage.read(self.kind, self.prefix + self.keys.write(key))
        return default if value is None else self.from_json(value)

    def has(self, key: _K) -> bool:
        return self.get(key) is not None

    def all(self) -> dict[_K, _V]:
        return self._typed(self.storage.read_all(self.kind).items())

    def among(self, marks: Iterable[Mark]) -> dict[_K, _V]:
        """Return the records of this kind that `marks` set."""
        return self._typed((key, value) for kind, key, value in marks if kind == self.kind and value is not None)

    def set(self, key: _K, value: _V | None) -> Mark:
        return Mark(self.kind, self.prefix + self.keys.write(key), _to_json(value))

    def remove(self, key: _K) -> Mark:
        return self.set(key, None)

    def forget(self, *, older_than: float) -> None:
        """Remove, at once, the records that were written more than `older_than` seconds ago."""
        self.storage.forget(self.kind, older_than=older_than)

    def _typed(self, stored: Iterable[tuple[str, Any]]) -> dict[_K, _V]:
        return {
            self.keys.read(key.removeprefix(self.prefix)): self.from_json(value)
            for key, value in stored
            if key.startswith(self.prefix)
        }


class Record(Generic[_V]):
    """A record of which a warehouse has one at most."""

    def __init__(self, storage: Storage, kind: str, key: str, from_json: Callable[[Any], _V] = lambda v: v) -> None:
        self._records, self._key = Records(storage, kind, BY_TEXT, from_json), key

    def get(self) -> _V | None:
        return self._records.get(self._key)

    def set(self, value: _V) -> Mark:
        return self._records.set(self._key, value)

    def remove(self) -> Mark:
        return self._records.remove(self._key)


class Names:
    """A set of objects. Each record's value is the name too, since a key cannot show a dot in a database's name."""

    def __init__(self, storage: Storage, kind: str) -> None:
        self._records = Records(storage, kind, BY_TABLE, lambda value: Name(*value))

    def has(self, name: Name) -> bool:
        return self._records.has(name)

    def all(self) -> frozenset[Name]:
        return frozenset(self._records.all().values())

    def add(self, name: Name) -> Mark:
        return self._records.set(name, name)

    def remove(self, name: Name) -> Mark:
        return self._records.remove(name)


def _to_json(value: object) -> object:
    """Dataclasses become objects, and names become text where they are keys. `json` writes a tuple as an array."""
    if isinstance(value, dict):
        return {str(key): _to_json(each) for key, each in value.items()}
    return dict(vars(value)) if is_dataclass(value) else value
