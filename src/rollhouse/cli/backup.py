"""The commands that keep a warehouse safe, or move it: `backup` and `restore`."""

from typing import Annotated

import typer

from rollhouse.cli.options import HERE, Json, Project
from rollhouse.cli.output import counted, progress_bar, say, say_json, size_in_words
from rollhouse.reports import BackupReport
from rollhouse.warehouse import Warehouse

_PLACE = "A folder, or s3://bucket/prefix."


def backup(
    destination: Annotated[str, typer.Argument(metavar="DEST", help=_PLACE)],
    project: Project = HERE,
    as_json: Json = False,
) -> None:
    """Copy one moment of the warehouse, while events flow.

    It replaces the earlier backup in that place, and copies only what is new.

    Examples:
        rollhouse backup /mnt/backups/shop
        rollhouse backup s3://backups/shop --target prod
    """
    with Warehouse(project) as house, progress_bar() as progress:
        done = house.backup(destination, progress=progress)
    sizes = f"copied {size_in_words(done.copied_bytes)} of {size_in_words(done.bytes)}"
    say_json(done) if as_json else _say("backed up", done, f"; {sizes}")


def restore(
    source: Annotated[str, typer.Argument(metavar="SRC", help=_PLACE)], project: Project = HERE, as_json: Json = False
) -> None:
    """Fill an empty warehouse from a backup.

    Sources go on from the backup's moment. With --target, it moves an embedded warehouse to a server.

    Examples:
        rollhouse restore /mnt/backups/shop
        rollhouse restore s3://backups/shop --target prod
    """
    with Warehouse(project) as house, progress_bar() as progress:
        done = house.restore(source, progress=progress)
    say_json(done) if as_json else _say("restored", done)


def _say(verb: str, done: BackupReport, more: str = "") -> None:
    contents = f"{counted(done.rows, 'row')} in {counted(done.tables, 'table')}"
    say(f"{verb} {contents}, as of {done.moment:%Y-%m-%d %H:%M:%S}Z{more}")
    for note in done.notes:
        say(f"  note: {note}")
