"""Which of the followed files have changed since they were last looked at."""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rollhouse.errors import InputError
from rollhouse.ingest.sources.files.stores import Listed, Store, open_store
from rollhouse.reports import PartitionLag
from rollhouse.sql.quoting import Name
from rollhouse.state.journal import Journal
from rollhouse.state.records import Mark
from rollhouse.state.values import SeenFile

_WAIT_SECONDS = 0.2
_LISTING_SECONDS, _LISTING_SHARE = 0.5, 0.01
"""Everything is listed this often, or so seldom that it takes this share of a core."""
_DAMAGED_SECONDS = 60
"""A file that cannot be read, and has changed within this time, may be one that is being copied."""
_BYTES_PER_EVENT = 200
_CLOCK_TICK = 0.05


class Backlog:
    """For one table. `lag` may be called from any thread."""

    def __init__(self, journal: Journal, table: Name, patterns: Sequence[str], project: Path) -> None:
        self._journal, self._table, self._patterns = journal, table, patterns
        self._stores = [open_store(each, project) for each in patterns]
        self._seen = self._read_seen()
        self._listed: dict[str, tuple[Listed, Store]] = {}
        self._places: dict[int, str] = {}
        self._changed: dict[str, Listed] = {}
        self._held: dict[str, tuple[Listed, float]] = {}
        """Files that need no look until they change, or until a time."""
        self._faults: dict[str, str] = {}
        self._gone: set[str] = set()
        self._since: dict[Store, float] = {}
        """When each pattern was first followed."""
        self._next_listing, self._has_ledger = 0.0, False
        self._lock = threading.Lock()

    def close(self) -> None:
        for store in self._stores:
            store.close()

    def begin(self) -> None:
        starts = self._journal.positions("files")
        known = dict(starts.get(self._table) or {})
        since = {pattern: known.get(pattern, time.time() - _CLOCK_TICK) for pattern in self._patterns}
        if since != known:
            self._journal.commit([starts.set(self._table, since)])
        self._since = {store: since[pattern] for store, pattern in zip(self._stores, self._patterns, strict=True)}
        self.list_all()

    def due(self) -> list[tuple[str, Listed]]:
        """Wait a moment unless there is work, and return the files to look at, the oldest first."""
        had_ledger, self._has_ledger = self._has_ledger, self._journal.file_ledgers.has(self._table)
        if had_ledger and not self._has_ledger:  # The table has been emptied, so its files count as new.
            self._seen, self._held, self._next_listing = self._read_seen(), {}, 0
        for store in self._stores if not self._due() else ():
            if (changes := store.changes(_WAIT_SECONDS / len(self._stores))) is None:
                self._next_listing = 0
            self._take_in(changes or {}, store)
        if time.monotonic() >= self._next_listing:
            self.list_all()
        return sorted(self._due(), key=lambda pair: (pair[1].modified, pair[0]))

    def list_all(self) -> None:
        started, found = time.thread_time(), set[str]()
        for store in self._stores:
            found.update(listing := store.list())
            self._take_in(
                {
                    p: each
                    for p, each in listing.items()
                    if self._listed.get(p, (None,))[0] != each or not self._next_listing
                },
                store,
            )
        self._take_in(dict.fromkeys((self._listed.keys() | self._seen.keys()) - found), self._stores[0])
        self._next_listing = time.monotonic() + max(_LISTING_SECONDS, (time.thread_time() - started) / _LISTING_SHARE)

    def store_of(self, place: str) -> Store:
        return self._listed[place][1]

    def place_of(self, inode: int) -> str | None:
        return self._places.get(inode)

    def was_rotated_before_following(self, place: str, listed: Listed) -> bool:
        """Tell whether no pattern has a reason to take the file."""
        found = ((store.listed(place), since) for store, since in self._since.items())
        return listed.is_rotated and all(each.is_rotated and each.modified < since for each, since in found if each)

    def looked_at(self, place: str, listed: Listed, bytes_left: int) -> Mark:
        self._faults.pop(place, None)
        if self._held.get(place, (None,))[0] != listed or self._held[place][1] <= time.time():
            self._held[place] = listed, float("inf")
        seen = SeenFile(listed.size, listed.version, listed.inode, bytes_left)
        return self._journal.seen_files.set((self._table, place), seen)

    def look_again(self, place: str, listed: Listed, at: float) -> None:
        self._held[place] = listed, max(at, time.time() + _LISTING_SECONDS)

    def failed(self, place: str, listed: Listed, message: str, again_at: float | None) -> None:
        """A change to the table, or to the file's permissions, may mend it too."""
        self._faults[place], self._held[place] = message, (listed, again_at or time.time() + _DAMAGED_SECONDS)

    def forgotten(self) -> list[Mark]:
        """Return the marks that forget the names that are gone. What their files held stays in the ledger."""
        gone, self._gone = self._gone, set()
        return [self._journal.seen_files.remove((self._table, place)) for place in gone if place not in self._listed]

    def committed(self, marks: Iterable[Mark]) -> None:
        with self._lock:
            for (_, place), seen in self._journal.seen_files.among(marks).items():
                self._seen[place] = seen
                if place in self._changed and self._is_done(place, self._changed[place]):
                    del self._changed[place]
                    self._held.pop(place, None)

    def lag(self) -> list[PartitionLag]:
        """The number of events is estimated from the bytes. Raises InputError for a file that stays unreadable."""
        with self._lock:
            changed, now = dict(self._changed), time.time()
        for place, message in list(self._faults.items()):
            if place in changed and now - changed[place].modified > _DAMAGED_SECONDS:
                others = f" (and {len(self._faults) - 1:,} more files)" * (len(self._faults) > 1)
                raise InputError(f"{message}{others}; the other files are taken")
        sizes = [max(1, self._bytes_waiting(place, listed) // _BYTES_PER_EVENT) for place, listed in changed.items()]
        seconds = max((now - each.modified for each in changed.values()), default=0)
        return [PartitionLag(topic=", ".join(self._patterns), partition=0, events=sum(sizes), seconds=max(0, seconds))]

    def _due(self) -> list[tuple[str, Listed]]:
        now, held = time.time(), self._held
        changed = self._changed.items()
        return [(p, each) for p, each in changed if p not in held or held[p][0] != each or held[p][1] <= now]

    def _take_in(self, changes: Mapping[str, Listed | None], store: Store) -> None:
        with self._lock:
            for place, listed in changes.items():
                if (old := self._listed.pop(place, None)) and self._places.get(old[0].inode) == place:
                    del self._places[old[0].inode]
                self._changed.pop(place, None)
                if listed is None:
                    self._held.pop(place, None)
                    self._faults.pop(place, None)
                    self._gone |= {place} if self._seen.pop(place, None) else set()
                    continue
                self._listed[place] = listed, store
                self._places |= {listed.inode: place} if listed.inode else {}
                if listed.size and not self._is_done(place, listed):
                    self._changed[place] = listed

    def _is_done(self, place: str, listed: Listed) -> bool:
        return self._seen.get(place) == (*listed[:3], 0)

    def _bytes_waiting(self, place: str, listed: Listed) -> int:
        seen = self._seen.get(place)
        has_grown = seen and seen.inode == listed.inode != 0 and seen.size <= listed.size
        return listed.size - (seen.size - seen.bytes_left if seen and has_grown else 0)

    def _read_seen(self) -> dict[str, SeenFile]:
        every = self._journal.seen_files.all().items()
        return {place: seen for (table, place), seen in every if str(table) == str(self._table)}
