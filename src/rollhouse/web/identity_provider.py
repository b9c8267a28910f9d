"""Tokens that an identity provider has signed: its keys, and its words for our scopes and claims."""

import asyncio
import logging
import ssl
import threading
import time
from pathlib import Path
from typing import Any

import jwt

from rollhouse.errors import SettingsError, WarehouseError
from rollhouse.project.service_settings import SCOPES, OidcSettings, safe_address
from rollhouse.query.declaration import CLAIMS
from rollhouse.web.tokens import RefusedTokenError

log = logging.getLogger("rollhouse")

_ALGORITHMS = {"EdDSA", *(family + bits for family in ("RS", "PS", "ES") for bits in ("256", "384", "512"))}
"""No HMAC is among them, so nothing that the provider publishes can sign a token."""
_REFRESH_SECONDS, _RETRY_SECONDS = 300, 15
_PAUSE_SECONDS = 2
"""The least time between two fetches, however many tokens name an unknown key."""
_TIMEOUT_SECONDS = 5
_CLOCK_SKEW_SECONDS = 30


class IdentityProvider:
    """Only the thread in `follow` talks to the provider. While that is down, the keys that are known stay valid."""

    def __init__(self, settings: OidcSettings, project: Path) -> None:
        self._settings = settings
        try:
            self._tls = ssl.create_default_context(cafile=project / settings.ca_cert if settings.ca_cert else None)
        except OSError:
            raise SettingsError(f"http.oidc.ca_cert: cannot read certificates from {settings.ca_cert}") from None
        self._keys: list[jwt.PyJWK] = []
        self._wanted = threading.Event()
        self._fetched = float("-inf")
        """When the last fetch that has ended began."""
        self.failure: str | None = None

    async def claims_of(self, token: str) -> dict[str, Any]:
        """Check a token, and return its claims under our names.

        Raises `jwt.InvalidTokenError` or RefusedTokenError; or WarehouseError if only the provider could tell, and it
        does not answer.
        """
        settings, unverified = self._settings, jwt.decode_complete(token, options={"verify_signature": False})
        if str(unverified["header"].get("alg")) not in _ALGORITHMS:
            raise RefusedTokenError("it is not signed with a key of the identity provider")
        if unverified["payload"].get("iss") != settings.issuer:
            raise RefusedTokenError("its iss is not exactly http.oidc.issuer")
        key = await self._key(unverified["header"].get("kid"))
        claims = jwt.decode(
            token,
            key.key,
            [key.algorithm_name],
            options={"require": ["exp", "iss", "aud"]},
            audience=settings.audience,
            issuer=settings.issuer,
            leeway=_CLOCK_SKEW_SECONDS,
        )
        return _translated(claims, settings)

    def follow(self, stop: threading.Event) -> None:
        """Fetch the keys now, every few minutes, and when a token names one that is not known."""
        while not stop.is_set():
            self._wanted.clear()
            began = time.monotonic()
            try:
                self._keys, self.failure = self._fetch(), None
            except Exception as error:  # Whatever the provider answers, this thread has to live and ask again.
                reason = "its answer is not JSON" if hasattr(error, "doc") else error.__cause__ or error
                failure = f"the identity provider's keys cannot be fetched: {reason}"
                if not self.failure:
                    log.error("%s", failure)
                self.failure = failure
            self._fetched = began
            stop.wait(_PAUSE_SECONDS)
            self._wanted.wait(_RETRY_SECONDS if self.failure else _REFRESH_SECONDS)

    async def _key(self, id: str | None) -> jwt.PyJWK:
        """An unknown key waits for the next fetch, so that the first token after a rotation is not refused."""
        asked = time.monotonic()
        while not (found := [key for key in self._keys if key.key_id == id or (not id and len(self._keys) == 1)]):
            if self._fetched >= asked and not self.failure:
                raise RefusedTokenError("the identity provider has no such key")
            if self._fetched >= asked or time.monotonic() - asked > _PAUSE_SECONDS + 2 * _TIMEOUT_SECONDS:
                raise WarehouseError("the token cannot be checked now, for the identity provider does not answer")
            self._wanted.set()
            await asyncio.sleep(0.1)
        return found[0]

    def _fetch(self) -> list[jwt.PyJWK]:
        keys = self._client(self._settings.jwks_url or self._discover()).get_jwk_set().keys
        return [key for key in keys if key.public_key_use in ("sig", None) and key.algorithm_name in _ALGORITHMS]

    def _discover(self) -> str:
        issuer = self._settings.issuer
        found = self._client(f"{issuer.rstrip('/')}/.well-known/openid-configuration").fetch_data()
        if (named := found.get("issuer") if isinstance(found, dict) else None) != issuer:
            raise ValueError(f"it calls itself {named!r:.200}, so write that as http.oidc.issuer")
        try:
            return safe_address(str(found.get("jwks_uri")))
        except ValueError as error:
            raise ValueError(f"its jwks_uri {error}") from None

    def _client(self, url: str) -> jwt.PyJWKClient:
        headers = {"User-Agent": "rollhouse"}  # Some firewalls refuse Python's own.
        return jwt.PyJWKClient(
            url, cache_jwk_set=False, headers=headers, timeout=_TIMEOUT_SECONDS, ssl_context=self._tls
        )


def _translated(claims: dict[str, Any], settings: OidcSettings) -> dict[str, Any]:
    """Return `scope`, `tenant`, `owner` and `space` as a token from `rollhouse token` has them."""
    granted: set[str] = set()
    for value in (_find(claims, name) for name in settings.scope_claims):
        words = value.split() if isinstance(value, str) else value if isinstance(value, list) else []
        granted |= {word for word in words if isinstance(word, str)}
    names: dict[str, list[str]] = {**settings.scopes} or {scope: [scope] for scope in SCOPES}
    scopes = [scope for scope, theirs in names.items() if granted.intersection(theirs)]
    limits = {name: _find(claims, settings.claims.get(name, name)) for name in CLAIMS}
    limits = {name: each[0] if isinstance(each, list) and len(each) == 1 else each for name, each in limits.items()}
    # A token without these is limited by nothing, and a misspelt name must not make every token so.
    if settings.claims and "admin" not in scopes and all(limits[name] is None for name in settings.claims):
        raise RefusedTokenError(f"it lacks the claim {next(iter(settings.claims.values()))}")
    return {"scope": " ".join(scopes), **limits}


def _find(claims: Any, path: str) -> Any:
    """Return a claim that may be nested. A name may have dots of its own.

    >>> _find({"https://a.io/org": 1}, "https://a.io/org"), _find({"apps": {"a.b": {"roles": 2}}}, "apps.a.b.roles")
    (1, 2)
    """
    if not isinstance(claims, dict):
        return None
    if path in claims:
        return claims[path]
    inner = (_find(value, path[len(name) + 1 :]) for name, value in claims.items() if path.startswith(f"{name}."))
    return next((each for each in inner if each is not None), None)
