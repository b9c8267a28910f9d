"""DDL that runs to its end before the next batch, however often the process dies in between."""

from collections.abc import Sequence
from typing import NamedTuple

from rollhouse.engine import Engine
from rollhouse.errors import EngineError, WarehouseError
from rollhouse.ingest.journal import Journal, Mark
from rollhouse.sql.text import Name, literal

_KIND = "script"


class Ddl(NamedTuple):
    subject: Name
    """An object whose definition or identity `sql` changes, unless running `sql` twice does no harm."""
    sql: str


def script_marks(script: Sequence[Ddl]) -> list[Mark]:
    """Committing these decides that `script` will run."""
    return [Mark(_KIND, "statements", [[*each.subject, each.sql] for each in script]), Mark(_KIND, "at", None)]


def finish_script(engine: Engine, journal: Journal) -> None:
    """Its subject tells whether an interrupted statement took effect."""
    statements = journal.get(_KIND, "statements")
    if statements is None:
        return
    first, before = journal.get(_KIND, "at", (0, None))
    for position, (database, table, sql) in enumerate(statements[first:], first):
        state = engine.value(
            "SELECT hex(sipHash128(arrayDistinct(groupArray((uuid, create_table_query))))) FROM system.tables "
            f"WHERE database = {literal(database)} AND name = {literal(table)}"
        )
        if position > first or before in (None, state):
            journal.commit([Mark(_KIND, "at", [position, state])])
            try:
                engine.execute(sql)
            except EngineError as error:
                raise WarehouseError(
                    f"a change is stuck at {database}.{table}, and intake waits for it; it goes on by itself "
                    f"once the cause is removed, which `rollhouse sql` can do: {error}"
                ) from error
    journal.commit([Mark(_KIND, "statements", None), Mark(_KIND, "at", None)])
