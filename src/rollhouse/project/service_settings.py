"""The sections of `rollhouse.toml` that are about `run`: its ports, its queries and its alerts."""

import re
from typing import Any

from pydantic import Field, field_validator

from rollhouse.project.toml import Section

_SHORTENING = re.compile(
    r"\w*overflow_mode\w*|limit|offset|skip_unavailable\w*|partial_result\w*|additional_\w+_filters?"
)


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

    webhook: str | None = Field(default=None, repr=False)
    """The address to post to."""
