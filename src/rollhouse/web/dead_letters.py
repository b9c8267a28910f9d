"""The routes that count, search, open, retry and purge dead letters."""

import base64
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Path, Query
from pydantic import Field

from rollhouse.ingest.dead_letters import Filter
from rollhouse.monitor.masks import HIDDEN, Visibility
from rollhouse.query.scope import Caller
from rollhouse.reports import DeadLetter, DeadLetterGroup
from rollhouse.running import RunningWarehouse
from rollhouse.web.guard import OperatorGuard
from rollhouse.web.small_body import Body
from rollhouse.web.token_checker import TokenChecker

_PAGE, _LISTED_BYTES, _ALL_BYTES = 50, 200, 1 << 30
_LAST_ID = (1 << 63) - 1


class Choice(Body):
    """Some dead letters: all that meet each field that is given."""

    source: str | None = Field(None, min_length=1, max_length=1000)
    cause: str | None = Field(None, max_length=10_000)
    search: str | None = Field(None, min_length=1, max_length=1000, description="Text in the reason, origin or bytes.")
    id: int | None = Field(None, ge=1, le=_LAST_ID)
    until: int | None = Field(None, ge=0, le=_LAST_ID, description="The greatest id, to spare those that came later.")


class Page(Choice):
    offset: int = Field(0, ge=0, le=1_000_000)


def router(house: RunningWarehouse, checker: TokenChecker) -> APIRouter:
    routes = APIRouter(prefix="/v1/dead-letters")
    admin = Depends(OperatorGuard("admin", house.settings, checker))
    own_admin = Depends(OperatorGuard("admin", house.settings, checker, is_own_site_only=True))

    def chosen(choice: Choice, visibility: Visibility) -> Filter:
        """A search looks only at what the caller may see, or its count would give the rest away."""
        return Filter(
            source=house.settings.name(choice.source) if choice.source else None,
            after=choice.id - 1 if choice.id else 0,
            until=min((each for each in (choice.id, choice.until) if each is not None), default=None),
            cause=choice.cause,
            text=choice.search,
            searchable=visibility.objects,
        )

    @routes.get("")
    def groups(caller: Annotated[Caller, admin]) -> dict[str, list[DeadLetterGroup]]:
        """Dead letters by source and cause. The example needs `unmask` if the source feeds a masked column."""
        found, visibility = house.dead_letter_groups(), house.visibility(caller)
        return {
            "groups": [each if visibility.includes(each.source) else replace(each, example=HIDDEN) for each in found]
        }

    @routes.get("/events")
    def events(page: Annotated[Page, Query()], caller: Annotated[Caller, own_admin]) -> dict[str, Any]:
        """Fifty dead letters, newest first, with the first bytes of each."""
        visibility = house.visibility(caller)
        count, newest = house.count_letters(wanted := chosen(page, visibility))
        found = house.newest_letters(replace(wanted, until=newest), _PAGE, page.offset, _LISTED_BYTES)
        return {"count": count, "newest": newest, "events": [_shown(each, visibility) for each in found]}

    @routes.get("/events/{id}")
    def event(id: Annotated[int, Path(ge=1, le=_LAST_ID)], caller: Annotated[Caller, own_admin]) -> dict[str, Any]:
        """One dead letter, with all of its bytes."""
        if not (found := house.newest_letters(Filter(after=id - 1, until=id), 1, 0, _ALL_BYTES)):
            raise HTTPException(404, "that dead letter is not kept; it may have been retried or purged")
        return _shown(found[0], house.visibility(caller))

    @routes.post("/retry", openapi_extra=Choice.described())
    def retry(caller: Annotated[Caller, own_admin], choice: Annotated[Choice, Choice.given()]) -> dict[str, int]:
        """Read the chosen dead letters again. Each is stored at most once."""
        report = house.retry_letters(chosen(choice, house.visibility(caller)))
        return {name: getattr(report, name) for name in ("stored", "rejected", "duplicates", "erased")}

    @routes.post("/purge", openapi_extra=Choice.described())
    def purge(caller: Annotated[Caller, own_admin], choice: Annotated[Choice, Choice.given()]) -> dict[str, int]:
        """Delete the chosen dead letters for good."""
        return {"purged": house.purge_letters(chosen(choice, house.visibility(caller)))}

    return routes


def _shown(letter: DeadLetter, visibility: Visibility) -> dict[str, Any]:
    fields = {name: getattr(letter, name) for name in ("id", "time", "source", "cause")}
    if not visibility.includes(letter.source):
        return fields | {"origin": None, "reason": HIDDEN, "payload_base64": None}
    payload = base64.b64encode(letter.payload).decode()
    return fields | {"origin": letter.origin, "reason": letter.reason, "payload_base64": payload}
