"""Commands that start a project and deploy its schema."""

from pathlib import Path
from typing import Annotated

import typer

from rollhouse.cli.app import HERE, Json, Project, app
from rollhouse.cli.output import counted, say, say_json, warn
from rollhouse.project.template import create_project
from rollhouse.warehouse import Warehouse


@app.command()
def init(directory: Annotated[Path, typer.Argument(help="Where to put it.")] = HERE, as_json: Json = False) -> None:
    """Start a project, with a small schema and sample rows."""
    files = create_project(directory, "starter")
    if as_json:
        return say_json({"files": files})
    say(f"created {', '.join(files)}")
    return say(f"next: {f'cd {directory} && ' if directory != HERE else ''}rollhouse apply")


@app.command()
def apply(
    project: Project = HERE, yes: Annotated[bool, typer.Option("--yes", "-y")] = False, as_json: Json = False
) -> None:
    """Make the warehouse match the schema files."""
    with Warehouse(project) as house:
        plan = house.apply()
    for note in plan.notes:
        warn(note)
    if as_json:
        return say_json(plan)
    for step in plan.steps:
        say(f"{step.action} {step.name}")
    return say(f"applied {counted(len(plan.steps), 'step')}")
