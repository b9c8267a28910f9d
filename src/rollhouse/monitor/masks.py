"""Follow masked columns through a pipeline, to all the columns and errors that could give their values away."""

import re
from collections.abc import Set
from dataclasses import dataclass

from rollhouse.model.pipeline import Pipeline, declared_name
from rollhouse.sql.expr import Expr, Opaque, columns_of, subexpressions
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name
from rollhouse.sql.select import Feature

TableColumn = tuple[Name, str]
Columns = set[TableColumn]
HIDDEN = "(hidden, for it may quote a masked value; this needs the scopes admin and unmask)"


@dataclass(frozen=True)
class Visibility:
    """The tables and views whose events, and whose errors, a caller may see."""

    database: str
    objects: frozenset[Name] | None
    """None means all, those that are no longer deployed too."""

    def includes(self, name: str) -> bool:
        return self.objects is None or Name.parse(name, self.database) in self.objects


def with_related_columns(pipeline: Pipeline, masked: Columns) -> Columns:
    """Return the masked columns, those that they are computed from, and all that is computed from either."""
    found = set(masked)
    dependencies = _column_dependencies(pipeline) if found else []
    for pairs in ([(destination, part) for part, destination in dependencies], dependencies):
        while more := {after for before, after in pairs if before in found} - found:
            found |= more
    return found


def without_masked_values(pipeline: Pipeline, masked: Columns) -> frozenset[Name]:
    """Return the objects whose events and errors cannot have a value of `masked`, which has all related columns.

    An event can fail in any view that it reaches, and the error can then quote all that this view reads.
    """
    tables = {table for table, _ in masked}
    touching = {name for name, each in pipeline.definitions.items() if tables & {name, each.destination, *each.reads}}

    def reached(name: Name) -> set[Name]:
        below = pipeline.below([name])
        return {*below, *(view.name for table in below for view in pipeline.views_from(table))}

    exposed = {declared_name(name) for name in pipeline.definitions if reached(name) & touching}
    return frozenset(map(declared_name, pipeline.definitions)) - exposed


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
