"""The text of a new project's files. Text from the sample goes in only through `excerpt`, `literal` or tomlkit."""

from collections.abc import Iterator, Mapping
from typing import Any

import tomlkit

from rollhouse.ingest.batch import excerpt
from rollhouse.project.settings import SourceSettings
from rollhouse.sample.column_types import Role
from rollhouse.sample.conventions import Decision
from rollhouse.sample.design import DATASET_COLUMNS, Column, Design
from rollhouse.sample.names import in_sql
from rollhouse.sample.profile import YEARS
from rollhouse.sample.reading import matcher_for
from rollhouse.sql.engine import LocalEngine

_MONTHLY_YEARS = 3
"""A sample that spans more years than this gets no partitions, as each load would write a part for every month."""
_EVENTS = [("2026-03-01", "09:15:00", 1), ("2026-03-01", "23:59:59", 2), ("2026-03-02", "00:00:00", 4)]
"""The day, the time of day and the number in each event of the test."""


def table_sql(design: Design) -> str:
    columns, time = design.columns, design.time
    width = min(30, max(len(in_sql(each.name)) for each in columns))
    declared = [f"{in_sql(each.name):{width}} {each.guess.type} {each.default}".rstrip() for each in columns]
    remarks = [_remark(each, time) for each in columns]
    if time.guess.type.startswith("DateTime64"):
        declared.append(f"CONSTRAINT fits_a_day CHECK toYear({in_sql(time.name)}) BETWEEN {YEARS[0]} AND {YEARS[1]}")
        remarks.append("a rollup would count other years on a wrong day")
    declared = [f"{line}," for line in declared[:-1]] + declared[-1:]
    margin = max((len(line) for line in declared if len(line) <= 60), default=0)
    lines = [f"    {line:{margin}} -- {remark}" for line, remark in zip(declared, remarks, strict=True)]
    times = time.field and time.field.times
    is_monthly = not times or times.last_year - times.first_year < _MONTHLY_YEARS
    return "\n".join(
        [
            "-- The types are guessed from a sample, and each comment says why. Correct them before the first apply.",
            f"CREATE TABLE {in_sql(design.name)}\n(",
            *lines,
            ")\nENGINE = MergeTree",
            *([f"PARTITION BY toYYYYMM({in_sql(time.name)})"] if is_monthly else []),
            f"ORDER BY {in_sql(time.name)};\n",
        ]
    )


def _remark(column: Column, time: Column) -> str:
    field, parts = column.field, [column.guess.why]
    if column is time and field:
        parts.append("taken as the time of the event")
    if column.guess.type.startswith("Nullable"):
        parts.append("sometimes missing")
    if column.takes_field and field and field.path != (column.name,):
        parts.append(f"from {excerpt('.'.join(field.path))}")
    return "; ".join(parts)


def dataset_toml(design: Design) -> str:
    dimensions = {name: in_sql(column.name) for name, column in design.dimensions.items()}
    document = {"table": design.name, "time": in_sql(design.time.name)}
    sections = {"dimensions": dimensions, "measures": {each.name: each.sql for each in design.measures}}
    note = "# Guessed from a sample: amounts are summed, ratios and prices only averaged, and ids only counted.\n"
    if len(design.columns) > DATASET_COLUMNS:
        note += f"# Dimensions and measures each use at most {DATASET_COLUMNS} columns. Add those that you miss.\n"
    return note + tomlkit.dumps(document | {key: value for key, value in sections.items() if value})


def settings_toml(engine: LocalEngine, design: Design, decisions: Mapping[str, Decision]) -> str:
    lines = [
        "# A guess. It is the zone of days, and of times without an offset. The first apply fixes it.",
        'timezone = "UTC"',
    ]
    section, decided = f"sources.{_key(design.name)}", {key: each for key, each in decisions.items() if each.why}
    if decided:
        lines.append(f"\n[{section}]")
    for key, (value, why) in decided.items():
        lines += [f"# {why}.", f"{key} = {_value(value)}"]
    if mapped := dict(_mapped_fields(engine, design)):
        lines += ["\n# These columns are not named as their fields are.", f"[{section}.fields]"]
        lines += [f"{_key(column)} = {_value(field)}" for column, field in mapped.items()]
    return "\n".join(lines) + "\n"


def _mapped_fields(engine: LocalEngine, design: Design) -> Iterator[tuple[str, str]]:
    """Yield each column that would not find its field, and only that, by its own name."""
    paths = {each.name: each.field.path for each in design.columns if each.field and each.takes_field}
    matcher = matcher_for(engine, [*paths], SourceSettings())
    names = [*dict.fromkeys(path[0] for path in paths.values())]
    first, last = matcher.match(names).fields, matcher.match(names[::-1]).fields
    for column, path in paths.items():
        is_spelt = path[1:] and column == "_".join(path)
        if not (is_spelt or first.get(column) == last.get(column) == path):
            yield column, ".".join(path)


def case_toml(design: Design, rollup: str) -> str:
    """Return a test of the rollup. Its expected rows are worked out here, and not by the engine."""
    measures = [each for each in design.rollup_measures if each.function != "avg" or _is_level(each.column)]
    merged = (
        f"{'avgMerge' if each.function == 'avg' else 'sum'}({in_sql(each.name)}) AS {in_sql(each.name)}"
        for each in measures
    )
    expected = []
    for day in dict.fromkeys(day for day, _, _ in _EVENTS):
        numbers = [number for other, _, number in _EVENTS if other == day]
        results = {"count": len(numbers), "sum": sum(numbers), "avg": sum(numbers) / len(numbers)}
        expected.append({"day": day} | {each.name: results[each.function] for each in measures})
    query = f"SELECT day, {', '.join(merged)} FROM {in_sql(rollup)} GROUP BY day"
    events = [_event(design, *each) for each in _EVENTS]
    return (
        f"# Three events, on both sides of midnight.\nquery = {_value(query)}\nexpect = {_rows(expected)}\n\n"
        f"[insert]\n{_key(design.name)} = {_rows(events)}\n"
    )


def _is_level(column: Column | None) -> bool:
    return column is not None and column.guess.role is Role.LEVEL


def _event(design: Design, day: str, clock: str, number: int) -> dict[str, Any]:
    event: dict[str, Any] = {}
    aggregated = {each.column.name for each in design.rollup_measures if each.column}
    for column in design.columns:
        type = column.guess.type
        is_required = column.guess.role is Role.TIME or column.guess.from_text
        if column.name in aggregated or (is_required and not type.startswith("Nullable")):
            *outer, name = column.field.path if column.field else (column.name,)
            inner = event
            for step in outer:
                inner = inner.setdefault(step, {})
            inner[name] = number if column.guess.role is not Role.TIME else f"{day} {clock}" if "Time" in type else day
    return event


def _rows(rows: list[dict[str, Any]]) -> str:
    return "[\n" + "".join(f"    {_value(row)},\n" for row in rows) + "]"


def _key(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else _value(name)


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(key)} = {_value(each)}" for key, each in value.items()) + " }"
    # tomlkit writes the escape character as TOML 1.1 does, which Python's own reader does not know.
    parts = [tomlkit.item(part).as_string() for part in (value.split("\x1b") if isinstance(value, str) else [value])]
    return '"' + "\\u001b".join(part[1:-1] for part in parts) + '"' if len(parts) > 1 else parts[0]
