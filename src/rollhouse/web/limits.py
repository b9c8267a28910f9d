"""The limits that all routes share: on the bodies that wait in memory, and on the queries that run."""

import asyncio
import gzip
import io
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow as pa
from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool

from rollhouse.running import RunningWarehouse

Unpacker = Callable[[bytes, int], bytes]
"""Given packed bytes and a number, returns them unpacked, but may stop after so many. It raises one of `_BROKEN`."""
_BROKEN = OSError, EOFError, ValueError, zlib.error


def gunzip(data: bytes, most: int) -> bytes:
    return gzip.GzipFile(fileobj=io.BytesIO(data)).read(most)


def unpack(codec: str, data: bytes, most: int) -> bytes:
    """The `Unpacker` for one of Arrow's codecs."""
    with pa.CompressedInputStream(pa.BufferReader(data), codec) as stream:
        return bytes(stream.read(most))


class Limits:
    def __init__(self, house: RunningWarehouse) -> None:
        self._house = house
        self.largest_body = house.settings.http.max_body_mb << 20
        self.unpacking = asyncio.Semaphore(2)
        self._room, self._used = house.settings.http.max_waiting_mb << 20, 0
        self._running, self._lock = 0, threading.Lock()

    @contextmanager
    def body(self) -> Iterator["Body"]:
        """Keep room for one request's body until its commit. One that is alone always fits. For the event loop."""
        held = 0

        def grow_to(size: int) -> None:
            nonlocal held
            if self._used > held and self._used - held + size > self._room:
                raise HTTPException(429, "the writer is behind; send this again", {"Retry-After": "1"})
            self._used, held = self._used - held + size, size

        try:
            yield Body(self, grow_to)
        finally:
            self._used -= held

    @contextmanager
    def query(self) -> Iterator[None]:
        """Count one query as running, or refuse it. For any thread."""
        with self._lock:
            if self._running >= self._house.settings.queries.max_concurrent:
                raise HTTPException(429, "too many queries are running; send this again", {"Retry-After": "1"})
            self._running += 1
        try:
            yield
        finally:
            with self._lock:
                self._running -= 1


class Body:
    def __init__(self, limits: Limits, grow_to: Callable[[int], None]) -> None:
        self._limits, self.grow_to = limits, grow_to
        self.data = b""
        self.free = 0
        """Up to this many bytes it takes no room."""

    async def receive(self, request: Request) -> None:
        self._refuse_above(int(request.headers.get("content-length", 0)))
        blocks, size = [], 0
        async for block in request.stream():
            blocks.append(block)
            self._take(size := size + len(block))
        self.data = b"".join(blocks)

    async def unpack(self, name: str, unpacker: Unpacker) -> None:
        try:
            async with self._limits.unpacking:
                self.data = await run_in_threadpool(unpacker, self.data, self._limits.largest_body + 1)
        except _BROKEN:
            raise HTTPException(400, f"the body is not valid {name}") from None
        self._take(len(self.data))

    def _take(self, size: int) -> None:
        self._refuse_above(size)
        if size > self.free:
            self.grow_to(size)

    def _refuse_above(self, size: int) -> None:
        if size > (limit := self._limits.largest_body):
            advice = "send it in parts, or raise http.max_body_mb"
            raise HTTPException(413, f"the body is larger than {limit >> 20} MiB; {advice}")
