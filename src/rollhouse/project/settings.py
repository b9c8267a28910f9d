"""`rollhouse.toml`."""

import difflib
import os
import re
import tomllib
import zoneinfo
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from rollhouse.decoding import read_text
from rollhouse.errors import SettingsError
from rollhouse.sql.text import Name

FILE = "rollhouse.toml"


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _as_people_type_it(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError("should be a table of settings")
        settings = {}
        for typed, value in values.items():
            key = typed.lower().replace("-", "_")
            if key not in cls.model_fields:
                near = difflib.get_close_matches(key, cls.model_fields, 1)
                hint = f"did you mean {near[0]}?" if near else f"the settings are {', '.join(cls.model_fields)}"
                raise ValueError(f"there is no setting {typed!r}; {hint}")
            if key in settings:
                raise ValueError(f"{key} is set twice")
            is_choice = getattr(cls.model_fields[key].annotation, "__origin__", None) is Literal
            settings[key] = value.lower() if is_choice and isinstance(value, str) else value
        return settings


class SourceSettings(_Section):
    """How events for one table are read."""

    fields: dict[str, str] = {}
    date_order: Literal["unset", "dmy", "mdy"] = "unset"
    decimal_mark: Literal["unset", ".", ","] = "unset"
    missing_fields: Literal["default", "reject"] = "default"
    unknown_fields: Literal["ignore", "reject"] = "ignore"
    on_log_reset: Literal["stop", "earliest"] = "stop"
    kafka: dict[str, str | int | bool] = Field(default={}, repr=False)


class HttpSettings(_Section):
    max_body_mb: int = Field(default=32, gt=0)
    max_waiting_mb: int = Field(default=128, gt=0)


class Settings(_Section):
    database: str = Field(default="default", min_length=1)
    timezone: str = "UTC"
    fsync: bool = True
    keep_replaced_days: float = Field(default=7, ge=0, le=36500)
    renamed: dict[str, dict[str, str]] = {}
    http: HttpSettings = HttpSettings()
    sources: dict[str, SourceSettings] = {}

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, zone: str) -> str:
        if zone == "UTC":
            return zone
        zones = {known.lower(): known for known in zoneinfo.available_timezones() - {"localtime"}}
        if zone.lower() not in zones:
            raise ValueError(f"{zone!r} is not a time zone; write a name such as UTC or Europe/Prague")
        return zones[zone.lower()]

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
    try:
        return Settings.model_validate(tomllib.loads(read_text(path)) if path.exists() else {})
    except tomllib.TOMLDecodeError as error:
        hint = "; use straight quotes" if re.search("[\u2018\u2019\u201c\u201d]", read_text(path)) else ""
        raise SettingsError(f"{FILE}: {error}{hint}") from None
    except ValidationError as error:
        raise SettingsError(
            "\n".join(
                ": ".join(filter(None, [FILE, ".".join(map(str, e["loc"])), e["msg"].removeprefix("Value error, ")]))
                for e in error.errors()
            )
        ) from None
