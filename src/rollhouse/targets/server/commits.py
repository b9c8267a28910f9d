"""Reading the commits of a journal on a server, be it this project's or another's."""

import json
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rollhouse.errors import WarehouseError
from rollhouse.sql.places import Places
from rollhouse.state.journal import Journal
from rollhouse.state.records import Mark
from rollhouse.targets.server.engine import Server
from rollhouse.targets.server.lease import look

Row = tuple[int, str, str, str]
"""A commit's number, its id, the id of the one before it, and its marks. A snapshot has none before it."""


class Commits(Journal):
    """The records of one project, as far as they have been read. They cannot be changed through this."""

    def __init__(self, engine: Server, places: Places) -> None:
        super().__init__()
        self._engine, self._places = engine, places
        self._reading = threading.Lock()
        self._forget_all()

    def read(self, kind: str, key: str) -> Any:
        found = self._marks[kind].get(key)
        return json.loads(found[0]) if found else None

    @contextmanager
    def frozen(self) -> Iterator[Iterable[Mark]]:
        with self._reading:
            kinds = [(kind, keys.copy()) for kind, keys in list(self._marks.items())]
        yield (Mark(kind, key, json.loads(value)) for kind, keys in kinds for key, (value, _) in keys.items())

    def read_all(self, kind: str) -> dict[str, Any]:
        return {key: json.loads(value) for key, (value, _) in list(self._marks[kind].items())}

    def commit(self, marks: Iterable[Mark]) -> None:
        raise NotImplementedError

    def forget(self, kind: str, *, older_than: float) -> None:
        raise NotImplementedError

    def catch_up(self) -> None:
        """Read up to the commit that the fence's lease names."""
        self._read_up_to(look(self._engine, self._places.state, "fence").table.split("-")[1])

    @property
    def _log(self) -> str:
        return f"{self._places.state}.journal"

    def _forget_all(self) -> None:
        self._marks: defaultdict[str, dict[str, tuple[Any, float]]] = defaultdict(dict)
        self._number, self._id, self._since_snapshot, self._epoch = 0, "0", 0, 0

    def _read_up_to(self, value: str) -> None:
        number, id, epoch = value.split("_")
        with self._reading:
            self._epoch = max(self._epoch, int(epoch))
            if int(number) <= self._number:
                return
            log = self._log
            snapshot = f"SELECT max(number) FROM {log} WHERE parent = '' AND number < {int(number) - 1}"
            found = self._engine.rows(f"SELECT * FROM {log} WHERE number > {self._number} AND number >= ({snapshot})")
            rows, chain = {row[1]: row for row in found}, []
            while id not in (self._id, ""):
                if id not in rows:
                    raise WarehouseError(f"{log} lacks a commit; restore {self._places.state} from a backup")
                chain.append(rows[id])
                id = rows[id][2]
            for row in reversed(chain):
                self._take_in(*row)

    def _take_in(self, number: int, id: str, parent: str, changes: str) -> None:
        marks = self._marks if parent else defaultdict(dict)
        for kind, key, value, written in json.loads(changes):
            if value is None:
                marks[kind].pop(key, None)
            else:
                marks[kind][key] = value, written
        self._marks, self._number, self._id = marks, number, id
        self._since_snapshot = self._since_snapshot + 1 if parent else 0
