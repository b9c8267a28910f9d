"""From the fields of a sample to a table and a dataset: the columns, the time, the dimensions and the measures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rollhouse.ingest.batch import excerpt
from rollhouse.model.buckets import GRAINS
from rollhouse.query.declaration import TIME
from rollhouse.sample.column_types import Guess, Role, guess
from rollhouse.sample.fields import Field, Fields
from rollhouse.sample.names import Meaning, fresh, has_word, identifier, in_sql, meaning_of
from rollhouse.sample.profile import YEARS
from rollhouse.sql.quoting import literal

DATASET_COLUMNS = 40
"""The most columns that the dataset groups by, and the most that it aggregates."""
_ROLLUP_KEYS, _ROLLUP_GROUPS, _ROLLUP_COLUMNS = 3, 1000, 12
"""The most dimensions in the rollup, combinations of their values, and columns that it aggregates."""
_EVENT_WORDS = "event timestamp ts created occurred start started pickup order ordered"
_LATER_WORDS = "updated modified end ended dropoff received ingested loaded last"
_NEVER_WORDS = "birth birthday birthdate born dob expires expiry expiration due until"


@dataclass(frozen=True)
class Column:
    name: str
    guess: Guess
    field: Field | None
    """The field whose values it has."""
    default: str = ""
    """A DEFAULT or MATERIALIZED clause."""

    @property
    def takes_field(self) -> bool:
        return self.field is not None and not self.guess.from_text

    @property
    def distinct(self) -> int:
        return self.field.texts.distinct if self.field else 0


class Measure(NamedTuple):
    name: str
    function: str
    column: Column | None = None

    @property
    def sql(self) -> str:
        argument = in_sql(self.column.name) if self.column else ""
        if self.column and self.column.guess.type == "String":
            argument = f"nullIf({argument}, '')"
        return f"{self.function}({argument})"


@dataclass(frozen=True)
class Design:
    name: str
    columns: list[Column]
    time: Column
    dimensions: dict[str, Column]
    measures: list[Measure]
    rollup_dimensions: list[str]
    rollup_measures: list[Measure]
    warnings: list[str]


def design(name: str, fields: Fields) -> Design:
    taken: set[str] = set()
    columns = list(_columns(fields, taken))
    time = _event_time(columns, taken)
    columns = [time if each.name == time.name else each for each in columns] if time.field else [time, *columns]
    grouped = [each for each in columns if each.guess.role in (Role.CATEGORY, Role.ID)][:DATASET_COLUMNS]
    dimensions = {fresh(each.name, taken) if each.name == TIME else each.name: each for each in grouped}
    numbers = [each for each in columns if each.guess.role in (Role.AMOUNT, Role.LEVEL)]
    summed = sorted(numbers, key=lambda each: "Decimal" not in each.guess.type)[:DATASET_COLUMNS]
    measures = list(_measures([*summed, *grouped], taken | {*GRAINS}))
    kept = {each.name for each in summed[:_ROLLUP_COLUMNS]}
    warnings = [f"{each.name}: {each.guess.why}" for each in columns if each.guess.doubt]
    currency = next((key for key in dimensions if has_word(key, "currency ccy") and dimensions[key].distinct > 1), None)
    if currency and any("Decimal" in each.guess.type for each in summed):
        warnings.append(f"{currency}: it has several values, so group or filter by it when you add up money")
    if fields.has_unreadable_name:
        warnings.append('the field "" is left out, for no column can take a JSON key that is empty')
    for column in () if time.field else columns:
        if column.field and column.field.times and not column.field.times.fit_buckets:
            warnings.append(
                f"{column.name}: it has years outside {YEARS[0]} to {YEARS[1]}, which a rollup's days cannot hold"
            )
    rolled_up = [each for each in measures if not each.column or each.column.name in kept]
    return Design(name, columns, time, dimensions, measures, _rollup_keys(dimensions, currency), rolled_up, warnings)


def _columns(fields: Fields, taken: set[str]) -> Iterator[Column]:
    wanted = {each.path: identifier(" ".join(each.path), "column") for each in fields.all}
    # Of two fields that want one name, the one that is spelt so keeps it.
    names = {path: fresh(wanted[path], taken) for path in sorted(wanted, key=lambda path: path != (wanted[path],))}
    for field in fields.all:
        name, found = names[field.path], guess(field)
        if found.from_text:
            text = fresh(f"{name.rstrip('_')}_text", taken)
            odd = min(filter(None, [*field.texts.markers, *field.texts.signs]))
            yield Column(text, Guess("String", Role.OTHER, f"as sent, since {excerpt(odd)} is not a number"), field)
            yield Column(name, found, field, f"MATERIALIZED {_number(in_sql(text), field, found, fields)}")
        else:
            yield Column(name, found, field)


def _number(text: str, field: Field, found: Guess, fields: Fields) -> str:
    """Return SQL for the number in `text`. It fails on any other text, which makes that event a dead letter."""
    gaps = ", ".join(map(literal, ["", *sorted(field.texts.markers), *sorted(field.texts.null_words)]))
    # In a column's expression, the engine computes both branches of an `if`.
    digits = f"if({text} IN ({gaps}), '0', {text})" if field.has_gaps else text
    if sign := max(field.texts.signs):
        digits = f"replaceRegexpAll({digits}, {literal(f'[{sign}[:space:]]|' + chr(0xA0))}, '')"
    if field.numbers and field.numbers.plain < field.numbers.count:
        has_comma = fields.decimal_mark.value == "," or bool(field.texts.comma_decides)
        thousands = rf"[{'.' if has_comma else ','} '](\d\d\d)"
        digits = f"replaceRegexpAll({digits}, {literal(thousands)}, '\\\\1')"
        digits = f"replaceOne({digits}, ',', '.')" if has_comma else digits
    type = found.type.removeprefix("Nullable(").removesuffix(")") if field.has_gaps else found.type
    if type.startswith("Decimal"):
        number = f"round(toDecimal256({digits}, 20), {type.rstrip(')').split()[-1]})"
    else:
        is_whole_with_point = type != "Float64" and field.numbers and field.numbers.with_point
        number = f"accurateCast({f'toDecimal256({digits}, 20)' if is_whole_with_point else digits}, '{type}')"
    return f"if({text} IN ({gaps}), NULL, {number})" if field.has_gaps else number


def _event_time(columns: Sequence[Column], taken: set[str]) -> Column:
    """Return the column that says when an event happened. It is never NULL, for a dataset's time may not be."""
    candidates = [
        (field.has_gaps, has_word(each.name, _LATER_WORDS), not has_word(each.name, _EVENT_WORDS), position)
        for position, each in enumerate(columns)
        if (field := each.field) and each.guess.role is Role.TIME
        if field.times and field.times.fit_buckets
        if 2 * field.texts.values > field.slots and not has_word(each.name, _NEVER_WORDS)
    ]
    if not candidates:
        why = "no field gives the time of the events, so days are those on which they are loaded"
        return Column(fresh("loaded_at", taken), Guess("DateTime", Role.TIME, why, doubt=True), None, "DEFAULT now()")
    has_gaps, *_, position = min(candidates)
    column = columns[position]
    if not has_gaps:
        return column
    type = column.guess.type.removeprefix("Nullable(")[:-1]
    why = f"{column.guess.why}; some events have none, and count on 1970-01-01"
    return replace(column, guess=Guess(type, Role.TIME, why, doubt=True), default="DEFAULT '1970-01-01'")


