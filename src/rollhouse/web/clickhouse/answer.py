"""Answering a query: whole if its result is small, and else in pieces while it runs."""

import asyncio
import json
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from functools import partial

from fastapi import HTTPException
from starlette.types import Send

from rollhouse.errors import EngineError, RollhouseError
from rollhouse.query.selects import Output
from rollhouse.running import RunningWarehouse
from rollhouse.sql.stream import PIECE
from rollhouse.web.clickhouse import compression, errors
from rollhouse.web.clickhouse.call import Call, Rights
from rollhouse.web.limits import Limits
from rollhouse.web.protocol import IS_EXPENDABLE, TRANSPORT

_HELD_IF_ASKED = 16 * PIECE
"""With `wait_end_of_query`, so much of a result is held back, so that an error can still have its own status."""
_GRACE_SECONDS = 1
"""How long after `queries.max_seconds` the engine may still report the timeout itself."""
_COUNTS = (
    "read_rows",
    "read_bytes",
    "written_rows",
    "written_bytes",
    "total_rows_to_read",
    "result_rows",
    "result_bytes",
)


def summary(counts: Mapping[str, int], started: float) -> dict[str, str]:
    whole = {**dict.fromkeys(_COUNTS, 0), **counts, "elapsed_ns": int((time.monotonic() - started) * 1e9)}
    return {"X-ClickHouse-Summary": json.dumps({name: str(n) for name, n in whole.items()}, separators=(",", ":"))}


class Answer:
    """One statement that is no INSERT. What blocks runs on `threads`, one step at a time."""

    def __init__(
        self, house: RunningWarehouse, limits: Limits, threads: Executor, call: Call, headers: dict[str, str]
    ) -> None:
        self._house, self._limits, self._threads, self._call, self._headers = house, limits, threads, call, headers
        self._started, self._seconds = time.monotonic(), house.settings.queries.max_seconds
        self._tag = secrets.token_hex(8)
        self._resources, self._step = ExitStack(), threading.Lock()
        self._stream: Output | None = None
        self._packer: compression.Packer | None = None
        self._is_abandoned = self._has_ended = False

    async def send(self, text: str, rights: Rights, send: Send) -> None:
        """An error is raised only before anything has been sent."""
        loop, scope = asyncio.get_running_loop(), self._call.request.scope
        scope[IS_EXPENDABLE] = True
        leaving = asyncio.create_task(self._wait_for_hang_up())
        try:
            data = await self._run(lambda: self._start(text, rights))
            headers = self._headers | summary(self._stream.counts if self._stream else {}, self._started)
            headers |= {"Content-Length": str(len(data))} if self._has_ended else {}
            encoded = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": encoded})
            # A client that stops reading would keep its query's place for ever.
            timer = loop.call_later(self._seconds_left + _GRACE_SECONDS, scope[TRANSPORT].abort)
            try:
                while not self._has_ended:
                    following = self._run(lambda: self._next(PIECE // 2))
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                    data = await following
                await send({"type": "http.response.body", "body": data})
            except RollhouseError as error:
                # No client can take the result for whole, for the last chunk never comes.
                failure = await self._run(partial(self._in_band, error))
                await send({"type": "http.response.body", "body": failure, "more_body": True})
                scope[TRANSPORT].close()
                self._close_soon()
                await leaving
            finally:
                timer.cancel()
        finally:
            leaving.cancel()
            self._close_soon()

    async def _wait_for_hang_up(self) -> None:
        while (await self._call.request.receive())["type"] != "http.disconnect":
            pass
        self._is_abandoned = True

    def _run(self, step: Callable[[], bytes]) -> asyncio.Future[bytes]:
        def alone() -> bytes:
            with self._step:
                try:
                    return step()
                except (RollhouseError, HTTPException):
                    if self._is_wanted():  # Then the query has ended, and its place is free before the client knows.
                        self._resources.close()
                    raise

        return asyncio.get_running_loop().run_in_executor(self._threads, alone)

    def _close_soon(self) -> None:
        """Stopping a query can take a moment. It keeps its place until then."""

        def close() -> None:
            with self._step:
                self._resources.close()

        if not self._has_ended:
            self._is_abandoned = True
            self._threads.submit(close)

    def _start(self, text: str, rights: Rights) -> bytes:
        call, house = self._call, self._house
        if not (query := house.client_sql.query(text, call.options)):
            self._has_ended = True
            return b""
        if not query.is_for_writers:  # Those need no place, so that heavy queries hold up no insert.
            if rights.why_not_read:
                raise HTTPException(403, rights.why_not_read)
            self._resources.enter_context(self._limits.query())
        self._stream = self._resources.enter_context(closing(house.stream(query)))
        may_encode = call.is_on("enable_http_compression", default=True)
        encoding = compression.choose_encoding(call.request.headers.get("accept-encoding", "")) if may_encode else None
        self._packer = compression.packer(encoding) if encoding else None
        data = self._next(_HELD_IF_ASKED if call.is_on("wait_end_of_query") else PIECE)
        self._headers = self._headers | {
            "Content-Type": query.content_type,
            "X-ClickHouse-Format": query.reading.format,
            "X-ClickHouse-Timezone": query.timezone,
            "X-ClickHouse-Exception-Tag": self._tag,
            **({"Content-Encoding": encoding} if encoding else {}),
        }
        return data

    def _next(self, size: int) -> bytes:
        assert self._stream
        try:
            data = self._stream.read(size, self._is_wanted)
        except EngineError:
            if self._seconds_left > 0:
                raise
            raise EngineError(f"the query took more than {self._seconds:g} s", "TIMEOUT_EXCEEDED") from None
        if is_last := len(data) < size:
            self._resources.close()
            self._has_ended = True
        return self._packed(data, is_last=is_last)

    def _packed(self, data: bytes, *, is_last: bool) -> bytes:
        data = compression.pack_blocks(data) if self._call.is_on("compress") else data
        return self._packer(data, is_last) if self._packer else data

    def _in_band(self, error: RollhouseError) -> bytes:
        return self._packed(errors.in_band(errors.failure_of(error, self._house.client_sql), self._tag), is_last=False)

    def _is_wanted(self) -> bool:
        return not self._is_abandoned and self._seconds_left > 0

    @property
    def _seconds_left(self) -> float:
        return self._started + self._seconds + _GRACE_SECONDS - time.monotonic()
