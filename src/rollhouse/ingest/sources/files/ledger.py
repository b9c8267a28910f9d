"""The prefixes that a table has taken, and the batches that add to them."""

import threading
import uuid
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from weakref import WeakKeyDictionary

from rollhouse.ingest.batch import Batch, Event, Layout, Receipt, Rejection
from rollhouse.ingest.formats.base import Chunk
from rollhouse.ingest.formats.lines import Lines
from rollhouse.sql.quoting import Name
from rollhouse.state.journal import Journal
from rollhouse.state.records import Mark
from rollhouse.state.values import TakenFile

NO_MESSAGES = Chunk(Layout(), [], 1)
_ledgers: WeakKeyDictionary[Journal, dict[Name, "Ledger"]] = WeakKeyDictionary()
_ledgers_lock = threading.Lock()


@dataclass(frozen=True)
class Piece:
    """Messages of one file, and what the ledger says once they are committed."""

    label: str
    chunk: Chunk
    id: str
    before: TakenFile | None
    after: TakenFile
    skipped: int = 0
    """How many of the chunk's messages were committed earlier."""
    lines_before: int = 0
    rejections: Sequence[Rejection] = ()
    share: float = 1
    """How much of the file has been read."""
    open_end: bytes = b""
    """The last bytes of the prefix, if the piece ends there and they are not yet a whole record."""

    @property
    def messages(self) -> Sequence[bytes]:
        return self.chunk.messages[self.skipped :]

    @property
    def is_claim(self) -> bool:
        """Whether it changes the prefix, and not only how much of it is committed."""
        return self.before is None or replace(self.before, rest=self.after.rest) != self.after

    def length_at_the_end(self, event: bytes) -> int:
        """Return how many bytes of `open_end` an event and the space after it take, or 0 if it is not last there."""
        text, end = event.strip().decode(errors="surrogateescape"), self.open_end.rstrip()
        for line_end in ("\n", "\r\n", "\r"):
            with suppress(UnicodeError):
                sent = text.replace("\n", line_end).encode(self.after.encoding, "surrogateescape")
                if sent and end.endswith(sent):
                    return len(self.open_end) - len(end[: -len(sent)].rstrip(b" \t"))
        return 0

    def origin(self, event: Event) -> str:
        if not event.data:
            return self.label
        number = self.lines_before + self.chunk.line(event._replace(message=event.message + self.skipped))
        return f"{self.label}:{number}" if self.chunk.unit == "line" else f"{self.label} {self.chunk.unit} {number}"


class Ledger:
    """A table's records, kept in memory. They run ahead of the journal by the batches that are on their way."""

    def __init__(self, journal: Journal, table: Name) -> None:
        self.table, self._journal, self._lock = table, journal, threading.Lock()
        self.records: dict[str, TakenFile] = {}
        self._index: defaultdict[object, set[str]] = defaultdict(set)
        self._version: str | None = None
        self._is_current = False

    @staticmethod
    def of(journal: Journal, table: Name) -> "Ledger":
        with _ledgers_lock:
            return _ledgers.setdefault(journal, {}).setdefault(table, Ledger(journal, table))

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold it from looking a file up until that file's first batch is committed. Call `doubt` if one fails."""
        with self._lock:
            if not self._is_current or self._version != self._journal.file_ledgers.get(self.table):
                self._version, self._is_current = self._journal.file_ledgers.get(self.table), True
                self.records, self._index = {}, defaultdict(set)
                for (table, id), record in self._journal.taken_files.all().items():
                    if str(table) == str(self.table):
                        self._put(id, record)
            yield

    def doubt(self) -> None:
        self._is_current = False

    def at(self, place: str, inode: int) -> dict[str, TakenFile]:
        """Return the records that were last seen under this name, or in this file under any name."""
        return self._with([("place", place), ("inode", inode or None)])

    def like(self, heads: Sequence[str]) -> dict[str, TakenFile]:
        """Return the records that a file with these heads may begin with, or be the beginning of."""
        found = self._with(("last head", head) for head in heads)
        longer = self._index.get(("first head", heads[0]), ()) if len(heads) == 1 else ()
        return found | {id: self.records[id] for id in [next(iter(longer))]} if longer else found

    def has_first_line(self, heads: Sequence[str]) -> bool:
        return bool(self._index.get(("first head", heads[0])))

    def note(self, piece: Piece) -> Piece:
        self._put(piece.id, piece.after)
        return piece

    def batch(self, pieces: Sequence[Piece], marks: Iterable[Mark] = (), *, fit_required: bool = False) -> Batch:
        """Return one batch for pieces that have been noted. Those with messages have the same layout."""
        records, table = self._journal.taken_files, self.table
        marks = [*marks, *(records.set((table, each.id), each.after) for each in pieces)]
        first_of_each = {each.id: each.before for each in reversed(pieces)}
        expects = [records.set((table, id), before) for id, before in first_of_each.items()]
        if any(each.is_claim for each in pieces):
            expects.append(self._journal.file_ledgers.set(table, self._version))
            self._version = uuid.uuid4().hex
            marks.append(self._journal.file_ledgers.set(table, self._version))
        full = [each for each in pieces if each.messages or each.rejections]
        parts = [each.messages for each in full]
        starts = [0, *accumulate(map(len, parts))]

        def origin(event: Event) -> str:
            n = min(bisect_right(starts, event.message), len(full)) - 1
            return full[n].origin(event._replace(message=event.message - starts[n]))

        return Batch(
            table,
            parts[0] if len(parts) == 1 else _joined(parts),
            origin,
            max(full, key=lambda each: bool(each.messages)).chunk.layout if full else NO_MESSAGES.layout,
            marks,
            partial(self._open_lines, {end: each for end, each in zip(starts[1:], full, strict=True) if each.messages}),
            rejections=[
                rejection._replace(event=rejection.event._replace(message=start))
                for start, each in zip(starts, full, strict=False)
                for rejection in each.rejections
            ],
            expects=expects,
            fit_required=fit_required,
        )

    def _open_lines(self, ends: dict[int, Piece], receipt: Receipt) -> Iterator[Mark]:
        """Record where each unfinished last record begins that became a dead letter, to read it again once whole."""
        for end, piece in ends.items():
            rejected = (e.data for e, *_ in receipt.rejections if e.message == end - 1) if piece.open_end else ()
            if length := max(map(piece.length_at_the_end, rejected), default=0):
                open_line = piece.after.prefix.length - length + 1
                self.records[piece.id] = record = replace(piece.after, open_line=open_line, is_open_line_stored=False)
                yield self._journal.taken_files.set((self.table, piece.id), record)

    def _put(self, id: str, record: TakenFile) -> None:
        if (old := self.records.get(id)) is None or _keys(old) != _keys(record):
            for key in _keys(old) if old else ():
                self._index[key].discard(id)
            for key in _keys(record):
                self._index[key].add(id)
        self.records[id] = record

    def _with(self, keys: Iterable[object]) -> dict[str, TakenFile]:
        return {id: self.records[id] for key in keys for id in self._index.get(key, ())}


def _keys(record: TakenFile) -> list[object]:
    heads = [("last head", record.heads[-1]), ("first head", record.heads[0])]
    return [("place", record.place), ("inode", record.inode), *heads]


def _joined(parts: Sequence[Sequence[bytes]]) -> Sequence[bytes]:
    blocks = [each.data for each in parts if isinstance(each, Lines)]
    return Lines(b"".join(blocks)) if parts and len(blocks) == len(parts) else list(chain.from_iterable(parts))
