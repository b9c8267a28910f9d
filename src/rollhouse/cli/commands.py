"""The list of commands. To add one, write its function in the file of its job, and name it in `_JOBS`."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from rollhouse.cli import backup, check, corrections, dead_letters, deploy, ingest, operate, query, start
from rollhouse.cli.help import Command, Group

_dead_letters = typer.Typer(name="dead-letters", cls=Group, callback=dead_letters.summary, invoke_without_command=True)
_dead_letters.command("list", cls=Command)(dead_letters.show)
_dead_letters.command(cls=Command)(dead_letters.export)
_dead_letters.command(cls=Command)(dead_letters.retry)
_dead_letters.command(cls=Command)(dead_letters.purge)

_JOBS: dict[str, list[Callable[..., None] | typer.Typer]] = {
    "Start a project": [start.demo, start.init, start.pull],
    "Check it": [check.check, check.test, check.graph],
    "Deploy it": [deploy.plan, deploy.apply],
    "Take in events": [ingest.load, ingest.run, ingest.token],
    "Ask questions": [query.query, query.sql, query.suggest],
    "Keep it safe": [backup.backup, backup.restore],
    "Keep it right": [
        operate.status,
        operate.verify,
        operate.pause,
        operate.resume,
        operate.replay,
        corrections.erase,
        _dead_letters,
    ],
}
"""The headings of `--help`, in the order of use. Typer lists a command that has subcommands after all others."""


def _print_version(asked: bool) -> None:
    if asked:
        print(version("rollhouse"))
        raise typer.Exit


def _rollhouse(
    context: typer.Context,
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Plain ClickHouse SQL in, exact real-time aggregates out.

    A command exits with 0 if all is well, 1 if it found problems, and 2 if it could not run.

    Examples:
        rollhouse demo
        rollhouse init
        rollhouse query --help
    """
    if not context.invoked_subcommand:
        print(context.get_help())
        raise typer.Exit(2)


app = typer.Typer(
    cls=Group, callback=_rollhouse, invoke_without_command=True, add_completion=False, pretty_exceptions_enable=False
)
for _job, _commands in _JOBS.items():
    for _command in _commands:
        if isinstance(_command, typer.Typer):
            app.add_typer(_command, rich_help_panel=_job)
        else:
            app.command(cls=Command, rich_help_panel=_job)(_command)
