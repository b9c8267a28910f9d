"""What a rule takes, which for most is a `Link`, and the `Fault` that it yields."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, wraps
from typing import Literal, NamedTuple

from rollhouse.model.aggregates import TypeOf, traits, traits_of
from rollhouse.model.keys import key_decides, key_decides_across_branches
from rollhouse.model.merges import SummedMap, summed_maps
from rollhouse.model.pipeline import Merge, Pipeline, Table, View
from rollhouse.sql.columns import Column
from rollhouse.sql.expr import Expr, aggregates_of, substitute
from rollhouse.sql.types import Type

ERROR: Literal["error"] = "error"
WARNING: Literal["warning"] = "warning"


class Fault(NamedTuple):
    """A mistake that a rule found. An error is certainly wrong; a warning may be intended."""

    severity: Literal["error", "warning"]
    message: str
    fix: str | None = None


Faults = Iterator[Fault]


@dataclass(frozen=True)
class Link:
    """One link of a chain: a materialized view, the `source` that it reads and the `table` that it writes.

    If the view has a UNION, `view` stands for one of its branches.
    """

    pipeline: Pipeline
    view: View
    source: Table
    table: Table
    type_of: TypeOf
    """The type of an expression over the source's columns."""

    @cached_property
    def result_types(self) -> dict[str, Type]:
        """The types of the view's results, which the engine casts to those of the destination's columns."""
        return {column.name: column.type for column in self.view.definition.columns}

    @cached_property
    def summed_maps(self) -> dict[str, SummedMap]:
        return summed_maps(self.table)

    @property
    def whole(self) -> View:
        """The view with all of its branches."""
        return self.pipeline.views[self.view.name]

    @property
    def has_group_by(self) -> bool:
        return self.view.select.group_by is not None

    @property
    def name(self) -> str:
        """The destination's name, for messages."""
        return self.table.name.table

    @property
    def keys(self) -> list[Expr]:
        """The destination's key, over the source's columns."""
        return [substitute(key, self.view.select.outputs) for key in self.table.key]

    def key_decides(self, expr: Expr) -> bool:
        """Whether source rows that end up under one key of the destination agree on `expr`."""
        select = self.view.select
        columns = (name for name, each in select.outputs.items() if each == expr)
        return key_decides(self.pipeline, self.view, expr) and all(
            key_decides_across_branches(self.pipeline, self.whole, select, name) for name in columns
        )

    def outputs(self, *, aggregated: bool | None = None) -> Iterator[tuple[Column, Merge, Expr]]:
        """Yield each column that the view fills, how it merges, and its expression; or only those (not) aggregated."""
        for name, expr in self.view.select.outputs.items():
            if name in self.table.merges and aggregated in (None, bool(aggregates_of(expr))):
                yield self.table.columns[name], self.table.merges[name], expr

    def counted_results(self) -> Iterator[Expr]:
        """Yield the view's results that change when a row is inserted a second time."""
        for column, _, expr in self.outputs() if not self.table.is_replacing else ():
            for call in aggregates_of(expr):
                if not traits_of(call).ignores_repeats:
                    yield call
            function, summed = self.merged_by(column), self.summed_maps.get(column.name)
            is_counted = (function and not traits(function).ignores_repeats) or (summed and column in summed.values)
            if not self.has_group_by and is_counted:
                yield expr

    def adds_up(self, column: Column) -> bool:
        return self.merged_by(column) == "sum"

    def merged_by(self, column: Column) -> str | None:
        """Return the function by which the destination merges a column of finished values, if it has one."""
        merge, function = self.table.merges[column.name], column.type.merged_by
        if merge is Merge.SUM:
            return "sum"
        is_merged = function and column.type.name != "AggregateFunction" and merge is not Merge.LATEST
        return traits(function.name).merged_by if function and is_merged else None


@cache
def for_each_branch(rule: Callable[[Link], Faults]) -> Callable[[Link], Faults]:
    """Make a rule run on each branch of a view's UNION that reads the view's source."""

    @wraps(rule)
    def run(link: Link) -> Faults:
        for branch in link.view.select.paths:
            if branch.source == link.source.name:
                yield from rule(replace(link, view=replace(link.view, select=branch)))

    return run


def listed(names: Iterable[str]) -> str:
    """Join names for a message.

    >>> listed(["a"]), listed(["a", "b", "c"])
    ('a', 'a, b and c')
    """
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last
