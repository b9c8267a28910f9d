"""The routes that describe and query datasets."""

import asyncio
import json
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, HTTPException, Request, Response

from rollhouse.errors import EngineError, InputError, UnanswerableError, UnknownNameError, WarehouseError
from rollhouse.query import output
from rollhouse.query.request import read_request
from rollhouse.query.scope import Caller
from rollhouse.reports import DatasetInfo
from rollhouse.running import RunningWarehouse
from rollhouse.web import metrics, small_body
from rollhouse.web.guard import Guard
from rollhouse.web.limits import Limits
from rollhouse.web.token_checker import TokenChecker

log = logging.getLogger("rollhouse")

_BODY = {"content": {"application/json": {"schema": {"type": "object", "required": ["measures"]}}}, "required": True}


def router(house: RunningWarehouse, limits: Limits, checker: TokenChecker) -> APIRouter:
    routes = APIRouter()
    reader = Depends(Guard("read", house.settings, checker))
    threads = ThreadPoolExecutor(1024, "rollhouse-query")

    def answer(name: str, body: bytes, caller: Caller, format: str) -> Response:
        describe(name, caller)
        try:
            values = json.loads(body)
        except (ValueError, RecursionError):
            raise InputError("the body is not valid JSON") from None
        started, outcome = time.monotonic(), "refused"
        try:
            found, outcome = house.query_for(caller, name, read_request(values)), "answered"
        except EngineError as error:
            outcome = "failed"
            # The engine's message may quote other tenants' values, or masked ones.
            log.error("a query of the dataset %s failed: %s", name, error)
            if error.kind in ("TIMEOUT_EXCEEDED", "TOO_SLOW", "MEMORY_LIMIT_EXCEEDED") or error.kind.startswith(
                "TOO_MANY_"
            ):
                raise UnanswerableError(f"the query went past a limit ({error.kind}); narrow it") from None
            raise WarehouseError(f"the query failed with {error.kind}; the log has the details") from None
        finally:
            metrics.QUERIES.labels(name, outcome).observe(time.monotonic() - started)
        headers = {"Rollhouse-Truncated": str(found.truncated).lower(), "X-Content-Type-Options": "nosniff"}
        return Response(output.render(found, format), headers=headers, media_type=output.MEDIA_TYPES[format])

    def describe(name: str, caller: Caller) -> DatasetInfo:
        try:
            return house.dataset_for(caller, name)
        except UnknownNameError as error:
            raise HTTPException(404, str(error)) from None

    @routes.get("/v1/datasets")
    def list_datasets(caller: Annotated[Caller, reader]) -> dict[str, Any]:
        """The datasets that the token may ask. Unless it is limited to some rows, also the mistakes in their files."""
        mistakes = {} if caller.claims else house.dataset_mistakes()
        return {"datasets": house.datasets_for(caller), "mistakes": mistakes}

    @routes.get("/v1/datasets/{name}")
    def describe_dataset(name: str, caller: Annotated[Caller, reader]) -> DatasetInfo:
        """A dataset's measures and dimensions, with their types."""
        return describe(name, caller)

    @routes.post("/v1/datasets/{name}/query", openapi_extra={"requestBody": _BODY})
    async def query_dataset(
        name: str,
        request: Request,
        caller: Annotated[Caller, reader],
        format: Literal["json", "csv", "arrow"] | None = None,
    ) -> Response:
        """Ask for `measures`, by `dimensions` and `grain`. `format` or the Accept header chooses JSON, CSV or Arrow."""
        body = await small_body.read(request)
        accepted = request.headers.get("accept", "").lower()
        negotiated = next((each for each in output.MEDIA_TYPES if each in accepted), "json")
        with limits.query():
            return await asyncio.wrap_future(threads.submit(answer, name, body, caller, format or negotiated))

    return routes
