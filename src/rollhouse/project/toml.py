"""Reading TOML as people type it, into pydantic models."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from rollhouse.errors import SettingsError
from rollhouse.text_encoding import read_text

_Model = TypeVar("_Model", bound=BaseModel)
_UNITS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
    **dict.fromkeys(["w", "week", "weeks"], 7 * 86400),
    **dict.fromkeys(["y", "year", "years"], 365 * 86400),
}


def _seconds(text: Any) -> int:
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*", str(text).lower())
    seconds = round(float(found[1]) * _UNITS.get(found[2], 0)) if found else 0
    if not 1 <= seconds <= 50 * 365 * 86400:
        raise ValueError(f"{text!r} is not a duration of up to 50 years; write 30s, 15m, 12h, 7d, 4w or 2y")
    return seconds


Seconds = Annotated[int, BeforeValidator(_seconds)]
Names = Annotated[list[str], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]


class Section(BaseModel):
    """A table in a TOML file. Its keys may be in any letter case, and have hyphens for underscores."""

    model_config = ConfigDict(frozen=True)
    other_names: ClassVar[dict[str, str]] = {}
    """More keys that are taken, each with the setting that it means."""

    @model_validator(mode="before")
    @classmethod
    def _as_people_type_it(cls, values: Any) -> Any:
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        if not isinstance(values, dict):
            raise ValueError(f"should be a table with {', '.join(fields)}")
        settings = {}
        for typed, value in values.items():
            key = str(typed)[:100].lower().replace("-", "_")
            if (key := cls.other_names.get(key, key)) not in fields:
                near = difflib.get_close_matches(key, fields, 1)
                hint = f"did you mean {near[0]}?" if near else f"the settings are {', '.join(fields)}"
                raise ValueError(f"there is no setting {typed!r:.100}; {hint}")
            if key in settings:
                raise ValueError(f"{key} is set twice")
            is_choice = getattr(fields[key].annotation, "__origin__", None) is Literal
            settings[key] = value.lower() if is_choice and isinstance(value, str) else value
        return settings


def read_toml(model: type[_Model], path: Path, label: str) -> _Model:
    """Read a TOML file into `model`. Raises SettingsError, each of whose lines starts with `label`."""
    try:
        return model.model_validate(tomllib.loads(read_text(path)))
    except tomllib.TOMLDecodeError as error:
        hint = "; use straight quotes" if re.search("[\u2018\u2019\u201c\u201d]", read_text(path)) else ""
        hint = hint or ("; it has a no-break space" if "\u00a0" in read_text(path) else "")
        raise SettingsError(f"{label}{error}{hint}") from None
    except ValidationError as error:
        raise SettingsError("\n".join(label + each for each in complaints(error))) from None


def complaints(error: ValidationError) -> list[str]:
    """Return a line for each mistake, which starts with the path of its key."""
    return [
        ": ".join(filter(None, [".".join(map(str, each["loc"])), each["msg"].removeprefix("Value error, ")]))
        for each in error.errors()
    ]
