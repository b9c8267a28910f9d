"""Finding the dates that the local engine can read and an older server cannot hold.

Such a server would store the number, and show or bucket it as another day.
"""

from collections.abc import Iterable, Set

from rollhouse.sql.columns import Column
from rollhouse.sql.engine import NARROW_YEARS
from rollhouse.sql.nested_values import anywhere_in
from rollhouse.sql.quoting import quote
from rollhouse.sql.types import Type

_FIRST, _LAST = NARROW_YEARS


def faults(columns: Iterable[Column], narrow: Set[str]) -> dict[str, str]:
    """Return a cause and an SQL condition for each column that has one of the `narrow` types at any depth."""
    cause = f"{{}} has a date outside the years {_FIRST} to {_LAST}, which this server's version cannot hold"

    def is_outside(type: Type, value: str) -> str:
        # The server needs a time's day in the column's zone, and prints it in UTC.
        years = [f"toYear({value})", *([f"toYear({value}, 'UTC')"] if type.name == "DateTime64" else [])]
        return " OR ".join(f"{year} NOT BETWEEN {_FIRST} AND {_LAST}" for year in years if type.name in narrow)

    found = {cause.format(each.name): anywhere_in(each.type, quote(each.name), is_outside) for each in columns}
    return {cause: condition for cause, condition in found.items() if condition}
