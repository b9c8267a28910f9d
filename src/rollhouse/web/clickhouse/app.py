"""The application on ClickHouse's port."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from rollhouse.errors import EngineError, RollhouseError
from rollhouse.ingest.sources import http
from rollhouse.query.client_sql.confinement import DISPLAY_NAME
from rollhouse.query.client_sql.inserts import LONGEST_STATEMENT, SentText
from rollhouse.query.client_sql.settings import is_on
from rollhouse.running import RunningWarehouse
from rollhouse.web.clickhouse import compression, errors
from rollhouse.web.clickhouse.answer import Answer, summary
from rollhouse.web.clickhouse.call import Call, Rights
from rollhouse.web.guard import refuse_foreign
from rollhouse.web.limits import Limits
from rollhouse.web.token_checker import TokenChecker

_TEXT = "text/plain; charset=UTF-8"
_LONGEST_TOKEN = 1024
_SPARE_THREADS = 8
"""For the statements that are being parsed, and those that come before an insert."""


def beside(api: ASGIApp, port: int, house: RunningWarehouse, limits: Limits, checker: TokenChecker) -> ASGIApp:
    """Return an application that is ClickHouse's interface on `port`, and `api` on any other."""
    interface: ASGIApp = _Interface(house, limits, checker)
    if origins := house.settings.http.cors_origins:
        interface = CORSMiddleware(interface, origins, ["GET", "POST"], ["*"], expose_headers=["*"])

    async def by_port(scope: Scope, receive: Receive, send: Send) -> None:
        await (interface if scope["type"] == "http" and scope["server"][1] == port else api)(scope, receive, send)

    return by_port


class _Interface:
    def __init__(self, house: RunningWarehouse, limits: Limits, checker: TokenChecker) -> None:
        self._house, self._limits = house, limits
        self._checker, self._origins = checker, house.settings.http.cors_origins
        self._threads = ThreadPoolExecutor(house.settings.queries.max_concurrent + _SPARE_THREADS, "rollhouse-sql")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call(Request(scope, receive))
        headers = {
            "X-ClickHouse-Query-Id": call.id,
            "X-ClickHouse-Server-Display-Name": DISPLAY_NAME,
            "X-ClickHouse-Timezone": self._house.client_sql.timezone,
            "X-Content-Type-Options": "nosniff",
        }
        try:
            response = await self._serve(call, headers, send)
        except ClientDisconnect:
            return
        except (RollhouseError, HTTPException) as error:
            response = await run_in_threadpool(self._refusal, call, headers, error)
        if response:
            await response(scope, receive, send)

    async def _serve(self, call: Call, headers: dict[str, str], send: Send) -> Response | None:
        """Return the response, or None once it has been sent."""
        request, is_reading = call.request, call.request.method in ("GET", "HEAD")
        path = request.scope["path"].rstrip("/")
        if path not in ("", "/ping", "/query") or not (is_reading or request.method == "POST"):
            return Response("Send queries to /, with GET or POST.\n", 404, media_type=_TEXT)
        if path == "/ping" or (is_reading and "query" not in call.arguments):
            if not self._checker.is_on:
                refuse_foreign(request, self._origins)
            return Response("Ok.\n", media_type=_TEXT)
        rights = await call.rights(self._checker, self._origins)
        with self._limits.body() as body:
            body.free = LONGEST_STATEMENT
            if (text := await call.text(body)).is_insert:
                body.grow_to(text.size)
                return await self._insert(call, rights, text, headers)
        if text.size > LONGEST_STATEMENT:
            raise HTTPException(413, f"a query has at most {LONGEST_STATEMENT >> 10} KiB")
        answer = Answer(self._house, self._limits, self._threads, call, headers)
        await answer.send(text.start.decode(errors="surrogateescape"), rights, send)
        return None

    async def _insert(self, call: Call, rights: Rights, text: SentText, headers: dict[str, str]) -> Response:
        started = time.monotonic()
        if not rights.may_write:
            raise HTTPException(403, "the token lacks the scope write")
        if call.request.method != "POST" or call.is_on("readonly"):
            raise EngineError("an INSERT needs POST, and readonly = 0", "READONLY")
        async with self._limits.unpacking if text.size > LONGEST_STATEMENT else nullcontext():
            request, wait = await run_in_threadpool(self._request, call, rights, text)
        counts = {}
        if request.chunks:
            self._house.submit(request, wait=wait)
            counts = await asyncio.wrap_future(request.reply)
        written = counts.get("accepted", 0) - counts.get("duplicates", 0)
        sizes = {"read_rows": counts.get("accepted", 0) + counts.get("rejected", 0), "read_bytes": text.size}
        headers = headers | summary(sizes | {"written_rows": written, "result_rows": written}, started)
        return Response(
            headers=headers | ({"Rollhouse-Rejected": str(counts.get("rejected", 0))} if wait else {}), media_type=_TEXT
        )

    def _request(self, call: Call, rights: Rights, text: SentText) -> tuple[http.Request, bool]:
        """Return an INSERT as a request, and whether its answer waits for the commit."""
        house, caller = self._house, rights.caller
        insert = house.client_sql.insert(text, call.options)
        settings = insert.settings
        if len(key := str(settings.get("insert_deduplication_token", ""))) > _LONGEST_TOKEN:
            raise HTTPException(400, f"an insert_deduplication_token has at most {_LONGEST_TOKEN} characters")
        within, chunks = house.writable_rows(insert.table, caller), house.split_insert(insert)
        is_queued = is_on(settings.get("async_insert", 0)) and not is_on(settings.get("wait_for_async_insert", 1))
        return http.Request.of(insert.table, chunks, within, caller.claims, key or None, insert.data), not is_queued

    def _refusal(self, call: Call, headers: dict[str, str], error: RollhouseError | HTTPException) -> Response:
        failure = errors.failure_of(error, self._house.client_sql)
        headers = headers | {"X-ClickHouse-Exception-Code": str(failure.code)}
        if failure.status in (429, 503):
            headers["Retry-After"] = "1"
        if failure.status == 401:
            headers["WWW-Authenticate"] = 'Basic realm="Rollhouse"'
        text = f"{failure.text}\n".encode(errors="replace")
        # ClickHouse packs an error too, unless it refuses the client before it has read the options.
        is_packed = call.is_on("compress") and failure.status not in (401, 403)
        return Response(compression.pack_blocks(text) if is_packed else text, failure.status, headers, _TEXT)
