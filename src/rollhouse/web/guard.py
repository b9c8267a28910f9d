"""Who may call: the holder of a token, or without a secret, a program on this machine."""

import ipaddress
from urllib.parse import urlsplit

import jwt
from fastapi import HTTPException, Request

from rollhouse.web import tokens


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guard:
    """A dependency that refuses the request, or gives the name of the caller."""

    def __init__(self, scope: str | None) -> None:
        self._scope = scope
        self._secret = tokens.secret()

    async def __call__(self, request: Request) -> str:
        if self._secret is None:
            refuse_foreign(request)
            return ""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        challenge = {"WWW-Authenticate": "Bearer"}
        if scheme.lower() != "bearer":
            raise HTTPException(401, "send a token in the header `Authorization: Bearer ...`", challenge)
        try:
            claims = tokens.claims_of(token.strip(), self._secret)
        except jwt.InvalidTokenError as error:
            raise HTTPException(401, f"the token is not valid: {error}", challenge) from None
        if self._scope and not tokens.allows(claims, self._scope):
            raise HTTPException(403, f"the token lacks the scope {self._scope}")
        return repr([claims.get(name) for name in ("tenant", "owner", "space")])


def refuse_foreign(request: Request) -> None:
    """A web page can reach loopback through the browser. Its Origin, or after DNS rebinding its Host, shows it."""
    host = request.headers.get("host", "")
    try:
        is_local = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        is_local = False
    if not is_local or request.headers.get("origin", f"http://{host}") != f"http://{host}":
        raise HTTPException(403, "without ROLLHOUSE_JWT_SECRET, only local programs are served")
