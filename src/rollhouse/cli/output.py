"""What the commands print. Results go to standard output; progress, warnings and errors to standard error."""

import dataclasses
import json
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Number
from typing import Any

from rollhouse.errors import SchemaError
from rollhouse.reports import LoadReport, Plan, Progress, Verification

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: str) -> str:
    """Escape control characters, so that text from an event cannot drive the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str = "") -> None:
    print(plain(text))


def warn(text: str) -> None:
    print(plain(text), file=sys.stderr)


def say_json(value: Any) -> None:
    def encode(part: Any) -> Any:
        if dataclasses.is_dataclass(part):
            return vars(part)
        return part.isoformat() if hasattr(part, "isoformat") else str(part)

    print(json.dumps(value, default=encode))


def say_error(error: Exception) -> None:
    if "--json" in sys.argv:
        say_json({"error": str(error), "problems": error.problems if isinstance(error, SchemaError) else []})
    warn(str(error) if isinstance(error, SchemaError) else f"error: {error}")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size_in_words(count: int) -> str:
    power = min(max(0, count.bit_length() - 1) // 10, 4)
    return f"{count / 1024**power:.{bool(power):d}f} {['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}"


def say_table(columns: Sequence[str], rows: Sequence[Sequence[Any]], text_of: Callable[[Any], str]) -> None:
    """Print rows in aligned columns, with numbers on the right."""
    cells = [list(columns), *([plain(text_of(value)).replace("\n", "\\n") for value in row] for row in rows)]
    widths = [max(len(row[n]) for row in cells) for n in range(len(columns))]
    sides = [">" if any(isinstance(row[n], Number) for row in rows) else "<" for n in range(len(columns))]
    for row in cells:
        say("  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)).rstrip())


def say_report(name: str, report: LoadReport) -> None:
    if report.already_loaded:
        lines = [f"{name}: this content is already loaded; use --again to count it again"]
        return say("\n".join([*lines, *(f"  note: {note}" for note in report.notes)]))
    dropped = f", {counted(report.duplicates, 'duplicate')} dropped" if report.duplicates else ""
    dropped += f", {report.erased:,} dropped for an erased value" if report.erased else ""
    say(f"{name}: {counted(report.stored, 'row')} stored, {report.rejected:,} rejected{dropped}")
    for cause, count in list(report.causes.items())[:10]:
        say(f"  rejected {count:,}: {cause}\n    first at {report.examples[cause]}")
    for label, counts in (("fields ignored", report.ignored), ("values defaulted", report.defaulted)):
        if counts:
            shown = [f"{field} ({count:,})" for field, count in list(counts.items())[:20]]
            say(f"  {label}: {', '.join(shown)}{', ...' if len(counts) > len(shown) else ''}")
    for note in report.notes:
        say(f"  note: {note}")
    if report.rejected:
        say("  rejected events are kept; see `rollhouse dead-letters`")
    return None


def say_plan(found: Plan, *, sql: bool = False) -> None:
    for note in found.notes:
        warn(note)
    for step in found.steps:
        say(
            f"{step.action} {step.name}: {step.reason}" + (f" (reads {counted(step.rows, 'row')})" if step.rows else "")
        )
        for statement in step.sql if sql else ():
            say(textwrap.indent(f"{statement};", "    "))
    for loss in found.losses:
        say(f"LOSS: {loss}")


def say_verification(verification: Verification) -> None:
    def pairs(values: dict[str, str] | None) -> str:
        return "nothing" if values is None else ", ".join(f"{k}={v}" for k, v in values.items()) or "a row"

    if verification.repaired:
        say(f"rebuilt {', '.join(verification.repaired)}; the old tables are kept in rollhouse_replaced")
    for table in verification.tables:
        against = f"{counted(table.keys, 'key')} against {', '.join(table.compared_with)}"
        detail = {"exact": f", {against}", "differing": f" in {table.differing_keys:,} of {against}"}
        say(f"{table.table}: {table.status}{detail.get(table.status, '')}")
        for sample in table.samples if table.status == "differing" else ():
            say(f"  at {pairs(sample.key)}: expected {pairs(sample.expected)}; stored {pairs(sample.stored)}")
        for note in table.notes:
            say(f"  {note}")
    if not verification.tables:
        say("no view feeds a table, so there is nothing to verify")


@contextmanager
def progress_bar() -> Iterator[Progress]:
    from rich import console, progress

    columns = [
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
    ]
    terminal = console.Console(stderr=True)
    with progress.Progress(
        *columns,
        console=terminal,
        transient=True,
        disable=not terminal.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task("", total=None, visible=False)
        yield lambda name, done, size: bar.update(
            task, description=plain(name), completed=done, total=size, visible=True
        )
