"""The commands that read data: `query` and `sql`, and `suggest` for the rollups that make `query` fast."""

import re
import sys
from typing import Annotated, Any

import typer

from rollhouse.cli.options import HERE, Json, Project
from rollhouse.cli.output import say, say_json, say_table, warn
from rollhouse.errors import InputError
from rollhouse.query import output
from rollhouse.result import Answer
from rollhouse.warehouse import Warehouse

Measures = Annotated[
    list[str] | None,
    typer.Option("--measures", "--measure", "-m", metavar="NAMES", help="What to compute. All by default."),
]
Dimensions = Annotated[
    list[str] | None, typer.Option("--dimensions", "--dimension", "-d", metavar="NAMES", help="What to group by.")
]
Claim = Annotated[str | None, typer.Option(metavar="VALUE", help="See only what a token with this claim would.")]

_FILTER = re.compile(
    r"\s*(\w+)(?:\s*(!=|<>|<=|>=|==?|<|>)|\s+(not in|in|contains|starts_with)\s)\s*(.*?)\s*", re.I | re.S
)


def query(
    dataset: Annotated[str | None, typer.Argument(help="Without it, the datasets are listed.")] = None,
    measures: Measures = None,
    dimensions: Dimensions = None,
    grain: Annotated[
        str | None,
        typer.Option("--grain", "-g", help="minute, hour, day, week, month, quarter, year, or such as 5m and 6h."),
    ] = None,
    start: Annotated[
        str | None, typer.Option("--from", metavar="TIME", help="The start, in ISO 8601 or such as now-6h; inclusive.")
    ] = None,
    to: Annotated[str | None, typer.Option(metavar="TIME", help="The end; exclusive.")] = None,
    range: Annotated[str | None, typer.Option(help="Such as today, 'last 7 days' or 'last month'.")] = None,
    compare: Annotated[
        str | None, typer.Option(metavar="PERIOD", help="Add each measure for `previous` or `year`.")
    ] = None,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only the N largest groups, by the first measure.")
    ] = None,
    other: Annotated[bool, typer.Option("--other", help="With --top, add a row for the rest.")] = False,
    totals: Annotated[bool, typer.Option("--totals", help="Add the measures over all rows.")] = False,
    timezone: Annotated[str | None, typer.Option(metavar="ZONE", help="The project's by default.")] = None,
    filter: Annotated[list[str] | None, typer.Option(help="Such as country=DE, or 'country in DE,FR'.")] = None,
    order: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Such as -revenue, for the largest first.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=0, metavar="N", help="The most rows to show.")] = None,
    offset: Annotated[int, typer.Option(min=0, metavar="N", help="The rows to skip.")] = 0,
    fill: Annotated[bool, typer.Option("--fill", help="Add the buckets that have no events.")] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Show the SQL, and why each table is used or not.")
    ] = False,
    unmask: Annotated[bool, typer.Option("--unmask", help="Show masked dimensions as they are.")] = False,
    tenant: Claim = None,
    owner: Claim = None,
    space: Claim = None,
    format: Annotated[str, typer.Option("--format", "-f", help="table, json, csv or arrow.")] = "table",
    project: Project = HERE,
    as_json: Json = False,
) -> None:
    """Ask a dataset for measures.

    The answer is the one that the raw rows would give, read from the cheapest tables. Separate several names with
    commas, or repeat the option.

    Examples:
        rollhouse query
        rollhouse query sales -m orders,revenue --grain day
        rollhouse query sales -d country --from 2026-03-01 --order -revenue
        rollhouse query sales -d country --top 5 --other --range 'last 7 days' --compare previous
    """
    format = "json" if as_json else format.lower()
    if format not in ("table", *output.MEDIA_TYPES):
        raise InputError(f"there is no format {format!r}; the formats are table, json, csv and arrow")
    with Warehouse(project) as house:
        if dataset is None:
            return _say_datasets(house, as_json=format == "json")
        answer = house.query(
            dataset,
            measures=_split(measures),
            dimensions=_split(dimensions),
            grain=grain,
            from_=start,
            to=to,
            timezone=timezone,
            filters=[_filter(text) for text in filter or ()],
            order=_split(order),
            limit=limit,
            fill=fill,
            explain=explain,
            unmask=unmask,
            tenant=tenant,
            owner=owner,
            space=space,
            range=range,
            compare=compare,
            top=top,
            other=other,
            totals=totals,
            offset=offset,
        )
    if format == "table":
        say_table(answer.columns, answer.rows, output.text_of)
        if answer.totals:
            say(f"totals: {', '.join(f'{name} {output.text_of(value)}' for name, value in answer.totals.items())}")
    else:
        sys.stdout.buffer.write(output.render(answer, format) + b"\n" * (format == "json"))
        sys.stdout.flush()
    return None if format == "json" else _say_about(answer)


