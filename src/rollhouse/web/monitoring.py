"""The routes for status, metrics and the console."""

from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import FileResponse
from prometheus_client import CONTENT_TYPE_LATEST

from rollhouse.errors import EngineError, ForbiddenError, SchemaError, WarehouseError
from rollhouse.monitor.graph import Graph
from rollhouse.query.scope import Caller
from rollhouse.reports import DeadLetterGroup, Status
from rollhouse.running import RunningWarehouse
from rollhouse.web import metrics
from rollhouse.web.guard import Guard, refuse_foreign
from rollhouse.web.token_checker import TokenChecker

_CONSOLE = Path(__file__).parent / "console"
_HEADERS = {
    # The chart library writes style elements, and nothing else needs an exception.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_HIDDEN = "(hidden, for it may quote an event)"


def router(house: RunningWarehouse, checker: TokenChecker) -> APIRouter:
    routes = APIRouter()
    files = {path.name: path for path in _CONSOLE.iterdir()}
    files["plotly.js"] = Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))

    def operator(scope: str) -> Any:
        def check(caller: Annotated[Caller, Depends(Guard(scope, house.settings, checker))]) -> Caller:
            if caller.claims:
                raise ForbiddenError(
                    "this is about all tenants, and the token is limited to some rows; it can ask datasets"
                )
            return caller

        return Depends(check)

    reader, admin = operator("read"), operator("admin")

    def may_see_events(caller: Caller) -> bool:
        try:
            return not (caller.needs_claims or house.masked_columns(caller))
        except SchemaError:
            return False

    @routes.get("/v1/status")
    def status(caller: Annotated[Caller, reader]) -> dict[str, Any]:
        """Sources, views, tables, backfills, drift from the files, and the problems among them."""
        found = house.recent_status()
        return (found if may_see_events(caller) else _without_events(found)).to_dict()

    @routes.get("/metrics", dependencies=[reader])
    def prometheus() -> Response:
        """The status, for Prometheus."""
        return Response(metrics.render(house.recent_status()), media_type=CONTENT_TYPE_LATEST)

    @routes.get("/v1/pipeline", dependencies=[reader])
    def pipeline() -> Graph:
        """The deployed tables with their columns and SQL, and the views between them."""
        return house.deployed_graph()

    @routes.get("/v1/tables/{table:path}/sample")
    def sample(table: str, caller: Annotated[Caller, admin]) -> dict[str, Any]:
        """A few rows, as text. Masked values need `unmask`."""
        name = house.settings.name(table)
        if not house.has_table(name):
            raise HTTPException(404, f"there is no table {name}")
        hidden = house.masked_columns(caller)
        try:
            columns, rows = house.sample(name, hidden)
        except EngineError as error:
            if hidden:
                raise WarehouseError(f"the query failed with {error.kind} {_HIDDEN}") from None
            raise
        return {"columns": columns, "rows": rows}

    @routes.get("/v1/dead-letters")
    def dead_letters(caller: Annotated[Caller, admin]) -> dict[str, list[DeadLetterGroup]]:
        """Dead letters by source and cause. Where anything is masked, their examples need `unmask`."""
        groups = house.dead_letter_groups()
        hidden = "(hidden, for it may hold a masked value; this needs the scope unmask)"
        return {"groups": groups if may_see_events(caller) else [replace(each, example=hidden) for each in groups]}

    @routes.get("/", include_in_schema=False)
    @routes.get("/console/{name}", include_in_schema=False)
    def console(request: Request, name: str = "index.html") -> FileResponse:
        if not checker.is_on:
            refuse_foreign(request, house.settings.http.cors_origins)
        if name not in files:
            raise HTTPException(404, "there is no such file")
        return FileResponse(files[name], headers=_HEADERS)

    return routes


def _without_events(status: Status) -> Status:
    return replace(status, views=tuple(replace(each, error=each.error and _HIDDEN) for each in status.views))
