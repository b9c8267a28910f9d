"""The command `erase`, and what `load --replace` does. Both show what they would do, and ask."""

import sys
from collections.abc import Callable, Sequence
from typing import IO, Annotated, Any, TypeVar

import typer

from rollhouse.cli.options import HERE, Json, Project
from rollhouse.cli.output import counted, progress_bar, say, say_json, warn
from rollhouse.errors import InputError
from rollhouse.reports import Erasure, Replacement
from rollhouse.warehouse import Warehouse

_Report = TypeVar("_Report")
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


def erase(
    person: Annotated[str, typer.Argument(metavar="COLUMN=VALUE", help="The rows to remove.")],
    yes: Yes = False,
    allow_again: Annotated[
        bool, typer.Option("--allow-again", help="Remove nothing, and take events with this value again.")
    ] = False,
    project: Project = HERE,
    as_json: Json = False,
) -> None:
    """Remove a person's rows from disk, and from every rollup, for good.

    Later events with the value are dropped too. It lists what it could not reach.

    Examples:
        rollhouse erase user_id=42
        rollhouse erase email=someone@example.com --yes --json
    """
    column, has_value, value = (part.strip() for part in person.partition("="))
    if not (column and has_value):
        raise InputError("name a column and a value, as in user_id=42")
    with Warehouse(project) as house:
        if allow_again:
            was_erased = house.allow_again(column, value)
            text = "events with that value are taken again" if was_erased else "that value has not been erased"
            return say_json({"was_erased": was_erased}) if as_json else say(text)
        return _confirmed(lambda **how: house.erase(column, value, **how), _erasure_lines, yes=yes, as_json=as_json)


def replace(
    house: Warehouse, table: str, files: Sequence[str | IO[bytes]], *, yes: bool, as_json: bool, **how: Any
) -> None:
    _confirmed(lambda **more: house.replace(table, files, **how, **more), _replacement_lines, yes=yes, as_json=as_json)


def _confirmed(
    work: Callable[..., _Report], lines: Callable[[_Report, str], list[str]], *, yes: bool, as_json: bool
) -> None:
    if not yes:
        with progress_bar() as progress:
            found = work(dry_run=True, progress=progress)
        warn("\n".join(lines(found, "would be ")))
        if not (sys.stdin.isatty() and typer.confirm("Go on?", err=True)):
            raise InputError("nothing was changed; pass --yes to do this")
    with progress_bar() as progress:
        done = work(progress=progress)
    say_json(done) if as_json else say("\n".join(lines(done, "")))


def _erasure_lines(report: Erasure, tense: str) -> list[str]:
    found = [f"{table}: {counted(count, 'row')} {tense}removed" for table, count in report.rows.items()]
    found += [f"{table}: the buckets of those rows {tense}recomputed" for table in report.recomputed if report.rows]
    found += [f"{table}: {tense}dropped" for table in report.dropped]
    found += [f"{counted(report.dead_letters, 'dead letter')} {tense}removed"] * bool(report.dead_letters)
    found = found or [f"no stored row has that {report.column}"]
    kept_out = f"later events with that {report.column} {tense or 'are '}dropped"
    return [*found, kept_out, "not reached:", *(f"  {each}" for each in report.not_reached)]


def _replacement_lines(report: Replacement, tense: str) -> list[str]:
    dropped = [(report.duplicates, "as duplicates"), (report.erased, "for an erased value")]
    return [
        f"{report.table}: {counted(report.removed, 'row')} by {report.time} {tense}replaced with {report.stored:,}",
        *(f"  {count:,} {tense}dropped {why}" for count, why in dropped if count),
        *(f"{table}: the buckets of that range {tense}recomputed" for table in report.recomputed),
        *(f"note: {note}" for note in report.notes),
    ]
