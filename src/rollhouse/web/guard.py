"""Who may call: the holder of a token, or where none can be checked, a program on this machine."""

from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

import jwt
from fastapi import HTTPException, Request

from rollhouse.errors import ForbiddenError
from rollhouse.project.settings import Settings
from rollhouse.query.declaration import CLAIMS
from rollhouse.query.scope import Caller
from rollhouse.web import tokens
from rollhouse.web.loopback import is_loopback
from rollhouse.web.token_checker import TokenChecker

_CHALLENGE = {"WWW-Authenticate": "Bearer"}
_REASONS = {
    jwt.ExpiredSignatureError: "it has expired",
    jwt.ImmatureSignatureError: "its time has not begun; check the clocks",
    jwt.InvalidSignatureError: "it was signed with another secret or key than this warehouse has",
    jwt.InvalidAlgorithmError: "it is signed in a way that this warehouse does not accept",
    jwt.InvalidAudienceError: "its audience is not http.oidc.audience",
}


class Guard:
    """A dependency that refuses the request, or says what its caller may see."""

    def __init__(self, scope: str | None, settings: Settings, checker: TokenChecker) -> None:
        self._scope = scope
        self._origins = settings.http.cors_origins
        self._checker = checker

    async def __call__(self, request: Request) -> Caller:
        claims = await self.claims(request)
        return Caller() if claims is None else caller_with(claims)

    async def claims(self, request: Request) -> dict[str, Any] | None:
        """Return those of the request's token, or None where no token is needed."""
        if not self._checker.is_on:
            refuse_foreign(request, self._origins)
            return None
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise HTTPException(401, "send a token in the header `Authorization: Bearer ...`", _CHALLENGE)
        claims = await verified(token, self._checker)
        if self._scope and not tokens.allows(claims, self._scope):
            raise HTTPException(403, f"the token lacks the scope {self._scope}")
        return claims


class OperatorGuard(Guard):
    """Guards a route that is about all tenants. Without tokens, a local program counts as one with `unmask`."""

    def __init__(
        self, scope: str, settings: Settings, checker: TokenChecker, *, is_own_site_only: bool = False
    ) -> None:
        """With `is_own_site_only`, the pages in `http.cors_origins` can call only with a token."""
        super().__init__(scope, settings, checker)
        self._origins = [] if is_own_site_only else self._origins

    async def __call__(self, request: Request) -> Caller:
        caller = await super().__call__(request)
        if caller.claims:
            raise ForbiddenError(
                "this is about all tenants, and the token is limited to some rows; it can ask datasets"
            )
        return caller if self._checker.is_on else Caller(may_unmask=_is_from(request, []))


async def verified(token: str, checker: TokenChecker) -> dict[str, Any]:
    """Return the claims of a valid token."""
    try:
        return await checker.claims_of(token.strip())
    except (jwt.PyJWTError, tokens.RefusedTokenError, UnicodeError) as error:
        raise HTTPException(401, f"the token is not valid: {_in_plain_words(error)}", _CHALLENGE) from None


def _in_plain_words(error: Exception) -> str:
    if isinstance(error, tokens.RefusedTokenError):
        return str(error)
    if isinstance(error, jwt.MissingRequiredClaimError):
        return f"it lacks the claim {error.claim}"
    return next((text for kind, text in _REASONS.items() if isinstance(error, kind)), "it is cut short, or not a token")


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
    if not (_names_loopback(request.headers.get("host", "")) and _is_from(request, origins)):
        raise HTTPException(403, "without ROLLHOUSE_JWT_SECRET, only local programs are served")


def _is_from(request: Request, origins: list[str]) -> bool:
    """Tell whether a request comes from no page, from the console or from one of `origins`."""
    own = f"{request.scope['scheme']}://{request.headers.get('host', '')}"
    return request.headers.get("origin", own) in (own, *origins)


@lru_cache(16)
def _names_loopback(host_and_port: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_and_port}").hostname or "")
    except ValueError:
        return False
