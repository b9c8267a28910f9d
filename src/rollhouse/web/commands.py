"""The routes that verify, pause and resume, and the one that runs SQL."""

import threading
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException
from pydantic import Field

from rollhouse.errors import ChangeRefusedError, EngineError, InputError
from rollhouse.monitor.masks import HIDDEN, Visibility
from rollhouse.query.client_sql.inserts import LONGEST_STATEMENT
from rollhouse.query.preview import Preview
from rollhouse.query.scope import Caller
from rollhouse.reports import TableVerdict
from rollhouse.running import RunningWarehouse
from rollhouse.sql.faults import is_transient
from rollhouse.web.guard import OperatorGuard
from rollhouse.web.limits import Limits
from rollhouse.web.small_body import Body
from rollhouse.web.token_checker import TokenChecker

_REFUSALS = ChangeRefusedError, EngineError


class Tables(Body):
    tables: list[str] = Field([], max_length=1000, description="By default, every table that a view feeds.")


class Switch(Body):
    name: str = Field(max_length=1000, description="A materialized view, or a table that takes events.")


class Statement(Body):
    query: str = Field(min_length=1, max_length=LONGEST_STATEMENT)


def router(house: RunningWarehouse, limits: Limits, checker: TokenChecker) -> APIRouter:
    routes, verifying = APIRouter(prefix="/v1"), threading.Lock()
    admin, analyst = (
        Depends(OperatorGuard(scope, house.settings, checker, is_own_site_only=True)) for scope in ("admin", "sql")
    )

    @routes.post("/verify", openapi_extra=Tables.described())
    def verify(caller: Annotated[Caller, admin], body: Annotated[Tables, Tables.given()]) -> dict[str, Any]:
        """Compare tables with a recomputation from the stored rows, and answer when that is done."""
        if not verifying.acquire(blocking=False):
            raise HTTPException(409, "a verification is running; wait for its end")
        try:
            found, visibility = house.verify(body.tables), house.visibility(caller)
        finally:
            verifying.release()
        return {"ok": found.ok, "tables": [_within(visibility, each) for each in found.tables]}

    @routes.post("/pause", dependencies=[admin], openapi_extra=Switch.described())
    def pause(body: Annotated[Switch, Switch.given()]) -> dict[str, str]:
        """Switch off a view, or a table's intake."""
        try:
            house.pause(body.name)
        except _REFUSALS as error:
            raise HTTPException(409, str(error)) from None
        return {"paused": body.name}

    @routes.post("/resume", openapi_extra=Switch.described())
    def resume(caller: Annotated[Caller, admin], body: Annotated[Switch, Switch.given()]) -> dict[str, str]:
        """Switch it on again. A view first takes in the rows that it missed."""
        try:
            house.resume(body.name)
        except _REFUSALS as error:
            is_shown = house.visibility(caller).includes(body.name)
            raise HTTPException(409, str(error) if is_shown else f"{body.name} stays paused {HIDDEN}") from None
        return {"resumed": body.name}

    @routes.post("/sql", dependencies=[analyst], openapi_extra=Statement.described())
    def sql(body: Annotated[Statement, Statement.given()]) -> Preview:
        """The first 1,000 rows of a query as text, and which rollups answered. It sees all rows, unmasked."""
        try:
            with limits.query():
                return house.preview(body.query)
        except EngineError as error:
            raise error if is_transient(error) else InputError(str(error)) from None

    return routes


def _within(visibility: Visibility, verdict: TableVerdict) -> TableVerdict:
    if visibility.includes(verdict.table):
        return verdict
    return replace(verdict, samples=(), notes=(HIDDEN,) if verdict.status == "not checkable" else verdict.notes)
