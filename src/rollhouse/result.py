"""The rows of a query, as Python values."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any
from uuid import UUID

from rollhouse.errors import InputError

if TYPE_CHECKING:
    import pandas
    import pyarrow

FORMAT = "JSONCompactEachRowWithNamesAndTypes"
SETTINGS = {
    "date_time_output_format": "iso",
    "output_format_json_quote_64bit_integers": 0,
    "output_format_json_quote_decimals": 1,
    "output_format_json_quote_denormals": 1,
    "output_format_decimal_trailing_zeros": 1,
}
_WRAPPERS = re.compile(r"((Nullable|LowCardinality|Array)\(|SimpleAggregateFunction\(\w+, )*")
_READERS: dict[str, Callable[[str], object]] = {
    "Decimal": Decimal,
    "DateTime": datetime.fromisoformat,
    "Date": date.fromisoformat,
    "Float": float,
    "UUID": UUID,
}


@dataclass(frozen=True)
class Result:
    """A query's rows. Decimals are `Decimal` and times are `datetime` in UTC, except inside a Map or Tuple."""

    columns: tuple[str, ...]
    rows: list[tuple[Any, ...]]

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def to_dicts(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]

    def to_pandas(self) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(self.rows, columns=list(self.columns))

    def to_arrow(self) -> "pyarrow.Table":
        """Return the rows as an Arrow table. A column whose values Arrow has no type for becomes text."""
        import pyarrow

        def array(values: list[Any]) -> pyarrow.Array:
            for type in (None, pyarrow.uint64()):
                with suppress(pyarrow.ArrowException, OverflowError, UnicodeError, TypeError):
                    return pyarrow.array(values, type)
            return pyarrow.array(
                [None if each is None else str(each).encode(errors="replace") for each in values], "string"
            )

        return pyarrow.table(
            [array([row[n] for row in self.rows]) for n in range(len(self.columns))], list(self.columns)
        )


@dataclass(frozen=True, kw_only=True)
class Read:
    """A span of time that one table answered for. None is an open end."""

    table: str
    from_: datetime | None
    to: datetime | None


@dataclass(frozen=True, kw_only=True)
class Explanation:
    sql: str
    parameters: dict[str, str]
    tables: dict[str, str]
    """For each table that views connect with the dataset's, why it was used or not."""


@dataclass(frozen=True, kw_only=True)
class Answer(Result):
    """A dataset's answer. Its `time` is in the request's zone."""

    read: tuple[Read, ...] = ()
    truncated: bool = False
    """Whether `limit` left rows out."""
    explanation: Explanation | None = None
    totals: dict[str, Any] | None = None
    """Each measure over all groups and the whole range, if that was asked for."""


def read_result(data: bytes) -> Result:
    try:
        lines = data.decode(errors="surrogateescape").rstrip("\n").replace("\n", ",")
        names, types, *rows = json.loads(f"[{lines}]") or [[], []]
        columns = zip(types, zip(*rows, strict=True), strict=True) if rows else ()
        return Result(tuple(names), list(zip(*(_read(type, values) for type, values in columns), strict=True)))
    except (ValueError, TypeError):
        raise InputError("to get several results, or a FORMAT of your own, use `export`") from None


def _read(type: str, values: Iterable[Any]) -> Iterable[Any]:
    inner = _WRAPPERS.sub("", type, count=1)
    convert = next((read for name, read in _READERS.items() if inner.startswith(name)), None)
    if convert is None or inner == type:
        return map(convert, values) if convert else values

    def read(value: Any) -> Any:
        return value if value is None else list(map(read, value)) if isinstance(value, list) else convert(value)

    return map(read, values)
