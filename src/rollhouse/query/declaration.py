"""Read the files in `datasets/`, each of which declares one dataset."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field, field_validator, model_validator

from rollhouse.errors import Problem, SchemaError, SettingsError, UnknownNameError
from rollhouse.project.toml import Section, read_toml
from rollhouse.query.calendar import Period
from rollhouse.query.relative_times import unit_to_date

CLAIMS = ("tenant", "owner", "space")
TIME = "time"
"""The name of the time bucket's column in an answer."""
OTHER = "other"
"""The name of the column that marks the row for all but the top groups."""


class Window(NamedTuple):
    period: Period
    is_to_date: bool
    """Whether it starts with the calendar's unit, and not so long before its end."""


class Mask(Section):
    """Shows a dimension as `****` and its last characters, unless the caller may `unmask`."""

    keep_last: int = Field(default=0, ge=0, le=100)
    """How many characters stay visible."""


class Dimension(Section):
    """Something to group or filter by. `NAME = "expression"` is short for one with only `sql`."""

    sql: str
    """An expression over the table's columns."""
    mask: Mask | None = None


class Measure(Section):
    """Something to compute. `NAME = "expression"` is short for one with only `sql`."""

    sql: str
    """An expression of aggregates, as in `sum(revenue) / count()`."""
    window: str | None = None
    """For each bucket, the time up to its end that counts: a length such as `7d`, or such as `month to date`."""

    @field_validator("window")
    @classmethod
    def _readable(cls, text: str | None) -> str | None:
        if text is not None and not read_window(text):
            raise ValueError(f"{text!r:.60} is not a window; write a length such as 24h, 7d or 3mo, or month to date")
        return text


def read_window(text: str) -> Window | None:
    """A unit without a number, as `month`, is to date too."""
    period = unit_to_date(text) or Period.read(text)
    return Window(period, not text.strip()[0].isdecimal()) if period else None


class Scope(Section):
    """Limits a token to the rows where an expression equals the token's claim."""

    tenant: str | None = None
    """The expression that must equal the claim `tenant`."""
    owner: str | None = None
    """The expression that must equal the claim `owner`."""
    space: str | None = None
    """The expression that must equal the claim `space`."""


class Declaration(Section):
    """A dataset: named measures and dimensions over one table."""

    table: str
    """The raw table, a Null table or a plain view."""
    time: str | None = None
    """The event's time: a date or a time that is never NULL. Grains and ranges need it."""
    where: str | None = None
    """A condition that every row of the dataset meets."""
    scope: Scope = Scope()
    dimensions: dict[str, Dimension] = {}
    measures: dict[str, Measure] = Field(min_length=1)
    """Each measure's name and its aggregate expression, as in `orders = "count()"`."""

    @field_validator("dimensions", "measures", mode="before")
    @classmethod
    def _plain_sql(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {name: {"sql": value} if isinstance(value, str) else value for name, value in values.items()}

    @model_validator(mode="after")
    def _distinct_names(self) -> "Declaration":
        for name in (*self.dimensions, *self.measures):
            if name == TIME or not re.fullmatch(r"[^\W\d_]\w*", name):
                raise ValueError(f"{name!r} cannot be a name; start with a letter, use no spaces, and avoid {TIME}")
            if name in self.dimensions and name in self.measures:
                raise ValueError(f"{name} is both a dimension and a measure")
            if name in self.measures and self.measures[name].window and not self.time:
                raise ValueError(f"{name} has a window, so the dataset needs a time")
        return self


def dataset_files(project: Path) -> dict[str, Path]:
    folder = project / "datasets"
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return {path.stem: path for path in paths if path.suffix.lower() == ".toml" and not path.name.startswith(".")}


def find_file(project: Path, name: str) -> Path:
    files = dataset_files(project)
    if name not in files:
        raise UnknownNameError.among("dataset", name, files, "declare one in datasets/")
    return files[name]


def read_declaration(path: Path) -> Declaration:
    """Read a dataset's file. The same object is returned until the file changes."""
    return _read(path, path.read_bytes())


def mistake(path: Path, key: str, message: str) -> SchemaError:
    """Return an error that points at the line which sets the dotted `key`, or else the inline table that has it."""
    patterns = (rf"\s*\[?[\w.]*?[\"']?\b{re.escape(part)}[\"']?\s*[=\]]" for part in reversed(key.split(".")))
    lines = [*enumerate(path.read_bytes().decode("latin-1").splitlines(), 1)]
    line = next((number for each in patterns for number, text in lines if re.match(each, text, re.IGNORECASE)), 1)
    return SchemaError([Problem(f"datasets/{path.name}", line, f"{key}: {message}" if key else message)])


@lru_cache(maxsize=256)
def _read(path: Path, content: bytes) -> Declaration:
    try:
        return read_toml(Declaration, path, "")
    except SettingsError as error:
        key, colon, message = str(error).partition(": ")
        if colon and " " not in key:
            raise mistake(path, key, message) from None
        line = re.search(r"at line (\d+)", str(error))
        raise SchemaError([Problem(f"datasets/{path.name}", int(line[1]) if line else 1, str(error))]) from None
