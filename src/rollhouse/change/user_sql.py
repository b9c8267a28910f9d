"""Running a user's own statements."""

from collections.abc import Mapping

from rollhouse.change import by_hand, plan
from rollhouse.ingest import dictionaries
from rollhouse.ingest.writer import Writer
from rollhouse.sql.text import quote


def run(writer: Writer, query: str, format: str, settings: Mapping[str, object]) -> bytes:
    database = writer.settings.database
    is_reading = writer.engine.local.is_read_only(query)
    if database != "default" and not writer.engine.value(f"EXISTS DATABASE {quote(database)}"):
        if is_reading:
            database = "default"
        else:
            writer.engine.execute(f"CREATE DATABASE IF NOT EXISTS {quote(database)}")
    if is_reading:
        return writer.engine.output_for_user(query, format, database, settings)
    with writer.fence(changes_schema=True, to_repair=True):
        by_hand.take_note(writer, query)
        output = writer.engine.output_for_user(query, format, database, settings)
        own = plan.managed(writer) if writer.engine.is_server else set(writer.pipeline.dictionaries)
        dictionaries.reload(writer.engine, set(dictionaries.loaded(writer.engine)) & own)
    return output
