"""The routes that show how the warehouse is doing: status, metrics, history, alerts, the graph and sample rows."""

from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Response
from prometheus_client import CONTENT_TYPE_LATEST

from rollhouse.errors import EngineError, WarehouseError
from rollhouse.monitor.graph import Graph
from rollhouse.monitor.history import DAY
from rollhouse.monitor.masks import HIDDEN, Visibility
from rollhouse.query.scope import Caller
from rollhouse.reports import Status, TableStatus
from rollhouse.running import RunningWarehouse
from rollhouse.web import metrics
from rollhouse.web.guard import OperatorGuard
from rollhouse.web.token_checker import TokenChecker


def router(house: RunningWarehouse, checker: TokenChecker) -> APIRouter:
    routes = APIRouter()
    reader, admin = (Depends(OperatorGuard(scope, house.settings, checker)) for scope in ("read", "admin"))

    @routes.get("/v1/status")
    def status(caller: Annotated[Caller, reader]) -> dict[str, Any]:
        """Sources, views, tables, backfills, drift from the files, and the problems among them."""
        return _within(house.visibility(caller), house.recent_status()).to_dict()

    @routes.get("/metrics", dependencies=[reader])
    def prometheus() -> Response:
        """The status, for Prometheus."""
        return Response(metrics.render(house.recent_status()), media_type=CONTENT_TYPE_LATEST)

    @routes.get("/v1/history", dependencies=[reader])
    def history(seconds: Annotated[int, Query(ge=60, le=DAY)] = DAY) -> dict[str, Any]:
        """Each source's rate, lag, commit time and dead letters in the last `seconds`, in steps."""
        step, sources = house.history.read(seconds)
        return {"step_seconds": step, "sources": {name: [*map(vars, points)] for name, points in sources.items()}}

    @routes.get("/v1/alerts", dependencies=[reader])
    def alerts() -> dict[str, Any]:
        """The problems that the webhook has been told of, or is about to be."""
        found, fields = house.alerts(), ("kind", "subject", "since", "phase", "told")
        listed = [{name: getattr(each, name) for name in fields} for each in found or ()]
        return {"has_webhook": found is not None, "alerts": listed}

    @routes.get("/v1/pipeline", dependencies=[reader])
    def pipeline() -> Graph:
        """The deployed tables with their columns and SQL, and the views between them."""
        return house.deployed_graph()

    @routes.get("/v1/tables/{table:path}/sample")
    def sample(table: str, caller: Annotated[Caller, admin]) -> dict[str, Any]:
        """A few rows, as text. Masked values need a token with `unmask`."""
        name = house.settings.name(table)
        if not house.has_table(name):
            raise HTTPException(404, f"there is no table {name}")
        hidden = house.masked_columns(caller if checker.is_on else Caller())
        try:
            columns, rows = house.sample(name, hidden)
        except EngineError as error:
            if hidden:
                raise WarehouseError(f"the query failed with {error.kind} {HIDDEN}") from None
            raise
        return {"columns": columns, "rows": rows}

    return routes


def _within(visibility: Visibility, status: Status) -> Status:
    """Hide the errors that may quote an event which the caller may not see."""

    def table(each: TableStatus) -> TableStatus:
        if each.compared and each.verification == "not checkable" and not visibility.includes(each.name):
            return replace(each, compared=replace(each.compared, notes=(HIDDEN,)))
        return each

    views = (
        each if visibility.includes(each.name) else replace(each, error=each.error and HIDDEN) for each in status.views
    )
    return replace(status, views=tuple(views), tables=tuple(map(table, status.tables)))
