"""The commands for a deployed pipeline: `status`, `verify`, `pause`, `resume` and `replay`."""

import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from rollhouse.cli.options import HERE, Json, Project
from rollhouse.cli.output import (
    counted,
    progress_bar,
    say,
    say_error,
    say_json,
    say_plan,
    say_table,
    say_verification,
    size_in_words,
)
from rollhouse.errors import RollhouseError
from rollhouse.reports import Status, TableStatus
from rollhouse.warehouse import Warehouse

ViewOrTable = Annotated[str, typer.Argument(help="A materialized view, or a table that takes events.")]


def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show it again every two seconds.")] = False,
    project: Project = HERE,
    as_json: Json = False,
) -> None:
    """Show whether the numbers are fresh and right.

    It exits with 1 if something is wrong.

    Examples:
        rollhouse status
        rollhouse status --watch
    """
    while watch:
        try:
            _show_status(project, as_json=as_json, clears=sys.stdout.isatty() and not as_json)
        except RollhouseError as error:
            say_error(error)
        sys.stdout.flush()
        time.sleep(2)
    raise typer.Exit(0 if _show_status(project, as_json=as_json, clears=False).ok else 1)


def verify(
    tables: Annotated[
        list[str] | None, typer.Argument(metavar="TABLE", help="By default, every table that a view feeds.")
    ] = None,
    repair: Annotated[bool, typer.Option("--repair", help="Rebuild the tables that differ or are stale.")] = False,
    project: Project = HERE,
    as_json: Json = False,
) -> None:
    """Compare rollups with a recomputation from the stored rows.

    It exits with 1 if a table differs.

    Examples:
        rollhouse verify
        rollhouse verify daily_sales --repair
    """
    with Warehouse(project) as house, progress_bar() as progress:
        verification = house.verify(tables or (), repair=repair, progress=progress)
    if as_json:
        say_json({"ok": verification.ok, **vars(verification)})
    else:
        say_verification(verification)
    raise typer.Exit(0 if verification.ok else 1)


def pause(name: ViewOrTable, project: Project = HERE, as_json: Json = False) -> None:
    """Switch off a view, or a table's intake.

    The rows for a paused view collect on disk. A pause outlasts restarts.

    Examples:
        rollhouse pause daily_sales_view
    """
    with Warehouse(project) as house:
        house.pause(name)
    say_json({"paused": name}) if as_json else say(f"{name} is paused")


def resume(name: ViewOrTable, project: Project = HERE, as_json: Json = False) -> None:
    """Switch a view or a table's intake on again.

    A view first takes in the rows that it missed.

    Examples:
        rollhouse resume daily_sales_view
    """
    with Warehouse(project) as house:
        house.resume(name)
    say_json({"resumed": name}) if as_json else say(f"{name} is on")


def replay(
    source: Annotated[str, typer.Argument(help="A Kafka table, or an event-sourced aggregate.")],
    allow_drop: Annotated[bool, typer.Option("--allow-drop", help="Accept losing what the log lacks.")] = False,
    project: Project = HERE,
    as_json: Json = False,
) -> None:
    """Rebuild all that a source feeds from the start of its log.

    If it is interrupted, the same command goes on where it was.

    Examples:
        rollhouse replay orders_queue
    """
    with Warehouse(project) as house, progress_bar() as progress:
        done = house.replay(source, allow_drop=allow_drop, progress=progress)
    if as_json:
        say_json(done)
    else:
        say_plan(done)


def _show_status(project: Path, *, as_json: bool, clears: bool) -> Status:
    """Print the status. The warehouse is opened each time, so that `--watch` does not keep `run` from starting."""
    with Warehouse(project) as house:
        found = house.status()
    print("\x1b[H\x1b[J" * clears, end="")
    say_json(found.to_dict()) if as_json else _say_status(found)
    return found


def _say_status(found: Status) -> None:
    say("\n".join(f"! {problem}" for problem in found.problems) or "All is well.")
    _say_section(
        "source, state, events/s, lag, lag s, last commit, dead letters",
        [
            (
                s.name,
                "silent" if s.is_silent and s.state == "on" else s.state,
                f"{s.rate:,.0f}" if s.rate >= 10 else f"{s.rate:g}",
                s.lag,
                s.lag_seconds and round(s.lag_seconds),
                _ago(s.last_commit),
                s.dead_letters,
            )
            for s in found.sources
        ],
    )
    behind = [(s.name, f"{p.topic}[{p.partition}]", p.events, p.seconds) for s in found.sources for p in s.partitions]
    worst = sorted((row for row in behind if row[2]), key=lambda row: -row[2])[:10]
    _say_section("source, partition, lag, lag s", [(*row[:3], row[3] and round(row[3])) for row in worst])
    _say_section("view, state, last error", [(v.name, v.state, (v.error or "")[:200]) for v in found.views])
    _say_section(
        "table, rows, size, parts, newest, expired, verified",
        [
            (
                t.name,
                t.rows,
                size_in_words(t.bytes),
                t.parts,
                t.newest,
                t.expired_rows,
                _verified(t),
            )
            for t in found.tables
        ],
    )
    _say_section("table, behind because", [(t.name, t.behind) for t in found.tables if t.behind])
    _say_section("table, not known to be right", [(t.name, gap) for t in found.tables for gap in t.gaps])
    _say_section("backfill, rows done, of", [(each.table, each.done, each.total) for each in found.backfills])
    _say_section("drift", [(each,) for each in found.drift])
    _say_section("last backup", [(_ago(found.last_backup),)] if found.last_backup else [])


def _verified(table: TableStatus) -> str:
    is_partial = table.verification == "exact" and table.compared and not table.compared.is_whole
    extent = f" in part ({counted(table.compared.keys, 'key')})" if is_partial and table.compared else ""
    return f"{table.verification or ''}{extent} {_ago(table.verified)}"


def _say_section(header: str, rows: list[tuple[Any, ...]]) -> None:
    def text(value: Any) -> str:
        if isinstance(value, datetime):
            return f"{value:%Y-%m-%d %H:%M:%S}Z"
        return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)

    if rows:
        say()
        say_table(header.upper().split(", "), rows, text)


def _ago(moment: datetime | None) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds() if moment else 0
    size, unit = next(
        (n, u) for n, u in ((86400, "d"), (3600, "h"), (60, "min"), (1, "s")) if seconds >= 2 * n or n == 1
    )
    return f"{seconds // size:.0f} {unit} ago" if moment else ""
