"""Which of the migrations' renames and drops of columns a warehouse has had."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, TypeVar

from rollhouse.project.migrations import Migrations, Renaming
from rollhouse.state.journal import Journal
from rollhouse.state.records import Mark

_T = TypeVar("_T")
_IF_NEW = "if it is a new one, apply once without it, and then add it in a new file"


class Played:
    """A rename is known by its id and its file, for good. One that only moves to another file stays done."""

    def __init__(self, journal: Journal, migrations: Migrations) -> None:
        self._journal, self._migrations, record = journal, migrations, journal.played.get()
        self.notes: list[str] = []
        self.is_first = record is None
        self.is_same_history = record is None or bool(migrations.files.intersection(record["files"]))
        """If the files are all new here, the warehouse may have come from a history that had their renames already."""
        self._last: Mapping[str, str] = record["renames"] if record else {}
        self._ever = {(id, file) for id, file in record["earlier"]} | set(self._last.items()) if record else set()

    def pending(self, trail: Sequence[Renaming[_T]]) -> list[Renaming[_T]]:
        return [each for each in trail if not (each.id in self._last or (each.id, each.place.file) in self._ever)]

    def claims(
        self, trails: Mapping[_T, Sequence[Renaming[_T]]], deployed: Set[_T], has_come: Callable[[_T, _T, bool], bool]
    ) -> dict[_T, _T]:
        """Return the deployed name of each table or column whose pending renames are to be carried out.

        `has_come` gets a new name that is deployed too, the old one, and whether the holder of the new one moves on. It
        tells whether something else has run the rename.
        """
        firsts: dict[_T, Renaming[_T]] = {}
        for new, trail in sorted(((n, t) for n, t in trails.items() if t), key=lambda pair: pair[1][0].place.number):
            if trail[0].former in deployed and all(each.former != trail[0].former for each in firsts.values()):
                firsts[new] = trail[0]
        found, moving = {}, {each.former for each in firsts.values()}
        for new, each in ((new, each) for new, each in firsts.items() if each.former != new):
            if new in deployed and (not self.is_same_history or has_come(new, each.former, new in moving)):
                self._note(each, f"{new} exists, so this rename counts as done")
            else:
                found[new] = each.former
        return found

    def note_doubts(self) -> None:
        for each in self._migrations.renamings:
            if not self.pending([each]) and self._last.get(each.id) != each.place.file:
                self._note(each, "such a statement was applied before, so this one counts as done")

    def mark(self, *, without: Set[str] = frozenset()) -> Mark:
        now = {each.id: each.place.file for each in self._migrations.renamings if each.id not in without}
        earlier = sorted(map(list, self._ever - set(now.items())))
        return self._journal.played.set({"files": sorted(self._migrations.files), "renames": now, "earlier": earlier})

    def _note(self, renaming: Renaming[Any], text: str) -> None:
        self.notes.append(f"{renaming.place.file}:{renaming.place.line}: {text}; {_IF_NEW}")
