"""The HTTP application: its routes put together, and the status code for each error."""

from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from rollhouse.errors import ForbiddenError, InputError, RollhouseError, UnanswerableError
from rollhouse.ingest.sources.http import KeyReusedError
from rollhouse.ingest.sources.request_log import LogFullError
from rollhouse.running import RunningWarehouse
from rollhouse.web import commands, console_files, datasets, dead_letters, ingest, monitoring
from rollhouse.web.guard import Guard, refuse_foreign
from rollhouse.web.limits import Limits
from rollhouse.web.shortcut import Shortcut
from rollhouse.web.token_checker import TokenChecker

_ERRORS = HTTPException, RequestValidationError, RollhouseError, ClientDisconnect
_STATUSES = {
    LogFullError: 429,
    ForbiddenError: 403,
    KeyReusedError: 422,
    UnanswerableError: 422,
    InputError: 400,
    ClientDisconnect: 400,
}


def create_app(house: RunningWarehouse, limits: Limits, checker: TokenChecker) -> FastAPI:
    app = FastAPI(title="Rollhouse", version=version("rollhouse"), openapi_url=None)
    app.include_router(taking_events := ingest.router(house, limits, checker))
    [rows] = [each for each in taking_events.routes if isinstance(each, Route) and each.path == ingest.ROWS]
    app.add_middleware(Shortcut, rows, _ERRORS, _answer)
    app.include_router(datasets.router(house, limits, checker))
    app.include_router(monitoring.router(house, checker))
    app.include_router(dead_letters.router(house, checker))
    app.include_router(commands.router(house, limits, checker))
    app.include_router(console_files.router(house.settings, checker))
    if origins := house.settings.http.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["Authorization", "Content-Encoding", "Idempotency-Key"],
            expose_headers=["Retry-After", "Rollhouse-Truncated"],
        )

    @app.get("/healthz")
    async def healthz(request: Request) -> dict[str, str]:
        """Answers while the process is alive."""
        if not checker.is_on:
            refuse_foreign(request, origins)
        return {"status": "ok"}

    @app.get("/openapi.json", dependencies=[Depends(Guard(None, house.settings, checker))], include_in_schema=False)
    async def openapi() -> dict[str, Any]:
        return app.openapi()

    for kind in _ERRORS:
        app.add_exception_handler(kind, _answer)
    return app


async def _answer(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        error = InputError("; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in error.errors()))
    message = {"error": str(error).encode(errors="replace").decode()}
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 503)
    return JSONResponse(message, status, {"Retry-After": "5"} if status in (429, 503) else None)
