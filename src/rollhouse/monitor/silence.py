"""Find out since when a source has had no event. All of it is stored, so a restart does not begin the wait again."""

from rollhouse.model.fronts import table_for_inserts
from rollhouse.project.settings import Settings
from rollhouse.sql.quoting import Name, literal
from rollhouse.state.values import Activity
from rollhouse.targets.target import Target


def silent_since(target: Target, settings: Settings, table: Name, *, is_fed: bool) -> float | None:
    """Return the time of the last event for `table`, or if it has had none, the time of its creation.

    The rows that a view or another client inserts leave no commit. For those, the newest part has to do.
    """
    last = target.journal.activity.get(table_for_inserts(target.pipeline, table), Activity()).last_commit
    if is_fed or table in target.written_by_others(settings):
        last = max(last, _newest_part(target, table))
    return last or _created(target, table)


def _newest_part(target: Target, table: Name) -> int:
    """Return when a part was last written in `table`, or if it stores nothing, in a table below it."""
    tables = target.pipeline.tables
    stored = [name for name in target.pipeline.below([table]) if name in tables and tables[name].has_parts]
    names = [tuple(target.parts_table(name)) for name in ([table] if table in stored else stored)]
    query = (
        f"SELECT toInt64(max(modification_time)) FROM {target.system_parts()} "
        f"WHERE active AND has({literal(names)}, (database, table))"
    )
    return int(target.engine.value(query)) if names else 0


def _created(target: Target, table: Name) -> int | None:
    found = target.engine.rows(
        "SELECT toInt64(metadata_modification_time) FROM system.tables "
        f"WHERE database = {literal(table.database)} AND name = {literal(table.table)}"
    )
    return int(found[0][0]) if found else None