def sql(
    query: Annotated[str, typer.Argument(help="A ClickHouse statement; - for standard input.")],
    format: Annotated[str, typer.Option("--format", "-f", help="Any ClickHouse output format.")] = "PrettyCompact",
    use_rollups: Annotated[
        bool, typer.Option("--use-rollups", help="Read rollups wherever they give the same result.")
    ] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say which tables answered, and why others did not.")
    ] = False,
    project: Project = HERE,
    as_json: Json = False,
) -> None:
    """Run a ClickHouse statement on the warehouse.

    The result of a SELECT is printed as it is made, so it can be of any size.

    Examples:
        rollhouse sql "SELECT count() FROM events"
        rollhouse sql - --format CSVWithNames < report.sql
        rollhouse sql "SELECT country, sum(revenue) FROM events GROUP BY country" --use-rollups --explain
    """
    with Warehouse(project) as house:
        text = sys.stdin.read() if query == "-" else query
        format = "JSON" if as_json else format
        explanation = house.export_to(sys.stdout.buffer, text, format=format, use_rollups=use_rollups, explain=explain)
    sys.stdout.flush()
    if explanation:
        warn(explanation)


def suggest(
    dataset: Annotated[str | None, typer.Argument(help="A file in datasets/, without .toml.")] = None,
    measures: Measures = None,
    dimensions: Dimensions = None,
    grains: Annotated[
        list[str] | None, typer.Option("--grains", "--grain", "-g", help="Each may have a retention: hour:90d,day.")
    ] = None,
    lookup: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A dimension to find single values of.")
    ] = None,
    project: Project = HERE,
    as_json: Json = False,
) -> None:
    """Print the SQL of rollups that would make a dataset, or the slow queries so far, fast.

    Without a dataset it also names the rollups that nothing reads. With --lookup it prints a projection,
    for requests that filter on one value.

    Examples:
        rollhouse suggest
        rollhouse suggest sales -d country -g hour:90d,day >> schema/sales.sql
        rollhouse suggest sales --lookup country
    """
    with Warehouse(project) as house:
        sql = house.suggest(
            dataset,
            measures=_split(measures),
            dimensions=_split(dimensions),
            grains=_split(grains),
            lookups=_split(lookup),
        )
    say_json({"sql": sql}) if as_json else say(sql.rstrip())


def _split(values: list[str] | None) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]


def _filter(text: str) -> dict[str, Any]:
    if not (found := _FILTER.fullmatch(text)):
        raise InputError(f"{text!r} is not a filter; write country=DE, 'amount >= 10' or 'country in DE,FR'")

    def unquoted(value: str) -> str:
        return value[1:-1] if len(value) > 1 and value[0] == value[-1] in "'\"" else value

    op = (found[2] or found[3]).lower()
    value = [*map(unquoted, _split([found[4].strip("()[]")]))] if op.endswith("in") else unquoted(found[4])
    return {"field": found[1], "op": op, "value": value}


def _say_datasets(house: Warehouse, *, as_json: bool) -> None:
    found = house.datasets()
    if as_json:
        return say_json({"datasets": found})
    for each in found:
        say(f"{each.name}\n  measures: {', '.join(each.measures)}\n  dimensions: {', '.join(each.dimensions)}")
    return None if found else say("there are no datasets; declare one in datasets/")


def _say_about(answer: Answer) -> None:
    for each in answer.read:
        bounds = (("from", each.from_), ("to", each.to))
        warn(" ".join([f"read {each.table}", *(f"{word} {at.isoformat()}" for word, at in bounds if at)]))
    if answer.truncated:
        warn("there are more rows than --limit")
    if explanation := answer.explanation:
        warn("".join(f"\n{table}: {why}" for table, why in explanation.tables.items()) + f"\n\n{explanation.sql}")
        for name, value in explanation.parameters.items():
            warn(f"  {name} = {value}")
