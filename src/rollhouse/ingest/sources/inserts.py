"""The INSERTs of ClickHouse's clients. They are committed as other requests over HTTP are."""

from rollhouse.errors import EngineError
from rollhouse.ingest.formats import registry as formats
from rollhouse.ingest.formats.base import Chunk, Inserted
from rollhouse.ingest.writer import Writer
from rollhouse.model.pipeline import Table
from rollhouse.sql.allowlist import Allowlist
from rollhouse.sql.columns import Column
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.insert import Insert


def split(
    writer: Writer,
    engine: LocalEngine,
    allowlist: Allowlist,
    table: Table,
    insert: Insert,
    most_bytes: int,
) -> list[Chunk]:
    """Cut the data into messages. Raise InputError or EngineError if it cannot be read as a whole."""
    format, columns = formats.of_insert(insert.format), _columns(table, insert.columns)
    matcher = writer.matcher(table.name, insert.columns)
    inserted = Inserted(
        insert.data,
        insert.format.lower(),
        columns,
        insert.columns,
        insert.settings,
        insert.parameters,
        matcher,
        engine,
        allowlist,
        most_bytes,
    )
    chunks, size = [], 0
    for chunk in format.split_insert(inserted) if insert.data else ():
        chunks.append(chunk)
        if (size := size + (0 if format.is_text else sum(map(len, chunk.messages)))) > most_bytes:
            raise inserted.too_large
    return [chunk for chunk in chunks if chunk.messages]


def _columns(table: Table, listed: tuple[str, ...]) -> list[Column]:
    """Without a list, a row has no value for an EPHEMERAL column."""
    known = {column.name: column for column in table.insertable}
    if unknown := [name for name in listed if name not in known]:
        raise EngineError(f"{table.name} has no column {unknown[0][:100]} that takes values", "NO_SUCH_COLUMN_IN_TABLE")
    if len(set(listed)) < len(listed):
        raise EngineError("the INSERT lists a column twice", "DUPLICATE_COLUMN")
    return [known[name] for name in listed] or [column for column in table.insertable if column.stored]
