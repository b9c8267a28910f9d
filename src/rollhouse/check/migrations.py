"""Rules about what the files ask for and do not get: statements that are not run, and objects that are left out."""

from collections import Counter
from collections.abc import Iterable, Iterator

from rollhouse.check.rule import ERROR, WARNING, Fault
from rollhouse.model.pipeline import declared_name
from rollhouse.project import placeholders
from rollhouse.project.schema import Schema
from rollhouse.project.sql_files import Place
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name
from rollhouse.sql.statement import Statement

PlacedFaults = Iterator[tuple[Place, str, Fault]]
"""Each fault with its statement, and the name of its object."""


def data_not_moved(schema: Schema) -> PlacedFaults:
    """Find INSERT, DELETE, UPDATE, TRUNCATE and other statements that move rows, which are never run. They give one
    finding, at the last.
    """
    found = [(place, f"{each.verb} {each.table.short('default')}") for place, each in schema.migrations.moved_data]
    yield from _passed_over(found, "data-not-moved", "statements that move data are never run")


def statement_not_run(schema: Schema) -> PlacedFaults:
    """Find GRANT, CREATE USER, row policies, and changes to tables that no file creates, which are never run. They give
    one finding, at the last.
    """
    found = [(place, each.verb) for place, each in schema.migrations.administering]
    yield from _passed_over(found, "statement-not-run", "these statements are never run")


def orphaned_view(schema: Schema) -> PlacedFaults:
    """Find a view or a dictionary whose table a migration dropped or renamed. It is left out. It is an error if its
    source was renamed, or if inserts would fail.
    """
    causes: dict[tuple[Place, Name, Name | None], list[Statement]] = {}
    for statement, needed, removal in schema.orphans:
        causes.setdefault((removal.place, needed, removal.new_name), []).append(statement)
    for (place, needed, new), statements in causes.items():
        names = ", ".join(declared_name(each.name).table for each in statements)
        sources = [each.select(lambda _: {}).source for each in statements if each.kind is Kind.VIEW]
        would_fail = any(source in schema.pipeline.tables for source in sources)
        fate = f"renamed to {new.short(needed.database)}" if new else "gone"
        effect = "would make inserts fail" if would_fail else "can do nothing"
        message = f"{needed.table} is {fate}, but is still named by {names}, which {effect} and will not be deployed"
        fix = f"drop {names}" + (f", and write it again for {new.table}" if new else "")
        yield place, str(needed), Fault(ERROR if would_fail or (new and sources) else WARNING, message, fix)


def unfilled_placeholder(schema: Schema) -> PlacedFaults:
    """Find `${NAME}`, `$NAME` or `{{ name }}` in a string or a quoted name, where it would be deployed as it is."""
    for text, place in schema.migrations.quoted_placeholders.items():
        yield (
            place,
            "",
            Fault(WARNING, f"{text} looks like a placeholder, and has no value", placeholders.setting_for(text)),
        )


def not_checked(schema: Schema) -> PlacedFaults:
    """Find an object whose columns only another system knows. `check` connects to none; `apply` checks the object."""
    for name, (system, gone) in schema.unchecked.items():
        others = sorted({declared_name(each).table for each in gone} - {declared_name(name).table})
        message = f"{declared_name(name).table} is not checked, since that would ask {system}"
        fix = "declare a table with that engine and its columns, and read that"
        yield (
            schema.places[name],
            str(declared_name(name)),
            Fault(WARNING, message + f"; nor is {', '.join(others)}" * bool(others), fix),
        )


def _passed_over(found: Iterable[tuple[Place, str]], rule: str, words: str) -> PlacedFaults:
    if told := [(place, text) for place, text in found if rule not in place.silenced]:
        listed = (text + f" ({count} times)" * (count > 1) for text, count in Counter(t for _, t in told).items())
        yield (
            told[-1][0],
            "",
            Fault(
                WARNING,
                f"{words}: {'; '.join(listed)}",
                "`apply` fills and rebuilds tables by itself; run anything else that is needed with `rollhouse sql`",
            ),
        )
