"""The routes that serve the console, and tell it what its user may do."""

import time
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from rollhouse.project.service_settings import SCOPES
from rollhouse.project.settings import Settings, zone_names
from rollhouse.web import tokens
from rollhouse.web.guard import Guard, caller_with, refuse_foreign
from rollhouse.web.token_checker import TokenChecker

_CONSOLE = Path(__file__).parent / "console"
_HEADERS = {
    # The chart library writes style elements, and nothing else needs an exception.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def router(settings: Settings, checker: TokenChecker) -> APIRouter:
    routes, guard, static = APIRouter(), Guard(None, settings, checker), StaticFiles()
    files = {path.relative_to(_CONSOLE).as_posix(): path for path in _CONSOLE.rglob("*") if path.is_file()}
    files["plotly.js"] = Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))

    @routes.get("/v1/access")
    async def access(request: Request) -> dict[str, Any]:
        """The token's scopes, whether it is limited to some rows, and the time here."""
        claims = await guard.claims(request)
        return {
            "scopes": [
                scope for scope in SCOPES if (scope != "unmask" if claims is None else tokens.allows(claims, scope))
            ],
            "is_limited": claims is not None and bool(caller_with(claims).claims),
            "time": time.time(),
        }

    @routes.get("/", include_in_schema=False)
    @routes.get("/console/{name:path}", include_in_schema=False)
    def console(request: Request, name: str = "index.html") -> Response:
        if not checker.is_on:
            refuse_foreign(request, settings.http.cors_origins)
        if name == "zones.json":  # A browser's own list lacks UTC, and has old names such as Asia/Calcutta.
            return JSONResponse(sorted(zone_names().values()), headers=_HEADERS)
        if name not in files:
            raise HTTPException(404, "there is no such file")
        response = static.file_response(files[name], files[name].stat(), request.scope)
        response.headers.update(_HEADERS)
        return response

    return routes
