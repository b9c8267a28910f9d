"""From the warehouse to the files, for changes that need no stored row to be rewritten."""

from rollhouse.errors import ChangeRefusedError
from rollhouse.ingest.journal import Mark
from rollhouse.ingest.writer import Writer
from rollhouse.project.pipeline import creation_order
from rollhouse.project.schema import Schema
from rollhouse.reports import Plan, Step
from rollhouse.sql.text import Name, quote


def plan(writer: Writer, schema: Schema) -> Plan:
    live, wanted = writer.pipeline, schema.pipeline

    def has_rows(name: Name) -> bool:
        stored = [table for table in live.below([name]) if table in live.tables and live.tables[table].has_parts]
        return any(writer.engine.value(f"SELECT count() FROM {table.sql}") for table in stored)

    steps = []
    for name in creation_order(wanted.definitions):
        definition, place = wanted.definitions[name], schema.places[name]
        if name in live.definitions:
            if live.definitions[name].sql != definition.sql:
                raise ChangeRefusedError(str(place.problem(f"{name} exists with another definition")))
            continue
        if name in wanted.views and has_rows(wanted.views[name].source):
            raise ChangeRefusedError(str(place.problem(f"{name} would miss the rows that are already stored")))
        sql = (f"CREATE DATABASE IF NOT EXISTS {quote(name.database)}", definition.sql)
        steps.append(Step(action="create", name=name.short(writer.settings.database), reason="new", sql=sql))
    notes = (f"{source.table}: {note}" for source in schema.sources.values() for note in source.notes)
    return Plan(steps=tuple(steps), notes=tuple(notes))


def apply(writer: Writer, schema: Schema) -> Plan:
    with writer.fence(changes_schema=True):
        found = plan(writer, schema)
        writer.journal.commit(Mark("object", str(name), True) for name in schema.pipeline.definitions)
        for step in found.steps:
            for sql in step.sql:
                writer.engine.execute(sql)
    return found
