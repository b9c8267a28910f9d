"""The request for a dataset, which is the same from HTTP, Python and the command line."""

import re
from datetime import UTC, date, datetime
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, TypeAdapter, ValidationError, field_validator, model_validator

from rollhouse.errors import InputError
from rollhouse.project.settings import known_zone
from rollhouse.project.toml import Names, Section, complaints
from rollhouse.query.calendar import Period
from rollhouse.query.relative_times import relative_range, relative_time

MOST_VALUES = 10_000

_OPERATORS = {
    **{"==": "=", "eq": "=", "<>": "!=", "ne": "!=", "neq": "!=", "not_in": "not in"},
    **{"lt": "<", "le": "<=", "lte": "<=", "gt": ">", "ge": ">=", "gte": ">="},
}


def read_time(value: Any) -> datetime:
    """Read a time in ISO 8601, or in seconds or milliseconds since 1970."""
    if isinstance(value, date) and not isinstance(value, datetime):
        value = value.isoformat()
    if isinstance(value, str) and re.fullmatch(r"[0-9]{9,13}", value):
        value = int(value)
    try:
        return datetime.fromisoformat(value.strip().upper()) if isinstance(value, str) else _TIME.validate_python(value)
    except ValueError:
        raise ValueError(f"{value!r:.60} is not a time; write 2026-03-01 or 2026-03-01T09:30:00+01:00") from None


def _read_bound(value: Any) -> datetime | str:
    """A relative time stays text until the zone is known."""
    if isinstance(value, str) and relative_time(value, _SOME_TIME):
        return value
    if isinstance(value, str) and not value.isdecimal() and relative_range(value, _SOME_TIME):
        raise ValueError(f"{value!r} has two ends; give it as the range")
    return read_time(value)


_TIME = TypeAdapter(datetime)
_SOME_TIME = datetime(2000, 1, 1, tzinfo=UTC)
_Time = Annotated[datetime | str, PlainValidator(_read_bound)]


class Filter(Section):
    field: str
    op: Literal["=", "!=", "<", "<=", ">", ">=", "in", "not in", "contains", "starts_with"] = "="
    value: Any

    @model_validator(mode="before")
    @classmethod
    def _from_a_triple(cls, values: Any) -> Any:
        is_triple = isinstance(values, tuple | list) and len(values) == 3
        return dict(zip(("field", "op", "value"), values, strict=True)) if is_triple else values

    @field_validator("op", mode="before")
    @classmethod
    def _in_words(cls, op: Any) -> Any:
        return _OPERATORS.get(op.lower(), op) if isinstance(op, str) else op


class Order(Section):
    field: str
    direction: Literal["asc", "desc"] = "asc"

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if isinstance(value, str) and (found := re.fullmatch(r"\s*(-?)(\S+)(?:\s+(\w+))?\s*", value)):
            return {"field": found[2], "direction": found[3] or ("desc" if found[1] else "asc")}
        return value


class Request(Section):
    measures: Names = Field(min_length=1, max_length=200)
    dimensions: Names = Field(default=[], max_length=200)
    grain: Annotated[Period, PlainValidator(lambda text: Period.read_grain(str(text)))] | None = None
    range: str | None = None
    start: _Time | None = Field(default=None, alias="from")
    end: _Time | None = Field(default=None, alias="to")
    timezone: str | None = None
    filters: list[Filter] = Field(default=[], max_length=100)
    order: list[Order] = Field(default=[], max_length=200)
    limit: int | None = Field(default=None, ge=0)
    offset: int = Field(default=0, ge=0, le=1 << 40)
    fill: bool = False
    compare: Literal["previous", "year"] | None = None
    top: int | None = Field(default=None, ge=1, le=1000)
    other: bool = False
    totals: bool = False
    explain: bool = False

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, zone: str | None) -> str | None:
        return zone and known_zone(zone)

    @field_validator("compare", mode="before")
    @classmethod
    def _any_case(cls, compare: Any) -> Any:
        return compare.lower() if isinstance(compare, str) else compare

    @field_validator("range")
    @classmethod
    def _known_range(cls, text: str | None) -> str | None:
        if text is not None and not relative_range(text, _SOME_TIME):
            raise ValueError(f"{text!r:.60} is not a range; write today, last 7 days, last month or month to date")
        return text

    @model_validator(mode="after")
    def _consistent(self) -> "Request":
        for is_wrong, why in [
            (self.range and (self.start or self.end), "give a range, or from and to, but not both"),
            (self.fill and not self.grain, "fill needs a grain"),
            (self.top and not self.dimensions, "top needs a dimension"),
            (self.other and not self.top, "other needs top"),
        ]:
            if is_wrong:
                raise ValueError(why)
        return self

    @field_validator("order", mode="before")
    @classmethod
    def _one_or_several(cls, order: Any) -> Any:
        return [order] if isinstance(order, str) else order


def read_request(values: Any) -> Request:
    if not isinstance(values, dict):
        raise InputError('a request is an object, such as {"measures": ["revenue"]}')
    try:
        return Request.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        raise InputError("; ".join(complaints(error)[:5])) from None
