"""Read a few rows of a table for the console, and hide every column that could give a masked value away."""

import re
from collections.abc import Set

from rollhouse.model.pipeline import Pipeline
from rollhouse.sql.expr import Expr, Opaque, columns_of, subexpressions
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name, quote
from rollhouse.sql.select import Feature
from rollhouse.targets.target import Target

TableColumn = tuple[Name, str]
Columns = set[TableColumn]
_ROWS = 20
_SETTINGS = "max_execution_time = 10, output_format_decimal_trailing_zeros = 1"


def with_related_columns(pipeline: Pipeline, masked: Columns) -> Columns:
    """Return the masked columns, those that they are computed from, and all that is computed from either."""
    found = set(masked)
    dependencies = _column_dependencies(pipeline) if found else []
    for pairs in ([(destination, part) for part, destination in dependencies], dependencies):
        while more := {after for before, after in pairs if before in found} - found:
            found |= more
    return found


def sample(target: Target, table: Name, masked: Columns) -> tuple[list[str], list[list[str | None]]]:
    """Return the names of the columns, and some rows as text. An aggregate's state is shown as its value."""
    columns = [column for column in target.pipeline.definitions[table].columns if column.kind != "EPHEMERAL"]

    def shown(name: str, type: str) -> str:
        value = f"finalizeAggregation({quote(name)})" if type == "AggregateFunction" else quote(name)
        return "'****'" if (table, name) in masked else f"leftUTF8(toString({value}), 500)"

    values = ", ".join(shown(column.name, column.type.name) for column in columns)
    is_null = table in target.pipeline.tables and target.pipeline.tables[table].is_null
    query = f"SELECT {values} FROM {table.sql} LIMIT {_ROWS} SETTINGS {_SETTINGS}"
    return [column.name for column in columns], [] if is_null or not columns else target.engine.rows(query)


def _column_dependencies(pipeline: Pipeline) -> list[tuple[TableColumn, TableColumn]]:
    """Return pairs of a column and one that may be computed from it. A dictionary counts as one column, `*`.

    An output whose inputs are not known, as with a join, is taken to depend on every column that its statement names.
    """
    dependencies = []
    for name, each in pipeline.definitions.items():
        destination, words = each.destination or name, set(re.findall(r"\w+|\*", each.sql))
        for column in each.columns:
            dependencies += [
                ((name, part), (name, column.name)) for part in (columns_of(column.default) if column.default else ())
            ]
        opaque = each.column_names if each.kind is not Kind.DICTIONARY else ["*"]
        if each.kind in (Kind.VIEW, Kind.PLAIN_VIEW, Kind.REFRESHABLE):
            select = each.select(pipeline.starred)
            own = pipeline.starred(select.source) if select.source else {}
            if source := select.source:
                for output, expr in select.outputs.items():
                    dependencies += [
                        ((source, part.partition(".")[0]), (destination, output)) for part in columns_of(expr)
                    ]
            if Feature.UNION not in select.features:
                opaque = [output for output, expr in select.outputs.items() if not _reads_only(expr, own.keys())]
        for read in each.reads:
            columns = pipeline.starred(read) or {"*": True}
            named = [c for c in columns if "*" in (c, *words) or set(re.findall(r"\w+", c)) <= words or opaque == ["*"]]
            dependencies += [((read, column), (destination, output)) for column in named for output in opaque]
    return dependencies


def _reads_only(expr: Expr, columns: Set[str]) -> bool:
    """Tell whether `expr` is known to read nothing but `columns`."""
    looks_up = re.search(r"\b(dict\w+|joinGet\w*)\(", expr.sql, re.IGNORECASE)
    is_opaque = any(isinstance(part, Opaque) for part in subexpressions(expr))
    return columns_of(expr) <= columns and not looks_up and not is_opaque
