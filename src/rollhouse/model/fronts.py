"""Tables that store nothing, and stand in front of another: Buffer, and Distributed on the embedded engine."""

from rollhouse.model.pipeline import Pipeline
from rollhouse.sql.quoting import Name


def table_for_inserts(pipeline: Pipeline, name: Name) -> Name:
    """Return the table behind `name`, or else `name`. A front that a view reads stays, or the view would miss rows."""
    for _ in pipeline.tables:
        behind = pipeline.tables[name].definition.table_behind if name in pipeline.tables else None
        if behind is None or behind not in pipeline.tables or pipeline.views_from(name):
            break
        name = behind
    return name
