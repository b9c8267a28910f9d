"""The Typer application, and the options that commands share."""

from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Project = Annotated[Path, typer.Option("--project", "-C", envvar="ROLLHOUSE_PROJECT", help="The project folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
HERE = Path()


def _print_version(asked: bool) -> None:
    if asked:
        print(version("rollhouse"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Plain ClickHouse SQL in, exact real-time aggregates out."""
