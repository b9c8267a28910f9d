"""What a rule is given, and what it gives."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rollhouse.model.keys import key_decides
from rollhouse.model.pipeline import Merge, Pipeline, Table, View
from rollhouse.sql.expr import Expr, aggregates_of, substitute
from rollhouse.sql.statement import Column

ERROR: Literal["error"] = "error"
WARNING: Literal["warning"] = "warning"


class Fault(NamedTuple):
    """An error is certainly wrong. A warning may be intended."""

    severity: Literal["error", "warning"]
    message: str
    fix: str | None = None


Faults = Iterator[Fault]


@dataclass(frozen=True)
class Link:
    """A view between two tables of the project."""

    pipeline: Pipeline
    view: View
    source: Table
    table: Table

    @property
    def groups(self) -> bool:
        return self.view.select.group_by is not None

    @property
    def name(self) -> str:
        return self.table.name.table

    @property
    def keys(self) -> list[Expr]:
        """The destination's key, over the source's columns."""
        return [substitute(key, self.view.select.outputs) for key in self.table.key]

    def key_decides(self, expr: Expr) -> bool:
        """Whether source rows that end up under one key of the destination agree on `expr`."""
        return key_decides(self.pipeline, self.view, expr)

    def outputs(self, *, aggregated: bool | None = None) -> Iterator[tuple[Column, Merge, Expr]]:
        for name, expr in self.view.select.outputs.items():
            if name in self.table.merges and aggregated in (None, bool(aggregates_of(expr))):
                yield self.table.columns[name], self.table.merges[name], expr

    def adds_up(self, column: Column) -> bool:
        function = column.type.merged_by
        is_summed = function is not None and column.type.name != "AggregateFunction" and function.name == "sum"
        return self.table.merges[column.name] is Merge.SUM or is_summed
