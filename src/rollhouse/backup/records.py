"""The journal's records in a backup: all of them, except those that are about one warehouse's own storage."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from rollhouse.backup.relocation import Relocation
from rollhouse.sql.quoting import Name
from rollhouse.state.journal import Journal
from rollhouse.state.records import Mark


class RecordsCopy(Journal):
    """A journal in memory, with those of `marks` that can move to another warehouse."""

    def __init__(self, marks: Iterable[Mark]) -> None:
        super().__init__()
        self._kinds: dict[str, dict[str, Any]] = {}
        self.commit(marks)
        own = (self.last_part, self.open_commit, self.pending_ddl, self.ddl_position, self.database, self.identity)
        self.commit(each.remove() for each in (*own, self.last_backup, self.restoring, self.restored, self.claim))
        for kind in (self.attempts.kind, self.faults.kind):
            self._kinds.pop(kind, None)

    def __iter__(self) -> Iterator[Mark]:
        return (Mark(kind, key, value) for kind, each in self._kinds.items() for key, value in each.items())

    def relocate(self, moved: Relocation, names: Iterable[Name]) -> None:
        """Move the records of `names`. Paused views are left out, for a backup has their SQL among its definitions."""
        marks = [*map(self.paused_views.remove, self.paused_views.all())]
        for (table, log), position in self.request_logs.all().items():
            marks += [self.request_logs.remove((table, log)), self.request_logs.set((moved(table), log), position)]
        for key, answer in self.requests.all().items():
            marks += [self.requests.remove(key), self.requests.set(moved.in_request_key(key), answer)]
        if played := self.played.get():
            played["renames"] = {moved.in_words(id): file for id, file in played["renames"].items()}
            played["earlier"] = [[moved.in_words(id), file] for id, file in played["earlier"]]
            marks.append(self.played.set(played))
        self.commit(marks)
        self.commit(self.renamed({name: moved(name) for name in names if moved(name) != name}))

    def read(self, kind: str, key: str) -> Any:
        return self._kinds.get(kind, {}).get(key)

    def read_all(self, kind: str) -> dict[str, Any]:
        return dict(self._kinds.get(kind, {}))

    def frozen(self) -> AbstractContextManager[Iterable[Mark]]:
        return nullcontext(list(self))

    def commit(self, marks: Iterable[Mark]) -> None:
        for kind, key, value in marks:
            if value is None:
                self._kinds.get(kind, {}).pop(key, None)
            else:
                self._kinds.setdefault(kind, {})[key] = value

    def forget(self, kind: str, *, older_than: float) -> None:
        """A copy keeps no ages, so its records are all new."""
