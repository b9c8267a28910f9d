"""The routes that take events."""

import asyncio
import json
from email.message import Message
from functools import lru_cache, partial
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, TypeAdapter, ValidationError

from rollhouse.errors import InputError, UnknownNameError
from rollhouse.ingest.field_matching import Matcher
from rollhouse.ingest.formats import registry as formats
from rollhouse.ingest.formats.base import Format
from rollhouse.ingest.sources import http
from rollhouse.query.scope import Caller
from rollhouse.running import RunningWarehouse
from rollhouse.sql.quoting import Name
from rollhouse.web.guard import Guard
from rollhouse.web.limits import Body, Limits, gunzip, unpack
from rollhouse.web.token_checker import TokenChecker

ROWS = "/v1/tables/{table}/rows"
_LONGEST_KEY = 255
_SMALL_BODY = 16 << 10
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_BOOL = TypeAdapter(bool)
_PARAMETERS = {
    "parameters": [
        {"name": "table", "in": "path", "required": True, "schema": {"type": "string"}},
        {"name": "wait", "in": "query", "schema": {"type": "boolean", "default": True}},
    ]
}


class Stored(BaseModel):
    accepted: int
    rejected: int
    duplicates: int = 0


class Queued(BaseModel):
    queued: int


@lru_cache(64)
def _format_of(content_type: str, setting: str | None) -> tuple[Format, str | None]:
    """Return the format and the encoding that a Content-Type names. The source's `setting` decides if it does not."""
    header = Message()
    header["content-type"] = content_type
    return formats.of_content_type(header.get_content_subtype(), setting), header.get_content_charset()


async def _read(request: Request, body: Body) -> bytes:
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "x-gzip", "zstd"):
        raise HTTPException(415, "Content-Encoding must be gzip or zstd, or be left out")
    await body.receive(request)
    if encoding == "zstd" or (encoding == "identity" and body.data.startswith(_ZSTD_MAGIC)):
        await body.unpack("zstd", partial(unpack, "zstd"))
    elif encoding != "identity" or body.data.startswith(b"\x1f\x8b"):
        await body.unpack("gzip", gunzip)
    return body.data


def router(house: RunningWarehouse, limits: Limits, checker: TokenChecker) -> APIRouter:
    routes = APIRouter()

    def matcher_of(name: Name) -> Matcher:
        try:
            return house.matcher(name)
        except InputError as error:
            raise HTTPException(404, str(error)) from None

    def prepare(
        name: Name, matcher: Matcher, format: Format, body: bytes, encoding: str | None, key: str | None, caller: Caller
    ) -> http.Request:
        chunks = house.split_body(matcher, format, body, encoding)
        return http.Request.of(name, chunks, house.writable_rows(name, caller), caller.claims, key, body)

    async def store(table: Name, request: Request, caller: Caller, *, wait: bool = True) -> Response:
        key = request.headers.get("idempotency-key")
        if key is not None and not 0 < len(key) <= _LONGEST_KEY:
            raise HTTPException(400, f"an Idempotency-Key has 1 to {_LONGEST_KEY} characters")
        format, encoding = _format_of(request.headers.get("content-type", ""), house.settings.source(table).format)
        with limits.body() as room:
            body = await _read(request, room)
            rest = format, body, encoding, key, caller
            # For a few events, going to a thread and back costs more than the work.
            is_quick = len(body) < _SMALL_BODY and format.is_text and not caller.claims
            if is_quick and (matcher := house.known_matcher(table)):
                waiting = prepare(table, matcher, *rest)
            else:
                waiting = await run_in_threadpool(lambda: prepare(table, matcher_of(table), *rest))
            house.submit(waiting, wait=wait)
            counts = await asyncio.wrap_future(waiting.reply)
            shown = {name: count for name, count in counts.items() if count or name != "duplicates"}
            return Response(
                json.dumps(shown, separators=(",", ":")), 200 if wait else 202, media_type="application/json"
            )

    async def table_named(text: str) -> Name:
        name = house.settings.name(text)
        return name if house.known_matcher(name) else await run_in_threadpool(house.table_for_inserts, name)

    guard = Guard("write", house.settings, checker)
    sender = Depends(guard)

    # It declares no parameters, so that `Shortcut` can call it.
    @routes.post(ROWS, response_model=Stored, responses={202: {"model": Queued}}, openapi_extra=_PARAMETERS)
    async def insert_rows(request: Request) -> Response:
        """Store JSON lines, a JSON array, CSV or lines of text. Honours `Idempotency-Key`.

        The answer comes after the commit, or with `wait=false` once the body is in a log on disk.
        """
        caller = await guard(request)
        try:
            wait = _BOOL.validate_python(request.query_params.get("wait", True))
        except ValidationError:
            raise HTTPException(400, "wait must be true or false") from None
        return await store(await table_named(request.path_params["table"]), request, caller, wait=wait)

    @routes.post("/v1/aggregates/{context}/{name}/commits", response_model=Stored)
    async def insert_commits(context: str, name: str, request: Request, caller: Annotated[Caller, sender]) -> Response:
        """Store an aggregate's state events, as JSON lines or an array. One that is already stored is dropped."""
        declared = {f"{each.context}/{each.name}".lower(): each for each in house.settings.aggregates}
        if (path := f"{context}/{name}".lower()) not in declared:
            raise HTTPException(404, str(UnknownNameError.among("aggregate", path, declared, "none is declared")))
        return await store(Name(house.settings.database, declared[path].base), request, caller)

    return routes
