"""The sections of `rollhouse.toml` that are about `run`: its ports, its tokens, its queries and its alerts."""

import ipaddress
import re
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, field_validator, model_validator

from rollhouse.project.toml import Names, Section

_SHORTENING = re.compile(
    r"\w*overflow_mode\w*|limit|offset|skip_unavailable\w*|partial_result\w*|additional_\w+_filters?"
)

SCOPES = ("read", "write", "sql", "unmask", "admin")
_CLAIMS = ("tenant", "owner", "space")


def web_address(text: str) -> str:
    """Return an HTTP address without the spaces around it. The ValueError does not quote it, for it may be a secret."""
    with suppress(ValueError):
        url = urlsplit(text := text.strip())
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and not re.search(r"\s", text):
            return text
    raise ValueError("is not an address that starts with https:// or http://")


def safe_address(text: str) -> str:
    """Return an HTTP address whose answers nobody on the network can change. Raises ValueError for any other."""
    url = urlsplit(text := web_address(text))
    with suppress(ValueError):
        if url.scheme == "https" or url.hostname == "localhost" or ipaddress.ip_address(url.hostname or "").is_loopback:
            return text
    raise ValueError("needs https://, unless it is on this machine")


class OidcSettings(Section):
    """An identity provider whose tokens `run` accepts."""

    issuer: str = Field(min_length=1)
    """What a token's `iss` must be, to the last slash."""
    audience: Names = Field(min_length=1)
    """A token's `aud` must have one of these."""
    jwks_url: Annotated[str, AfterValidator(safe_address)] | None = None
    """Where the provider's keys are. Asked of the issuer if unset."""
    ca_cert: str | None = None
    """A PEM file that the provider's certificate is checked against. The system's certificates if unset."""
    scope_claims: Names = Field(default=["scope", "scp"], min_length=1)
    """The claims that grant scopes, as in `"permissions"` or `"realm_access.roles"`."""
    scopes: dict[str, Names] = {}
    """The provider's names for each scope, as in `{ read = "Rollhouse.Read" }`. If set, no other name counts."""
    claims: dict[str, str] = {}
    """The provider's claim for `tenant`, `owner` or `space`, as in `{ tenant = "org_id" }`."""

    @model_validator(mode="after")
    def _can_be_used(self) -> "OidcSettings":
        for kind, given, known in (("scope", self.scopes, SCOPES), ("claim", self.claims, _CLAIMS)):
            if unknown := [name for name in given if name not in known]:
                raise ValueError(f"there is no {kind} {unknown[0]!r:.60}; the keys of {kind}s are {', '.join(known)}")
        try:
            safe_address(self.jwks_url or self.issuer)
        except ValueError as error:
            raise ValueError(f"without jwks_url, the issuer {error}") from None
        return self


class HttpSettings(Section):
    """The HTTP server of `rollhouse run`."""

    clickhouse_port: int | None = Field(default=None, ge=0, le=65535)
    """A port on which to serve ClickHouse's own HTTP interface, usually 8123. None is served if unset."""
    max_body_mb: int = Field(default=32, gt=0)
    """The largest request body, before and after it is decompressed."""
    max_waiting_mb: int = Field(default=128, gt=0)
    """How much may wait for its commit before requests get 429."""
    max_log_mb: int = Field(default=1024, gt=0)
    """How much may wait on disk for one table before its requests with `wait=false` get 429."""
    cors_origins: list[str] = []
    """The web pages that may call the API, as in `["https://app.example.com"]`. `"*"` needs tokens."""
    oidc: OidcSettings | None = None

    @field_validator("cors_origins")
    @classmethod
    def _as_browsers_send_them(cls, origins: list[str]) -> list[str]:
        origins = [origin.lower().rstrip("/") for origin in origins]
        if wrong := [origin for origin in origins if not re.fullmatch(r"\*|\w+://[^/*]+", origin)]:
            raise ValueError(f"{wrong[0]!r} is not an origin, such as https://app.example.com")
        return origins


class QuerySettings(Section):
    """Limits for the queries of datasets, and of ClickHouse's clients."""

    max_concurrent: int = Field(default=8, gt=0)
    """How many queries over HTTP may run at once."""
    max_seconds: float = Field(default=30, gt=0, le=86400)
    """A query that takes longer is refused."""
    max_rows: int = Field(default=100_000, gt=0)
    """A dataset's query whose answer has more rows is refused."""
    use_rollups: bool = True
    """Whether SQL on ClickHouse's port is answered from rollups. A query can override it with the same setting."""
    settings: dict[str, str | int | float | bool] = {}
    """ClickHouse settings for these queries, as in `{ max_memory_usage = 2000000000 }`."""

    @field_validator("settings")
    @classmethod
    def _never_partial(cls, settings: dict[str, Any]) -> dict[str, Any]:
        settings = {name.lower(): value for name, value in settings.items()}
        for name, value in settings.items():
            if not re.fullmatch(r"[a-z]\w*", name, re.ASCII):
                raise ValueError(f"{name!r} is not the name of a setting")
            if _SHORTENING.fullmatch(name) and value != "throw":
                raise ValueError(f"{name} could pass off a part of an answer as the whole")
        return settings


class AlertSettings(Section):
    """Who is told when a problem starts and ends."""

    webhook: Annotated[str, AfterValidator(web_address)] | None = Field(default=None, repr=False)
    """The address to post to. `ROLLHOUSE_ALERTS_WEBHOOK` takes its place, and keeps it out of this file."""
    name: str | None = Field(default=None, max_length=100)
    """What the messages call this project. The name of its folder if unset."""
    start_after_seconds: float = Field(default=30, ge=0)
    """A problem is announced if it is there this long after it was first seen."""
    end_after_seconds: float = Field(default=300, ge=0)
    """A problem has ended once it has been gone for this long."""
    min_free_disk_mb: int | None = Field(default=None, ge=0)
    """`status` reports a problem when a disk has less room. If unset, a tenth of the disk, and at most 5 GiB."""
