"""`rollhouse.toml`."""

import difflib
import os
import re
import tomllib
import zoneinfo
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from rollhouse.decoding import read_text
from rollhouse.errors import SettingsError
from rollhouse.sql.text import Name

FILE = "rollhouse.toml"

_Model = TypeVar("_Model", bound=BaseModel)
_SHORTENING = re.compile(
    r"\w*overflow_mode\w*|limit|offset|skip_unavailable\w*|partial_result\w*|additional_\w+_filters?"
)


class Section(BaseModel):
    """Its names may be in any letter case, and have hyphens."""

    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _as_people_type_it(cls, values: Any) -> Any:
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        if not isinstance(values, dict):
            raise ValueError(f"should be a table with {', '.join(fields)}")
        settings = {}
        for typed, value in values.items():
            key = str(typed)[:100].lower().replace("-", "_")
            if key not in fields:
                near = difflib.get_close_matches(key, fields, 1)
                hint = f"did you mean {near[0]}?" if near else f"the settings are {', '.join(fields)}"
                raise ValueError(f"there is no setting {typed!r:.100}; {hint}")
            if key in settings:
                raise ValueError(f"{key} is set twice")
            is_choice = getattr(fields[key].annotation, "__origin__", None) is Literal
            settings[key] = value.lower() if is_choice and isinstance(value, str) else value
        return settings


class SourceSettings(Section):
    """How events for one table are read."""

    fields: dict[str, str] = {}
    date_order: Literal["unset", "dmy", "mdy"] = "unset"
    decimal_mark: Literal["unset", ".", ","] = "unset"
    missing_fields: Literal["default", "reject"] = "default"
    unknown_fields: Literal["ignore", "reject"] = "ignore"
    on_log_reset: Literal["stop", "earliest"] = "stop"
    kafka: dict[str, str | int | bool] = Field(default={}, repr=False)


class HttpSettings(Section):
    max_body_mb: int = Field(default=32, gt=0)
    max_waiting_mb: int = Field(default=128, gt=0)
    cors_origins: list[str] = []

    @field_validator("cors_origins")
    @classmethod
    def _as_browsers_send_them(cls, origins: list[str]) -> list[str]:
        origins = [origin.lower().rstrip("/") for origin in origins]
        if wrong := [origin for origin in origins if not re.fullmatch(r"\*|\w+://[^/*]+", origin)]:
            raise ValueError(f"{wrong[0]!r} is not an origin, such as https://app.example.com")
        return origins


class QuerySettings(Section):
    """Limits for the queries of datasets."""

    max_concurrent: int = Field(default=8, gt=0)
    max_seconds: float = Field(default=30, gt=0, le=86400)
    max_rows: int = Field(default=100_000, gt=0)
    settings: dict[str, str | int | float | bool] = {}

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


class Settings(Section):
    database: str = Field(default="default", min_length=1)
    timezone: str = "UTC"
    fsync: bool = True
    keep_replaced_days: float = Field(default=7, ge=0, le=36500)
    renamed: dict[str, dict[str, str]] = {}
    http: HttpSettings = HttpSettings()
    queries: QuerySettings = QuerySettings()
    sources: dict[str, SourceSettings] = {}

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, zone: str) -> str:
        return known_zone(zone)

    @model_validator(mode="before")
    @classmethod
    def _sources_with_a_database(cls, values: Any) -> Any:
        """TOML reads `[sources.demo.events]` as a table `events` inside a table `demo`."""
        if not isinstance(values.get("sources"), dict):
            return values
        sources: dict[str, Any] = {}
        for name, section in values["sources"].items():
            if isinstance(section, dict) and section:
                inner = {
                    key: value
                    for key, value in section.items()
                    if isinstance(value, dict) and key.lower() not in SourceSettings.model_fields
                }
                if len(inner) == len(section):
                    sources |= {f"{name}.{table}": value for table, value in inner.items()}
                    continue
            sources[name] = section
        return values | {"sources": sources}

    @field_validator("renamed", mode="before")
    @classmethod
    def _renamed_with_a_database(cls, tables: Any) -> Any:
        found: dict[str, Any] = {}
        for name, section in tables.items() if isinstance(tables, dict) else ():
            is_database = isinstance(section, dict) and all(isinstance(value, dict) for value in section.values())
            found |= {f"{name}.{table}": value for table, value in section.items()} if is_database else {name: section}
        return found if isinstance(tables, dict) else tables

    def name(self, text: str) -> Name:
        return Name.parse(text, self.database)

    def source(self, table: Name) -> SourceSettings:
        return next((v for k, v in self.sources.items() if self.name(k) == table), SourceSettings())


def read_settings(project: Path) -> Settings:
    for variable in ("ROLLHOUSE_URL", "ROLLHOUSE_TARGET"):
        if os.environ.get(variable, "embedded") not in ("", "embedded"):
            raise SettingsError(f"{variable} is set, but this version runs only on the embedded engine")
    path = project / FILE
    return _read(path, path.read_bytes()) if path.exists() else _DEFAULTS


def read_toml(model: type[_Model], path: Path, label: str) -> _Model:
    """Each line of the SettingsError starts with `label`."""
    try:
        return model.model_validate(tomllib.loads(read_text(path)))
    except tomllib.TOMLDecodeError as error:
        hint = "; use straight quotes" if re.search("[\u2018\u2019\u201c\u201d]", read_text(path)) else ""
        hint = hint or ("; it has a no-break space" if "\u00a0" in read_text(path) else "")
        raise SettingsError(f"{label}{error}{hint}") from None
    except ValidationError as error:
        raise SettingsError("\n".join(label + each for each in complaints(error))) from None


def complaints(error: ValidationError) -> list[str]:
    return [
        ": ".join(filter(None, [".".join(map(str, each["loc"])), each["msg"].removeprefix("Value error, ")]))
        for each in error.errors()
    ]


def known_zone(zone: str) -> str:
    """The zone's name in its own letter case. Raises ValueError."""
    if zone == "UTC":
        return zone
    if zone.lower() not in _zones():
        raise ValueError(f"{zone!r:.60} is not a time zone; write a name such as UTC or Europe/Prague")
    return _zones()[zone.lower()]


@cache
def _zones() -> dict[str, str]:
    return {known.lower(): known for known in zoneinfo.available_timezones() - {"localtime"}}


@lru_cache(maxsize=8)
def _read(path: Path, content: bytes) -> Settings:
    return read_toml(Settings, path, f"{FILE}: ")


_DEFAULTS = Settings()
