"""The commands that examine the project's files and touch no stored data: `check`, `test` and `graph`."""

import sys
import textwrap
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from rollhouse.cli import annotations
from rollhouse.cli.options import HERE, Json, Project
from rollhouse.cli.output import counted, progress_bar, say, say_json, warn
from rollhouse.reports import Finding, Trace
from rollhouse.warehouse import Warehouse, check_files, from_here


class Form(StrEnum):
    TEXT = "text"
    SARIF = "sarif"
    GITHUB = "github"


def check(
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="PATH", help="Files or folders of SQL. The project's by default.")
    ] = None,
    prove: Annotated[bool, typer.Option("--prove", help="Also search for rows that give a wrong result.")] = False,
    accept: Annotated[bool, typer.Option("--accept", help="Record the findings, so that only new ones fail.")] = False,
    format: Annotated[
        Form, typer.Option("--format", "-f", metavar="FORMAT", case_sensitive=False, help="text, sarif or github.")
    ] = Form.TEXT,
    project: Project = HERE,
    as_json: Json = False,
) -> None:
    """Find SQL that ClickHouse accepts but that gives wrong numbers.

    It needs neither your data nor a broker, and with PATH no project. It exits with 1 if it finds an error that has
    not been accepted.

    Examples:
        rollhouse check
        rollhouse check db/migrations --format github
        rollhouse check --prove
    """
    with progress_bar() as progress:
        if paths:
            every = check_files(
                *paths, project=project, prove=prove, accept=accept, with_accepted=True, progress=progress
            )
        else:
            with Warehouse(project) as house:
                every = house.check(prove=prove, accept=accept, with_accepted=True, progress=progress)
    findings = [each for each in every if not each.accepted]
    errors, accepted = sum(each.severity == "error" for each in findings), len(every) - len(findings)
    from_cwd = findings if paths else [replace(each, file=from_here(project / each.file)) for each in findings]
    summary = f"{counted(errors, 'error')}, {counted(len(findings) - errors, 'warning')}"
    summary += f", {accepted:,} accepted" * bool(accepted or accept)
    if as_json:
        say_json({"findings": findings, "accepted": accepted})
    elif format is Form.SARIF:
        say_json(annotations.sarif(from_cwd))
        warn(summary)
    else:
        say(
            "\n".join(
                [
                    *(map(annotations.workflow_command, from_cwd) if format is Form.GITHUB else map(_line, findings)),
                    summary,
                ]
            )
        )
    raise typer.Exit(1 if errors else 0)


def _line(finding: Finding) -> str:
    message = finding.message.replace("\n", "\n    ") + (f"\n    fix: {finding.fix}" if finding.fix else "")
    return f"{finding.file}:{finding.line}: {finding.severity} [{finding.rule}]: {message}"


def test(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="NAME", help="Files in tests/, without .toml. All by default.")
    ] = None,
    update: Annotated[bool, typer.Option("--update", help="Write the rows that the query gives as expected.")] = False,
    project: Project = HERE,
    as_json: Json = False,
) -> None:
    """Run the cases in tests/ in a scratch warehouse.

    Each case inserts rows, runs a query and compares the result with the rows that it expects.

    Examples:
        rollhouse test
        rollhouse test daily_sales --update
    """
    with Warehouse(project) as house:
        results = house.test(names or (), update=update)
    failed = sum(each.failure is not None for each in results)
    if as_json:
        say_json({"tests": results})
    else:
        for each in results:
            say(f"{'FAILED' if each.failure else 'updated' if each.updated else 'ok'} {each.name}")
            if each.failure:
                say(textwrap.indent(each.failure, "    "))
        say(f"{counted(len(results), 'test')}, {failed} failed")
    raise typer.Exit(1 if failed else 0)


def graph(
    format: Annotated[str, typer.Option("--format", "-f", help="tree, mermaid or dot.")] = "tree",
    trace: Annotated[
        str | None, typer.Option(metavar="EVENT", help="An event as JSON, a file with one, or - for standard input.")
    ] = None,
    table: Annotated[str | None, typer.Option(help="The event's table, if its fields do not tell.")] = None,
    project: Project = HERE,
    as_json: Json = False,
) -> None:
    """Draw the pipeline, or trace one event through its views.

    Examples:
        rollhouse graph --format mermaid
        rollhouse graph --trace '{"event_time": "2026-03-01", "revenue": 5}'
    """
    with Warehouse(project) as house:
        if trace is None:
            text = house.graph(format="json" if as_json else format)
            return say(text)
        is_json = trace.lstrip().startswith(("{", "["))
        event = trace if is_json else sys.stdin.buffer.read() if trace == "-" else Path(trace).read_bytes()
        found = house.trace(event, table=table)
    say_json(found) if as_json else _say_trace(found)
    raise typer.Exit(1 if found.rejected else 0)


def _say_trace(found: Trace) -> None:
    def pairs(row: dict[str, str | None]) -> str:
        return ", ".join(f"{name} = {'NULL' if value is None else value}" for name, value in row.items())

    if found.rejected:
        return say(f"{found.source}: a dead letter: {found.rejected}")
    say("\n".join([found.source, *(f"  {pairs(row)}" for row in found.rows)]))
    if found.ignored:
        say(f"  no column takes {', '.join(found.ignored)}")
    for step in found.steps:
        say(f"{step.source} -> {step.destination}" + f", by {step.view}" * (step.view != step.destination))
        say("\n".join(f"  {line}" for line in ([step.dropped] if step.dropped else map(pairs, step.rows))))
    return None