def _measures(columns: Sequence[Column], taken: set[str]) -> Iterator[Measure]:
    yield Measure(fresh("events", taken), "count")
    for column in columns:
        name, role, field = column.name.rstrip("_"), column.guess.role, column.field
        if role is Role.AMOUNT:
            yield Measure(fresh(f"sum_{name}" if has_word(name, "total") else f"total_{name}", taken), "sum", column)
        if role in (Role.AMOUNT, Role.LEVEL):
            yield Measure(fresh(f"average_{name}", taken), "avg", column)
        if role is Role.ID and field and meaning_of(field.path) is Meaning.ID:
            yield Measure(fresh(f"distinct_{name}", taken), "uniqExact", column)


def _rollup_keys(dimensions: dict[str, Column], currency: str | None) -> list[str]:
    """Return the first few categories that keep the rollup small."""
    keys, groups = list[str](), 1
    for name, column in sorted(
        dimensions.items(), key=lambda each: (each[0] != currency, "Low" not in each[1].guess.type)
    ):
        is_small = groups * column.distinct <= _ROLLUP_GROUPS and len(keys) < _ROLLUP_KEYS
        if column.guess.role is Role.CATEGORY and is_small and column.name not in GRAINS:
            keys.append(name)
            groups *= column.distinct
    return keys
