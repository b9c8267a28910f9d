"""What a client can see: the project's objects, and the system tables with only the rows that are about those."""

from collections.abc import Mapping
from functools import cached_property

from rollhouse.errors import EngineError
from rollhouse.query.client_sql import settings
from rollhouse.query.client_sql.shapes import Shapes
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.statement import Statement

_SCHEMA = "information_schema"
_OBJECT_COLUMNS = {
    Name("system", "tables"): ("database", "name"),
    Name("system", "dictionaries"): ("database", "name"),
    Name("system", "databases"): ("name",),
    Name(_SCHEMA, "schemata"): ("schema_name",),
    Name(_SCHEMA, "referential_constraints"): ("constraint_schema", "table_name"),
    **{Name("system", each): ("database", "table") for each in ("columns", "parts", "data_skipping_indices")},
    **{
        Name(_SCHEMA, each): ("table_schema", "table_name")
        for each in ("tables", "columns", "views", "key_column_usage", "statistics")
    },
}
"""The tables that describe objects, each with the columns that name the object of a row."""
_ABOUT_THE_MACHINE = "(^|_)paths?$|depend|^(definer|storage_policy|disk_name|origin|source|last_exception)$"
"""A pattern for those of their columns that are left out."""
_ABOUT_THE_LANGUAGE = frozenset(
    {Name("system", each) for each in ("one", "numbers", "numbers_mt", "zeros", "time_zones", "keywords", "formats")}
    | {Name("system", each) for each in ("data_type_families", "table_engines", "collations", "table_functions")}
    | {Name("system", "aggregate_function_combinators")}
    | {Name(_SCHEMA, each) for each in ("engines", "collations", "character_sets")}
)
SETTINGS = Name("system", "settings")
_BARRIER = f"LIMIT {1 << 40} SETTINGS asterisk_include_alias_columns = 1"
"""The client's conditions cannot move past a LIMIT. Applied to the hidden rows, they could quote one in an error."""


class Catalog:
    def __init__(self, objects: Mapping[Name, Statement]) -> None:
        self.objects = objects
        self.shapes = Shapes()

    @cached_property
    def databases(self) -> set[str]:
        return {name.database for name in self.objects}

    def check_database(self, database: str) -> None:
        if database not in self.databases and database.lower() not in ("system", _SCHEMA):
            raise EngineError(f"the project has no database {database[:100]}", "UNKNOWN_DATABASE")

    def stand_in(self, name: Name) -> str | None:
        """Return the query that takes the place of a table, or None if it is read as it is. Raises if it is hidden."""
        known = Name(_SCHEMA, name.table.lower()) if name.database.lower() == _SCHEMA else name
        if name in self.objects or known in _ABOUT_THE_LANGUAGE:
            return None
        if columns := _OBJECT_COLUMNS.get(known):
            # A condition on the database alone keeps the engine from opening remote ones.
            where = f"has({literal(['', *sorted(self.databases)])}, {columns[0]})"
            if columns[1:]:
                where += f" AND has({literal([('', ''), *map(tuple, sorted(self.objects))])}, ({', '.join(columns)}))"
            where += f" AND {columns[0]} != ''"
            return f"SELECT * EXCEPT {literal(_ABOUT_THE_MACHINE)} FROM {known.sql} WHERE {where} {_BARRIER}"
        if name == Name("system", "functions"):
            return f"SELECT * FROM {name.sql} WHERE origin = 'System' {_BARRIER}"
        if name == SETTINGS:
            is_accepted = f"match(name, {literal(settings.ACCEPTED)})"
            shown = f"if({is_accepted} OR type NOT IN ('String', 'URI', 'Map'), value, '') AS value"
            return f"SELECT * REPLACE ({shown}, if({is_accepted}, readonly, 1) AS readonly) FROM {name.sql} {_BARRIER}"
        raise unknown_table(name)


def unknown_table(name: Name) -> EngineError:
    """The error is the same whether or not such a table exists outside the project."""
    return EngineError(f"the project has no table {str(name)[:200]}", "UNKNOWN_TABLE")
