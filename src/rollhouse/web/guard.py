"""Who may call: the holder of a token, or where none can be checked, a program on this machine."""

from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

import jwt
from fastapi import HTTPException, Request

from rollhouse.project.settings import Settings
from rollhouse.query.declaration import CLAIMS
from rollhouse.query.scope import Caller
from rollhouse.web import tokens
from rollhouse.web.loopback import is_loopback
from rollhouse.web.token_checker import TokenChecker

_CHALLENGE = {"WWW-Authenticate": "Bearer"}


class Guard:
    """A dependency that refuses the request, or says what its caller may see."""

    def __init__(self, scope: str | None, settings: Settings, checker: TokenChecker) -> None:
        self._scope = scope
        self._origins = settings.http.cors_origins
        self._checker = checker

    async def __call__(self, request: Request) -> Caller:
        if not self._checker.is_on:
            refuse_foreign(request, self._origins)
            return Caller()
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise HTTPException(401, "send a token in the header `Authorization: Bearer ...`", _CHALLENGE)
        claims = await verified(token, self._checker)
        if self._scope and not tokens.allows(claims, self._scope):
            raise HTTPException(403, f"the token lacks the scope {self._scope}")
        return caller_with(claims)


async def verified(token: str, checker: TokenChecker) -> dict[str, Any]:
    """Return the claims of a valid token."""
    try:
        return await checker.claims_of(token.strip())
    except (jwt.PyJWTError, UnicodeError) as error:
        raise HTTPException(401, f"the token is not valid: {error}", _CHALLENGE) from None


def caller_with(claims: dict[str, Any]) -> Caller:
    given = {name: claims[name] for name in CLAIMS if claims.get(name) is not None}
    if odd := [name for name, value in given.items() if type(value) not in (str, int)]:
        raise HTTPException(401, f"the token's {odd[0]} is not a string", _CHALLENGE)
    return Caller(
        {name: str(value) for name, value in given.items()},
        needs_claims=not tokens.allows(claims, "admin"),
        may_unmask=tokens.allows(claims, "unmask"),
    )


def refuse_foreign(request: Request, origins: list[str]) -> None:
    """Refuse a request that a web page sent to loopback. Its Origin, or after DNS rebinding its Host, shows that."""
    host = request.headers.get("host", "")
    own = f"{request.scope['scheme']}://{host}"
    if not _names_loopback(host) or request.headers.get("origin", own) not in (own, *origins):
        raise HTTPException(403, "without ROLLHOUSE_JWT_SECRET, only local programs are served")


@lru_cache(16)
def _names_loopback(host_and_port: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_and_port}").hostname or "")
    except ValueError:
        return False
