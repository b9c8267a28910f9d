"""The commands that start a project: `demo`, `init` and `pull`."""

import math
import os
import shlex
import signal
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from rollhouse.cli.options import HERE, Json, Project
from rollhouse.cli.output import counted, progress_bar, say, say_json, say_verification, warn
from rollhouse.errors import InputError
from rollhouse.project.template import TEMPLATES, create_project
from rollhouse.warehouse import Warehouse


def demo(
    duration: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="By default until Ctrl-C, or 10 without a terminal.")
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The console's port. 0 takes a free one.")] = 0,
) -> None:
    """Watch a live pipeline, with nothing to set up.

    Generated orders stream from a test broker through a chain of rollups in a temporary folder, and are then paid,
    reduced, shipped or deleted. The demo prints the console's address, and at its end compares the totals with the
    producer's.

    Examples:
        rollhouse demo
        rollhouse demo --duration 30 --port 8640
    """
    from rich.live import Live
    from rich.table import Table

    from rollhouse.demo.shop import running_shop, totals

    with running_shop(port) as (shop, house, address):
        is_endless = duration is None and sys.stdout.isatty()
        say(f"The console is at {address}/" + ". Ctrl-C verifies the totals and ends." * is_endless)
        sys.stdout.flush()
        ends, said = time.monotonic() + (math.inf if is_endless else 10 if duration is None else duration), 0.0

        def stop(*_: object) -> None:
            nonlocal ends
            ends = min(ends, time.monotonic())
            signal.signal(signal.SIGINT, signal.default_int_handler)

        signal.signal(signal.SIGINT, stop)
        signal.signal(signal.SIGTERM, stop)
        with Live(auto_refresh=False) as live:
            while time.monotonic() < ends + 60:
                if is_sending := time.monotonic() < ends or not shop.orders:
                    shop.send()
                time.sleep(0.2)
                found = totals(house)
                sent = f"{shop.placed:,} orders and {shop.changes:,} changes"
                table = Table("table", "stored rows", "orders", "revenue", title=f"{sent} sent")
                for name, *numbers in found:
                    table.add_row(name, *(f"{number:,}" for number in numbers))
                live.update(table, refresh=True)
                if not live.console.is_terminal and time.monotonic() - said > 1:
                    say(f"sent {sent}; by_day has {found[-1][2]:,} orders, revenue {found[-1][3]:,}")
                    said = time.monotonic()
                agrees = {row[2:] for row in found} == {(shop.orders, shop.revenue)}
                if agrees and not is_sending:
                    break
        say()
        verification = house.verify()
    say_verification(verification)
    is_exact = agrees and verification.ok
    say(
        f"\n{'Exact' if is_exact else 'NOT exact'}: the producer sent {sent}, which leave {shop.orders:,} orders "
        f"worth {shop.revenue:,}. by_day has {found[-1][2]:,} worth {found[-1][3]:,}."
    )
    raise typer.Exit(0 if is_exact else 1)


def init(
    directory: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to put the project.")] = HERE,
    template: Annotated[str, typer.Option(metavar="NAME", help=f"One of {', '.join(TEMPLATES)}.")] = "starter",
    sample: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="A CSV, TSV, JSON or Parquet file to start from.")
    ] = None,
    table: Annotated[
        str | None, typer.Option(metavar="NAME", help="The sample's table; as the file by default.")
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="The sample's encoding, such as cp1250.")] = None,
    date_order: Annotated[str | None, typer.Option(metavar="ORDER", help="dmy or mdy, for 03/01/2026.")] = None,
    decimal_mark: Annotated[str | None, typer.Option(metavar="MARK", help="A point or a comma, for 1,234.")] = None,
    records: Annotated[str | None, typer.Option(metavar="PATH", help="The array that holds a sample's events.")] = None,
    as_json: Json = False,
) -> None:
    """Start a project from a template, or from a sample of your events.

    The templates are starter (one table and a daily rollup), analytics (page views), betting (a fan-out, a dictionary
    and retention tiers), cdc (changing rows from Debezium), shop (event-sourced) and stream (Kafka). A sample gives a
    table, a daily rollup, a dataset and a test, with comments on what was guessed. No file is overwritten.

    Examples:
        rollhouse init
        rollhouse init orders --template stream
        rollhouse init --from rides.jsonl
    """
    options = {"encoding": encoding, "date_order": date_order, "decimal_mark": decimal_mark, "records": records}
    given = {name: value for name, value in options.items() if value is not None}
    steps = [*([f"cd {shlex.quote(str(directory))}"] if directory != HERE else []), "rollhouse apply"]
    if sample is None:
        if given or table:
            raise InputError(f"--{next(iter(given), 'table').replace('_', '-')} needs a sample; name one with --from")
        files = create_project(directory, template.lower())
        result: object = {"files": files}
    elif template != "starter":
        raise InputError("give either --template or --from")
    else:
        from rollhouse.sample.start import start_project

        with progress_bar() as progress:
            result = started = start_project(directory, sample, table, given, progress)
        for warning in started.warnings:
            warn(warning)
        files, path = started.files, str(sample) if sample.is_absolute() else os.path.relpath(sample, directory)
        steps.append(
            shlex.join(["rollhouse", "load", started.table, path, *(["--encoding", encoding] if encoding else [])])
        )
    if as_json:
        return say_json(result)
    say(f"created {', '.join(files)}")
    return say(f"next: {' && '.join(steps)}")


def pull(
    database: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="The project's by default. Repeat it for several.")
    ] = None,
    project: Project = HERE,
    as_json: Json = False,
) -> None:
    """Write a server's tables and views out as a project.

    Examples:
        rollhouse pull --target prod --database shop
    """
    with Warehouse(project) as house:
        files = house.pull(database or ())
    say_json({"files": files}) if as_json else say(f"wrote {counted(len(files), 'file')}; next: rollhouse check")
