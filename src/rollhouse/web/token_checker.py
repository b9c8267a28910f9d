"""Every way that `run` has to check a token. Which ways there are is settled when it starts."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollhouse.project.service_settings import OidcSettings
from rollhouse.web import tokens
from rollhouse.web.watched_files import WatchedFiles

if TYPE_CHECKING:
    from rollhouse.web.identity_provider import IdentityProvider

log = logging.getLogger("rollhouse")


class TokenChecker:
    def __init__(self, project: Path, oidc: OidcSettings | None) -> None:
        path = tokens.secrets_file()
        self.secrets = WatchedFiles("secrets", [path] if path else [], _read_secrets)
        self.provider: IdentityProvider | None = None
        if oidc:
            from rollhouse.web import identity_provider

            self.provider = identity_provider.IdentityProvider(oidc, project)
        self.is_on = bool(self.secrets.value or self.provider)
        """Whether requests need a token. If not, only loopback is served."""

    async def claims_of(self, token: str) -> dict[str, Any]:
        """Check a token and return its claims. Raises `jwt.InvalidTokenError` or `RefusedTokenError`.

        The token's header only chooses who checks it. Each allows its own algorithms, with its own keys.
        """
        import jwt

        secrets = self.secrets.value
        if self.provider and not (secrets and jwt.get_unverified_header(token).get("alg") == tokens.ALGORITHM):
            return await self.provider.claims_of(token)
        return tokens.claims_of(token, secrets)


def _read_secrets() -> list[str]:
    secrets = tokens.secrets()
    if any(len(each) < 32 for each in secrets):
        name = f"a secret in {path}" if (path := tokens.secrets_file()) else "ROLLHOUSE_JWT_SECRET"
        log.warning("%s is short enough to be guessed; use 32 random characters or more", name)
    return secrets
