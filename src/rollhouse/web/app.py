"""The routes, and how errors are answered."""

from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rollhouse.errors import InputError, RollhouseError
from rollhouse.ingest.requests import KeyReusedError, Requests
from rollhouse.ingest.writer import Writer
from rollhouse.web import ingest, tokens
from rollhouse.web.guard import Guard, refuse_foreign


def create_app(writer: Writer, intake: Requests) -> FastAPI:
    app = FastAPI(title="Rollhouse", version=version("rollhouse"), openapi_url=None)
    app.include_router(ingest.router(writer, intake))

    @app.get("/healthz")
    async def healthz(request: Request) -> dict[str, str]:
        """Answers while the process is alive."""
        if tokens.secret() is None:
            refuse_foreign(request)
        return {"status": "ok"}

    @app.get("/openapi.json", dependencies=[Depends(Guard(None))], include_in_schema=False)
    async def openapi() -> dict[str, Any]:
        return app.openapi()

    for kind in (HTTPException, RollhouseError, ClientDisconnect):
        app.add_exception_handler(kind, _answer)
    return app


async def _answer(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    message = {"error": str(error).encode(errors="replace").decode()}
    if isinstance(error, InputError | ClientDisconnect):
        return JSONResponse(message, 422 if isinstance(error, KeyReusedError) else 400)
    return JSONResponse(message, 503, {"Retry-After": "5"})
