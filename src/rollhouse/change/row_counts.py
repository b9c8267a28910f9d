"""Proving that a TTL has not taken a row yet: the table has as many rows as it was ever given.

The journal counts the events of each source. It also has, for each table, the rows that `sql` has added or removed.
"""

from rollhouse.change.outsiders import outside_writers
from rollhouse.ingest.journal import Mark
from rollhouse.ingest.writer import Writer
from rollhouse.model.pipeline import Pipeline, Table
from rollhouse.sql.text import literal

_MARGIN = 600
"""Seconds for which the proof holds: a table with a row that expires sooner has none."""


def has_every_row(writer: Writer, pipeline: Pipeline, table: Table) -> bool:
    """The caller holds the fence."""
    by_hand: int = writer.journal.get("rows by hand", str(table.name), 0)
    return _surplus(writer, pipeline, table) == by_hand


def recounted(writer: Writer, pipeline: Pipeline, table: Table) -> list[Mark]:
    """For a table that had every row before a statement, these say that it has after it, unless one may be gone."""
    surplus = _surplus(writer, pipeline, table)
    return [] if surplus is None else [Mark("rows by hand", str(table.name), surplus or None)]


def _surplus(writer: Writer, pipeline: Pipeline, table: Table) -> int | None:
    """Its rows, less the events of its source. None if a count would prove nothing."""
    views = pipeline.views_into(table.name)
    source = views[0].source if len(views) == 1 and views[0].select.copies_rows else table.name
    if not table.keeps_every_row or pipeline.views_into(source) or pipeline.sharded or outside_writers(writer):
        return None
    home = pipeline.home(table.name)
    # The parts that a merge has replaced are listed for some minutes, so a row that has just expired is seen too.
    rows, is_due = writer.engine.rows(
        f"SELECT (SELECT count() FROM {table.name.sql}), max(arrayExists(at -> at BETWEEN 1 AND now() + {_MARGIN}, "
        "arrayConcat([delete_ttl_info_min], rows_where_ttl_info.min, group_by_ttl_info.min))) "
        f"FROM system.parts WHERE (database, table) = {literal(tuple(home))}"
    )[0]
    return None if is_due else int(rows - writer.journal.get("activity", str(source), {}).get("stored", 0))
