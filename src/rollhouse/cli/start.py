"""The commands that start a project: `demo`, `init` and `pull`."""

import math
import signal
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from rollhouse.cli.options import HERE, Json, Project
from rollhouse.cli.output import counted, say, say_json, say_verification
from rollhouse.project.template import TEMPLATES, create_project
from rollhouse.warehouse import Warehouse


def demo(
    duration: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="By default until Ctrl-C, or 10 without a terminal.")
    ] = None,
) -> None:
    """Watch a live pipeline, with nothing to set up.

    Generated orders stream from a test broker through a chain of rollups in a temporary folder. The demo prints the
    console's address, and at its end compares the totals with the producer's.

    Examples:
        rollhouse demo
        rollhouse demo --duration 30
    """
    from rich.live import Live
    from rich.table import Table

    from rollhouse.demo.shop import running_shop, totals

    with running_shop() as (shop, house, address):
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
                table = Table("table", "stored rows", "orders", "revenue", title=f"{shop.orders:,} orders sent")
                for name, *numbers in found:
                    table.add_row(name, *(f"{number:,}" for number in numbers))
                live.update(table, refresh=True)
                if not live.console.is_terminal and time.monotonic() - said > 1:
                    say(f"sent {shop.orders:>7,}   by_day has {found[-1][2]:>7,} orders, revenue {found[-1][3]:,}")
                    said = time.monotonic()
                broken = sum(group.count for group in house.dead_letter_groups())
                agrees = {row[2:] for row in found} == {(shop.orders, shop.revenue)} and broken == shop.broken
                if agrees and not is_sending:
                    break
        say()
        verification = house.verify()
    say_verification(verification)
    is_exact = agrees and verification.ok
    say(
        f"\n{'Exact' if is_exact else 'NOT exact'}: the producer sent {shop.orders:,} orders worth {shop.revenue:,}, "
        f"and by_day has {found[-1][2]:,} worth {found[-1][3]:,}. "
        f"Of {shop.broken} broken events, {broken} are dead letters."
    )
    raise typer.Exit(0 if is_exact else 1)


def init(
    directory: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to put the project.")] = HERE,
    template: Annotated[str, typer.Option(metavar="NAME", help=f"One of {', '.join(TEMPLATES)}.")] = "starter",
    as_json: Json = False,
) -> None:
    """Start a project from a template.

    The templates are starter (one table and a daily rollup), analytics (page views), betting (a fan-out, a dictionary
    and retention tiers), cdc (changing rows from Debezium), shop (event-sourced) and stream (Kafka). No file is
    overwritten.

    Examples:
        rollhouse init
        rollhouse init orders --template stream
    """
    files = create_project(directory, template.lower())
    if as_json:
        return say_json({"files": files})
    say(f"created {', '.join(files)}")
    return say(f"next: {f'cd {directory} && ' if directory != HERE else ''}rollhouse apply")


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
