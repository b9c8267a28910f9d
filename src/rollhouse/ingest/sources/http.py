"""Events that are sent over HTTP. Requests that arrive together share one commit."""

import io
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from hashlib import sha256
from itertools import accumulate, pairwise

from rollhouse.errors import InputError, WarehouseError
from rollhouse.ingest.batch import Batch, Event, Layout, Receipt
from rollhouse.ingest.field_matching import Matcher
from rollhouse.ingest.formats import json_records
from rollhouse.ingest.formats.base import Chunk, Format, Input
from rollhouse.ingest.sources.reporting import Faults, SourceLogger
from rollhouse.ingest.writer import OvertakenError, Writer
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.quoting import Name
from rollhouse.state.journal import Journal, request_key
from rollhouse.state.records import Mark
from rollhouse.text_encoding import encoding_of, encoding_sample

KEY_LIFETIME = 7 * 24 * 3600
_LINGER = 0.02


class KeyReusedError(InputError):
    """An Idempotency-Key came again with another body."""

    def __init__(self, message: str = "this Idempotency-Key or deduplication token was used with another body") -> None:
        super().__init__(message)


@dataclass(eq=False)
class Request:
    """One request's messages, with its Idempotency-Key and the hash of its body if it has a key."""

    table: Name
    chunks: list[Chunk]
    key: str | None = None
    digest: str = ""
    reply: Future[dict[str, int]] = field(default_factory=Future)

    @classmethod
    def of(
        cls, table: Name, chunks: list[Chunk], within: str, claims: Mapping[str, str], key: str | None, body: bytes
    ) -> "Request":
        """Make a request whose rows have to meet the condition `within`. Its `key` counts for one table and sender."""
        if within:
            chunks = [replace(chunk, layout=replace(chunk.layout, within=within)) for chunk in chunks]
        if key is None:
            return cls(table, chunks)
        return cls(table, chunks, request_key(table, claims, key), sha256(body).hexdigest())

    @property
    def layout(self) -> Layout:
        return self.chunks[0].layout if self.chunks else Layout()

    @property
    def size(self) -> int:
        """The number of its messages."""
        return sum(len(chunk.messages) for chunk in self.chunks)

    def count_records(self) -> int:
        """Return `size`, or for wrappers the number of records in them."""
        if path := self.layout.records:
            return sum(json_records.count(chunk.messages, path) for chunk in self.chunks)
        return self.size


def split_body(engine: LocalEngine, matcher: Matcher, format: Format, body: bytes, encoding: str | None) -> list[Chunk]:
    """Cut a request's body into messages. Without an `encoding`, the body's bytes decide."""
    encoding = encoding or encoding_of(encoding_sample([body]))
    return list(format.split(Input(io.BytesIO(body), matcher, engine, encoding)))


def batch_of(table: Name, layout: Layout, requests: Sequence[Request], journal: Journal) -> tuple[Batch, list[range]]:
    """Return a batch that records the keys of `requests` as answered, and the numbers of each one's messages in it."""
    chunks = [chunk for request in requests for chunk in request.chunks]
    chunk_starts = [0, *accumulate(len(chunk.messages) for chunk in chunks)]
    spans = [range(start, stop) for start, stop in pairwise([0, *accumulate(each.size for each in requests)])]

    def origin(event: Event) -> str:
        n = bisect_right(chunk_starts, event.message) - 1
        line = chunks[n].line(event._replace(message=event.message - chunk_starts[n]))
        return f"HTTP request, {chunks[n].unit} {line}"

    def replies(receipt: Receipt) -> Iterator[Mark]:
        for request, span in zip(requests, spans, strict=True):
            if request.key:
                yield journal.requests.set(request.key, {"digest": request.digest, "reply": receipt.tally(span)})

    messages = [message for chunk in chunks for message in chunk.messages]
    unanswered = [journal.requests.remove(each.key) for each in requests if each.key]
    return Batch(table, messages, origin, layout, replies=replies, expects=unanswered), spans


class Requests:
    """Commits requests. Each table has a thread of its own, so that one whose commits are slow holds up no other."""

    def __init__(self, writer: Writer, journal: Journal, faults: Faults) -> None:
        self._queues = defaultdict[Name, _Queue](lambda: _Queue(writer, journal, faults))

    def submit(self, request: Request) -> None:
        """For one thread only."""
        self._queues[request.table].submit(request)

    def close(self) -> None:
        """Commit the requests that are waiting, and end the threads."""
        for queue in self._queues.values():
            queue.close()


class _Queue:
    """The requests for one table. Each commit takes all that arrived during the one before it."""

    def __init__(self, writer: Writer, journal: Journal, faults: Faults) -> None:
        self._writer, self._journal = writer, journal
        self._waiting: list[Request] = []
        self._changed = threading.Condition()
        self._expected, self._closing = 1, False
        self._logger = SourceLogger(faults)
        self._thread = threading.Thread(target=self._work, name="rollhouse-requests", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> None:
        request.reply.set_running_or_notify_cancel()
        with self._changed:
            self._waiting.append(request)
            if len(self._waiting) >= self._expected:
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        taken: list[Request] = []
        while taken := self._take(len(taken)):
            groups: dict[tuple[Name, Layout], list[Request]] = defaultdict(list)
            for request in taken:
                groups[request.table, request.layout].append(request)
            for (table, layout), requests in groups.items():
                try:
                    while requests := self._commit(table, layout, requests):
                        pass
                except Exception as error:
                    self._logger.fault(table, error)
                    for request in requests:
                        if not request.reply.done():
                            request.reply.set_exception(WarehouseError(str(error)))

    def _take(self, answered: int) -> list[Request]:
        """Wait for requests, and return all that are waiting. None are returned once it is closed.

        Senders that have just been `answered` tend to send again, and one commit is cheaper than two, so it waits
        a moment for them.
        """
        with self._changed:
            self._expected = len(self._waiting) + answered
            self._changed.wait_for(lambda: len(self._waiting) >= self._expected or self._closing, _LINGER)
            self._expected = 1
            self._changed.wait_for(lambda: self._waiting or self._closing)
            taken, self._waiting = self._waiting, []
        return taken

    def _commit(self, table: Name, layout: Layout, requests: list[Request]) -> list[Request]:
        """Commit and answer requests. Return those that must wait, because their key is in this or another commit."""
        fresh, later, keys = [], [], set()
        for request in requests:
            known = self._journal.requests.get(request.key) if request.key else None
            if known and known["digest"] != request.digest:
                request.reply.set_exception(KeyReusedError())
            elif known:
                request.reply.set_result(known["reply"])
            elif request.key and request.key in keys:
                later.append(request)
            else:
                fresh.append(request)
                keys.add(request.key)
        if not fresh:
            return later
        batch, spans = batch_of(table, layout, fresh, self._journal)
        try:
            receipt = self._writer.write(batch)
        except OvertakenError:
            return fresh + later
        for request, span in zip(fresh, spans, strict=True):
            request.reply.set_result(receipt.tally(span))
        self._logger.receipt(batch, receipt)
        return later
