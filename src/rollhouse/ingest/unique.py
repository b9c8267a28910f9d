"""Finding the duplicates in a batch for a source with `unique`."""

from rollhouse.errors import WarehouseError
from rollhouse.ingest.convert.rows import Rows
from rollhouse.model.pipeline import Pipeline, Table, View
from rollhouse.project.unique import seen_view
from rollhouse.sql.engine import Engine
from rollhouse.sql.quoting import Name, literal


def repeated(engine: Engine, pipeline: Pipeline, table: Name, rows: Rows) -> set[int]:
    """Return the good rows whose key has been seen, in this batch or before it. The caller holds the fence."""
    view = seen_view(pipeline, table)
    if view is None or view.destination not in pipeline.tables:
        raise WarehouseError(f"{table} has `unique`, and the table of its keys is missing; run `rollhouse apply`")
    return repeated_in(engine, view, pipeline.tables[view.destination], rows)


def repeated_in(engine: Engine, view: View, keys_table: Table, rows: Rows) -> set[int]:
    """Do what `repeated` does for any table of the keys that `view` makes."""
    keyed = f"({rows.evaluate(view.select.outputs['__key'].sql)})"
    if rows.bad:
        keyed = f"(SELECT * FROM {keyed} WHERE __row NOT IN (SELECT arrayJoin({literal(sorted(rows.bad))})))"
    unexpired = "".join(f" AND {each.at.sql} > now()" for each in keys_table.ttl_rules)
    keys = _keys_for(engine, engine.local, f"SELECT __value AS __key FROM {keyed}")
    seen = _keys_for(
        engine.local, engine, f"SELECT __key FROM {keys_table.name.sql} WHERE __key IN ({keys}){unexpired}"
    )
    found = engine.local.value(
        f"SELECT groupArrayArray(arraySlice(arraySort(__rows), if(__value IN ({seen}), 1, 2))) "
        f"FROM (SELECT __value, groupArray(__row) AS __rows FROM {keyed} GROUP BY __value)"
    )
    return set(found)


def _keys_for(reader: Engine, holder: Engine, query: str) -> str:
    """Return a query that gives `reader` the values of `__key` which `query` gives on `holder`."""
    if reader is holder:
        return query
    keys = holder.value(f"SELECT groupUniqArray(toString(__key)) FROM ({query})")
    return f"SELECT toUInt128(arrayJoin(CAST({literal(keys)}, 'Array(String)')))"
