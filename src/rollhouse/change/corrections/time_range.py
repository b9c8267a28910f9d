"""The range of time that an export replaces, as a condition on a table's rows."""

from dataclasses import dataclass

from rollhouse.errors import InputError
from rollhouse.model.coverage import SECOND, Span, moment_in
from rollhouse.model.pipeline import Merge, Table
from rollhouse.sql.columns import Column
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import Ref, columns_of
from rollhouse.sql.quoting import Name, quote


@dataclass(frozen=True)
class TimeRange:
    column: Column
    sql: str

    @classmethod
    def of(cls, engine: Engine, table: Table, span: Span, name: str | None) -> "TimeRange":
        column = _time_column(table, name)
        if not span:
            raise InputError("--from has to be before --to, which is the first moment after the range")
        if any(moment % SECOND or not 0 <= moment < SECOND << 32 for moment in span):
            raise InputError("--from and --to have to be whole seconds, in the years 1970 to 2105")
        start, end = (moment_in(column, str(moment // SECOND)).sql for moment in span)
        midnights = " AND ".join(f"toStartOfDay(toDateTime({each // SECOND})) = {each // SECOND}" for each in span)
        if column.type.bare.name in ("Date", "Date32") and not engine.value(f"SELECT {midnights}"):
            raise InputError(f"{column.name} holds days, so --from and --to have to be dates")
        time = quote(column.name)
        return cls(column, f"({time} >= {start} AND {time} < {end} AND isNotNull({time}))")

    def refuse_rows_outside(self, engine: Engine, rows: Name) -> None:
        time = quote(self.column.name)
        count, first, last = engine.rows(
            f"SELECT count(), min({time}), max({time}) FROM {rows.sql} WHERE NOT {self.sql}"
        )[0]
        if count:
            zone = self.column.type.bare.zone
            zones = f", and both are in {engine.timezone} while {self.column.name} is in {zone}"
            raise InputError(
                f"nothing was changed: {count:,} of the export's rows are outside the range, with {self.column.name} "
                f"from {first} to {last}. --to is the first moment after the range"
                f"{zones if zone and zone != engine.timezone else ''}"
            )


def _time_column(table: Table, name: str | None) -> Column:
    """Return the named column, or else the one that the table's keys and its other times are computed from."""
    times = {each.name for each in table.stored if each.type.is_time}

    def origins(names: set[str]) -> set[str]:
        return {one for each in names for one in (columns_of(table.expanded(Ref(each), set())) & times or {each})}

    keyed = times & {each for key in table.key for each in columns_of(key)}
    found = {name} if name else origins(keyed or times)
    if len(found) != 1 or not found <= times:
        options = f"one of {', '.join(sorted(times))}" if times else "a column of a time type, and it has none"
        raise InputError(f"say with --time which column of {table.name} the range is of: {options}")
    column = table.columns[min(found)]
    if table.is_rollup and table.merges[column.name] is not Merge.KEY:
        raise InputError(f"{table.name} merges rows of different {column.name}, so no range of it can be told apart")
    return column
